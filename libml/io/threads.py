"""Parallel iteration with a bounded number of pending results."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def count_usable_cores() -> int:
    """Return the number of cores in this process's CPU affinity, as set by a scheduler."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_prefetched(
    function: Callable[[Item], Result], items: Iterable[Item], max_threads: int = 16
) -> Iterator[Result]:
    """Yield `function(item)` in order, prefetched by a thread per core, up to `max_threads`."""
    iterator = iter(items)
    first_items = list(itertools.islice(iterator, 2))
    if len(first_items) < 2:  # a thread would only add latency
        yield from map(function, first_items)
        return
    thread_count = min(count_usable_cores(), max_threads)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in itertools.chain(first_items, iterator):
            pending.append(executor.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def split_range(count: int, size: int) -> Sequence[slice]:
    """Split range(`count`) into consecutive slices of at most `size` elements."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
