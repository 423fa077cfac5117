"""Zero-shot scores from the text embeddings of class names, and an estimate of their strength."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.neighbors import EPSILON, normalize_rows

_QUADRATURE_POINTS = 12
# A word has two letters or more, or is one ideograph. A leading quantity (3 stars) is part of it.
_WORD = re.compile(r"(?:^\d+ )?[^\W\d]{2,}|[^\W\d\x00-\u052f]")


@dataclass(frozen=True)
class ClassNameEmbeddings:
    """One text embedding per class, in the space of one block of the items' embeddings."""

    vectors: np.ndarray  # (class_count, text_width), of unit length
    first_column: int  # where that block starts
    are_words: bool = True  # False for codes such as `a` or `class 2`

    @classmethod
    def from_names(
        cls,
        names: Sequence[str],
        embed_texts: Callable[[Sequence[str]], np.ndarray],
        first_column: int,
        prompts: Sequence[str],
    ) -> "ClassNameEmbeddings":
        """Embed each name in every prompt, and average over the prompts (Radford et al., 2021).

        Parameters
        ----------
        names : class_count class names
        embed_texts : maps texts to an array of shape (text_count, text_width)
        first_column : the first column of the items' embeddings that shares the texts' space
        prompts : templates with one `{}` each
        """
        phrases = list(map(normalize_class_name, names))
        texts = [prompt.format(phrase) for phrase in phrases for prompt in prompts]
        vectors = (
            normalize_rows(embed_texts(texts)).reshape(len(names), len(prompts), -1).mean(axis=1)
        )
        return cls(normalize_rows(vectors), first_column, are_words(phrases))

    def compute_similarities(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the (item_count, class_count) cosines of (item_count, width) `embeddings`."""
        end_column = self.first_column + self.vectors.shape[1]
        return normalize_rows(embeddings[:, self.first_column : end_column]) @ self.vectors.T

    def estimate_strength(
        self,
        scores: np.ndarray,
        labels: np.ndarray,
        modality: str,
        hyperparameters: Hyperparameters,
    ) -> float:
        """Return the posterior mean of β in P(label) = softmax(β·scores).

        The prior is a spike at 0, for names that say nothing, and a uniform slab. If the spike is
        the more probable, the result is 0, so that refuted names cannot outweigh a few labels.

        Parameters
        ----------
        scores : array of shape (label_count, class_count), from `standardize_similarities`
        labels : array of shape (label_count,). With no labels, the result is the prior mean.
        modality : "image" or "text"
            The names are as likely to say nothing of one text as of all. So for texts the
            likelihood is mixed with a uniform one, and one vague text does not refute the names.
        hyperparameters : Hyperparameters
        """
        slab_mass = hyperparameters.informative_codes_prior
        if self.are_words:
            slab_mass = hyperparameters.informative_words_prior
        strengths = np.linspace(0, hyperparameters.max_name_strength, _QUADRATURE_POINTS + 1)
        prior = np.where(strengths, slab_mass / _QUADRATURE_POINTS, 1 - slab_mass)
        noise = 1 - hyperparameters.informative_words_prior if modality == "text" else 0
        noise /= max(1, len(labels) / scores.shape[1])  # with many labels, it inflates the strength
        rows = np.arange(len(labels))
        likelihoods = np.array([softmax(x * scores, axis=1)[rows, labels] for x in strengths])
        likelihoods = (1 - noise) * likelihoods + noise / scores.shape[1]
        posterior = softmax(np.log(prior) + np.log(likelihoods + EPSILON).sum(axis=1))
        return float(posterior @ strengths) if posterior[0] < 1 / 2 else 0.0


def standardize_similarities(
    similarities: np.ndarray, pool: np.ndarray, class_means: np.ndarray, imbalance: float
) -> np.ndarray:
    """Convert name similarities to z-scores, which removes each name's bias toward all items.

    Parameters
    ----------
    similarities : array of shape (item_count, class_count)
    pool : array of shape (node_count, class_count)
        The pool's similarities, whose statistics are used if the pool is balanced.
    class_means : array of shape (class_count, class_count)
        The mean similarities of each class's labels, whose statistics are used if it is not.
    imbalance : float from 0 to 1
    """
    similarities, pool, class_means = (
        array - array.mean(axis=1, keepdims=True) for array in (similarities, pool, class_means)
    )
    mean = (1 - imbalance) * pool.mean(axis=0) + imbalance * class_means.mean(axis=0)
    labeled_deviation = np.sqrt(np.mean((class_means - mean) ** 2))
    deviation = pool.std(axis=0) ** (1 - imbalance) * labeled_deviation**imbalance
    return ((similarities - mean) / deviation.clip(EPSILON)).astype(np.float32)


def normalize_class_name(name: str) -> str:
    """Split a directory name into words: Potato___LateBlight becomes Potato Late Blight."""
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).replace("_", " ").split())


def are_words(phrases: Sequence[str]) -> bool:
    """Return whether most `phrases` differ by more than numbers and single letters."""
    word_sets = {frozenset(_WORD.findall(phrase.lower())) for phrase in phrases}
    return len(word_sets) > max(1, len(phrases) / 2)
