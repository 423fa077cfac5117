"""What a run keeps from the runs that it descends from."""

from pathlib import Path

from fixmatch_boss.inference.predictions import Predictions
from fixmatch_boss.runs.directory import EARLIER_ROUNDS, INHERITED_ANSWERS
from fixmatch_boss.runs.label_store import write_records
from fixmatch_boss.runs.run import Run

_MAX_STORED_ROUNDS = 10  # bounds the disk use, at about 30 bytes a pool item for each round


def read_round_predictions(run: Run) -> list[Predictions]:
    """Return the model predictions of `run`, then those of its ancestors, newest first."""
    paths = sorted((run.directory / EARLIER_ROUNDS).glob("[0-9]*.npz"))
    return [run.model_predictions, *map(Predictions.load, paths)]


def save_earlier_rounds(parent: Run, directory: Path) -> None:
    """Copy the predictions and audit answers of `parent` and its ancestors to the run `directory`.

    An edited predictions.csv can only be interpreted beside the predictions that it started from.
    """
    for index, predictions in enumerate(read_round_predictions(parent)[:_MAX_STORED_ROUNDS]):
        predictions.save(directory / EARLIER_ROUNDS / f"{index + 1:02}.npz")
    if records := parent.read_known_answers().records:
        write_records(directory / INHERITED_ANSWERS, records)
