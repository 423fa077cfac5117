"""Progress bars and estimates of the remaining time."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger(__name__)


def format_duration(seconds: float) -> str:
    """Format `seconds` with one unit, as in "3 min"."""
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


class ProgressTimer:
    """Times `total` units of work, and logs the expected duration of `task` once."""

    _WARM_UP_TICKS = 2  # these include compilation

    def __init__(self, total: int, task: str) -> None:
        self._remaining_units, self._task = total, task
        self._tick_count = self._timed_units = 0
        self._last_tick_at = self._warmed_up_at = time.monotonic()
        self._is_logged = False

    def record_progress(self, units: int = 1) -> float:
        """Record `units` of finished work, and return the seconds since the previous call."""
        previous_tick_at, self._last_tick_at = self._last_tick_at, time.monotonic()
        self._tick_count, self._remaining_units = (
            self._tick_count + 1,
            self._remaining_units - units,
        )
        if self._tick_count <= self._WARM_UP_TICKS:
            self._warmed_up_at = self._last_tick_at
            return self._last_tick_at - previous_tick_at
        self._timed_units += units
        if not self._is_logged and self._last_tick_at - self._warmed_up_at > 2:
            self._is_logged = True
            log.info(
                "Expected duration of %s: about %s.",
                self._task,
                format_duration(self.estimate_remaining_seconds()),
            )
        return self._last_tick_at - previous_tick_at

    def estimate_remaining_seconds(self) -> float:
        """Return the estimated seconds until all units are finished."""
        return (
            (self._last_tick_at - self._warmed_up_at)
            / max(1, self._timed_units)
            * self._remaining_units
        )


@contextmanager
def track_progress(total: int, task: str, unit: str = "image") -> Iterator[Callable[[int], None]]:
    """Show a progress bar for `total` units. Yield a function that takes a count of units done."""
    timer = ProgressTimer(total, task)
    with tqdm(
        desc=task, total=total, unit=unit, disable=None, leave=False, delay=1
    ) as progress_bar:

        def advance_progress(units: int) -> None:
            timer.record_progress(units)
            progress_bar.update(units)

        yield advance_progress
