"""The user's input to a fit: labels, class names and the class prior."""

from dataclasses import dataclass, replace

import numpy as np

from fixmatch_boss.few_shot.zero_shot import ClassNameEmbeddings


@dataclass(frozen=True)
class Supervision:
    """Everything that a fit knows besides the unlabeled pool."""

    class_count: int
    embeddings: np.ndarray  # (label_count, width); a class that has a name needs no label
    labels: np.ndarray  # (label_count,) class indices
    ignored_embeddings: np.ndarray  # (ignored_count, width): items that belong to no class
    class_names: ClassNameEmbeddings | None = None
    class_prior: np.ndarray | None = None  # (class_count,) proportions of the pool
    balance: bool = True  # whether the classes may be assumed to be balanced

    @property
    def label_counts(self) -> np.ndarray:
        """The number of labels of each class."""
        return np.bincount(self.labels, minlength=self.class_count)

    def select_classes(self, class_indices: np.ndarray) -> "Supervision":
        """Keep only the sorted `class_indices`, which must include every labeled class."""
        names, prior = self.class_names, self.class_prior
        return replace(
            self,
            class_count=len(class_indices),
            labels=np.searchsorted(class_indices, self.labels),
            class_names=names and replace(names, vectors=names.vectors[class_indices]),
            class_prior=None
            if prior is None
            else prior[class_indices] / prior[class_indices].sum(),
        )
