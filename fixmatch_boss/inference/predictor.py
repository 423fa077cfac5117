"""The predictor: items in; probabilities, in-distribution scores and acceptance out."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fixmatch_boss.inference.predictions import Predictions, Scores
from libml.backbones.catalog import MULTILINGUAL_BACKBONE
from libml.backbones.embedder import Embedder
from libml.backbones.tokenizer import Tokenizer
from libml.data.array_datasets import ArrayDataset
from libml.data.encoding import decode_chunks
from libml.data.manifest import Manifest
from libml.io.threads import split_range
from libml.modalities.text.coverage import find_unsupported_texts
from libml.models.ops import InputSignature

log = logging.getLogger(__name__)

Scorer = Callable[[np.ndarray], Scores]  # of embeddings if there is an embedder, else of pixels
OUTPUTS = "probabilities", "familiarity", "class_names"  # of an export, in order
_ROWS_PER_CHUNK = 2000


def score_readable(score: Scorer, inputs: Any, is_readable: np.ndarray) -> Scores:
    """Apply `score` to a batch of `inputs`, with NaN where the mask `is_readable` is False."""
    probabilities, familiarity = score(inputs)
    probabilities[~is_readable] = familiarity[~is_readable] = np.nan
    return probabilities, familiarity


def predict_dataset(score: Scorer, items: ArrayDataset, classes: list[str]) -> Predictions:
    """Apply `score` to encoded `items`, a chunk at a time, without keeping the probabilities."""
    return Predictions.from_scores(items.names, classes, map(score, items.iterate_chunks()))


def report_unsupported_texts(tokenizers: Sequence[Tokenizer], items: Manifest) -> np.ndarray:
    """Return the rows of `items` that the encoders cannot read, with a warning if there are any."""
    if len(rows := find_unsupported_texts(tokenizers, items)):
        log.warning(
            "Warning: the encoder cannot read %s of %s texts, such as %s. They are marked "
            "unfamiliar. For other languages than English, train with --arch=%s.",
            *(f"{len(rows):,}", f"{len(items):,}", items.describe_item(rows[0])),
            MULTILINGUAL_BACKBONE,
        )
    return rows


def reject_rows(predictions: Predictions, rows: np.ndarray) -> Predictions:
    """Return `predictions` with `rows` unfamiliar, at the confidence of a uniform distribution."""
    familiarity, confidence = predictions.familiarity.copy(), predictions.confidence.copy()
    familiarity[rows], confidence[rows] = 0, 1 / len(predictions.classes)
    if (probabilities := predictions.probabilities) is not None:
        probabilities = probabilities.copy()
        probabilities[rows] = 1 / len(predictions.classes)
    return dataclasses.replace(
        predictions, familiarity=familiarity, confidence=confidence, probabilities=probabilities
    )


class Predictor:
    """A stored model. `predict` may be called from several threads."""

    classes: list[str]
    input_shape: tuple[int, ...]
    score: Scorer
    embedder: Embedder | None = None

    @property
    def inputs(self) -> list[InputSignature]:
        """The inputs of an export."""
        return [InputSignature.for_images(self.input_shape)]

    @property
    def tokenizers(self) -> list[Tokenizer]:
        """A tokenizer for each input, if the items are texts."""
        return []

    def load_baselines(self) -> Sequence[Scorer]:
        """Return the models that were trained on the labels alone."""
        raise NotImplementedError

    def build_keras_model(self) -> Any:
        """Return a Keras model from `inputs` to the probabilities and the familiarity."""
        raise NotImplementedError

    def predict(self, items: Manifest, with_baselines: bool = False) -> list[Predictions]:
        """Return the model's predictions for `items`, then each baseline's if `with_baselines`."""
        scorers = [self.score, *(self.load_baselines() if with_baselines else ())]
        chunks: list[list[Scores]] = [[] for _ in scorers]
        for inputs, content_hashes in self._encode_items(items):
            for scorer, scores in zip(scorers, chunks, strict=True):
                scores.append(score_readable(scorer, inputs, content_hashes != 0))
        predictions, *baselines = [
            dataclasses.replace(
                Predictions.from_scores(items.names, self.classes, scores),
                probabilities=np.concatenate([probabilities for probabilities, _ in scores]),
                table=items.table,
            )
            for scores in chunks
        ]
        return [
            reject_rows(predictions, report_unsupported_texts(self.tokenizers, items)),
            *baselines,
        ]

    def _encode_items(self, items: Manifest) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if self.embedder:
            (encoded,) = self.embedder(items)
            for chunk in split_range(len(items), _ROWS_PER_CHUNK):
                yield encoded.array[chunk], encoded.content_hashes[chunk]
        else:
            yield from decode_chunks(items, self.input_shape)
