"""Joining concurrent requests into batches, which share the fixed cost of a prediction."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

_MAX_JOINED_ITEMS = 16  # a larger batch is no faster per item, and delays its first request


class _Job(NamedTuple):
    items: list[Any]
    future: Future[list[Any]]


class Batcher:
    """Applies `function`, from a list of items to a list of results, in `thread_count` threads.

    A thread takes the jobs that are already waiting, so a lone request is never delayed.
    """

    def __init__(self, function: Callable[[list[Any]], list[Any]], thread_count: int) -> None:
        self._function = function
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        for _ in range(thread_count):
            threading.Thread(target=self._process_jobs, daemon=True).start()

    def __call__(self, items: list[Any]) -> list[Any]:
        """Wait for the results of `items`, and return them."""
        self._jobs.put(job := _Job(items, Future()))
        return job.future.result()

    def stop_threads(self) -> None:
        """Let the threads exit once the waiting jobs are done."""
        self._jobs.put(None)

    def _process_jobs(self) -> None:
        while job := self._jobs.get():
            batch = [job]
            while job and sum(len(x.items) for x in batch) < _MAX_JOINED_ITEMS:
                try:
                    job = self._jobs.get_nowait()
                except queue.Empty:
                    break
                batch += [job] if job else []
            self._run_batch(batch)
            if not job:
                break
        self._jobs.put(None)  # for the next thread

    def _run_batch(self, batch: list[_Job]) -> None:
        try:
            results = iter(self._function([item for job in batch for item in job.items]))
        except Exception as error:
            if len(batch) == 1:
                return batch[0].future.set_exception(error)
            for job in batch:  # one request's failure must not reach the others
                self._run_batch([job])
            return
        for job in batch:
            job.future.set_result([next(results) for _ in job.items])
