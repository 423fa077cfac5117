"""Defer SIGTERM until the caller can stop cleanly."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_sigterm() -> Iterator[threading.Event]:
    """Yield an event. Inside the block, SIGTERM sets it and does not stop the process."""
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
