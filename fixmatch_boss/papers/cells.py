"""The cells of a published table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Flags = dict[str, Any]


def get_accuracy(result: dict[str, Any]) -> float:
    """Return the test accuracy in a run's result.json."""
    return result["accuracy"]


@dataclass(frozen=True)
class Cell:
    """A published value, and the runs whose mean metric reproduces it."""

    row: str
    column: str
    published: str
    runs: list[Flags]  # a run that self-trains has its first round's flags under "from"
    get_metric: Callable[[dict[str, Any]], float] = get_accuracy
    is_reference: bool = False  # whether a custom method's column copies this cell's settings


def repeat_with_seeds(seed_count: int, **flags: Any) -> list[Flags]:
    """Return `flags` with each of the seeds 1 to `seed_count`."""
    return [flags | {"seed": seed} for seed in range(1, seed_count + 1)]
