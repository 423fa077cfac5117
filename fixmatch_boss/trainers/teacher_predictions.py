"""What a teacher passes to a trainer. It needs no TensorFlow, so any host can run the teacher."""

from typing import NamedTuple

import numpy as np


class TeacherPredictions(NamedTuple):
    """A teacher's predicted class and confidence for each item of the pool."""

    labels: np.ndarray
    confidence: np.ndarray
    class_proportions: np.ndarray | None = None  # (C,); replaces the prior

    def to_state(self, prior: np.ndarray) -> dict[str, np.ndarray]:
        """Return the predictions and the class `prior` (C,) as entries of the method's state.

        State is broadcast and checkpointed, so it is identical on every worker and after a resume.
        """
        is_estimated = self.class_proportions is not None
        return {
            "guide_labels": np.asarray(self.labels, np.int32),
            "guide_confidence": np.asarray(self.confidence, np.float32),
            "prior": np.asarray(self.class_proportions if is_estimated else prior, np.float32),
            "prior_is_estimate": np.asarray(is_estimated, np.float32),
        }
