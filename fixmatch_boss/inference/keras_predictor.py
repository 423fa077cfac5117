"""The predictor of a run that is stored as a Keras model. Start TensorFlow before importing."""

import zipfile
from pathlib import Path

import keras
import numpy as np

from fixmatch_boss.inference.predictions import Scores
from fixmatch_boss.inference.predictor import Predictor, Scorer
from libml.distributed.inference import Inference
from libml.errors import UserError

MODEL, BASELINE = "model.keras", "baseline.keras"


def create_scorer(model: keras.Model) -> Scorer:
    """Return a scorer for `model`. Without a familiarity output, every item is familiar."""
    infer = Inference(model)

    def compute_scores(inputs: np.ndarray) -> Scores:
        outputs = infer(inputs)
        if isinstance(outputs, list):
            return outputs[0], outputs[1]
        return outputs, np.ones(len(outputs), np.float32)

    return compute_scores


class KerasPredictor(Predictor):
    """The Keras model in the run `directory`."""

    def __init__(self, directory: Path, classes: list[str]) -> None:
        self._directory, self.classes, self.model = (
            directory,
            classes,
            _load_model(directory / MODEL),
        )
        self.input_shape, self.score = self.model.input_shape[1:], create_scorer(self.model)

    def load_baselines(self) -> list[Scorer]:
        path = self._directory / BASELINE
        return [create_scorer(_load_model(path))] if path.exists() else []

    def build_keras_model(self) -> keras.Model:
        if len(self.model.outputs) > 1:
            return self.model
        probabilities = self.model.outputs[0]
        familiarity = keras.ops.ones_like(probabilities[:, 0])
        return keras.Model(self.model.inputs[0], [probabilities, familiarity])


def _load_model(path: Path) -> keras.Model:
    try:
        with zipfile.ZipFile(path) as archive:
            # Keras would fall back on other formats, in which safe mode does not hold.
            archive.getinfo("model.weights.h5")
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (OSError, zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0][:200]
        raise UserError(f"{path} cannot be opened ({cause}). Restore it from a copy.") from None
