"""The files of an audit that samples by one class's probability.

Such a sample is biased, so its answers are stored apart from those that measure accuracy.
"""

from pathlib import Path

import numpy as np

from fixmatch_boss.runs.label_store import LabelRecord, LabelStore, parse_records, write_records
from libml.io.files import read_arrays, read_json, write_atomically


class ClassSample:
    """The sample for the class `class_index` of the run in `run_directory`."""

    def __init__(self, run_directory: Path, class_index: int) -> None:
        self._answers_path = run_directory / f"audit/class-{class_index}-answers.json"
        self._probabilities_path = run_directory / f"audit/class-{class_index}-probabilities.npz"

    @property
    def has_probabilities(self) -> bool:
        """Whether `write_probabilities` has been called."""
        return self._probabilities_path.exists()

    def read_probabilities(self) -> np.ndarray:
        """Return the class's probability for each row of the pool, or NaN if it was not read."""
        return read_arrays(self._probabilities_path)["probabilities"]

    def write_probabilities(self, probabilities: np.ndarray) -> None:
        """Store `probabilities`, of shape (pool_size,). `pool.npz` has only the top class's."""
        with write_atomically(self._probabilities_path) as temporary_path:
            np.savez_compressed(temporary_path, probabilities=probabilities)

    def read_answers(self) -> LabelStore:
        """Return the answers so far, including skipped items."""
        path = self._answers_path
        return LabelStore().add_records(parse_records(read_json(path)) if path.exists() else [])

    def write_answers(self, store: LabelStore) -> None:
        """Replace the answers with those of `store`."""
        write_records(self._answers_path, store.records)


def read_class_sample_answers(run_directory: Path, class_count: int) -> list[LabelRecord]:
    """Return the answers of every class's sample."""
    samples = (ClassSample(run_directory, index) for index in range(class_count))
    return [record for sample in samples for record in sample.read_answers().records]
