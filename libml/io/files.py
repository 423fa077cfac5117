"""Atomic file writes, and file locks that are released when their process dies."""

import errno
import hashlib
import json
import logging
import os
import shutil
import sys
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from libml.errors import UserError

log = logging.getLogger(__name__)
LEASE_SECONDS = 30.0
IS_WINDOWS = sys.platform == "win32"
# A virus scanner or an indexer closes a file within a second or two. A spreadsheet does not.
RETRY_DELAYS_SECONDS = (0.01, 0.05, 0.1, 0.2, 0.5, 1.0)


class FileInUseError(UserError, PermissionError):
    """Windows refuses to replace or delete a file, typically because a program has it open."""

    def __str__(self) -> str:
        return f"{self.strerror}."


def is_path(value: Any) -> bool:
    """Return whether `value` is a string or a path-like object."""
    return isinstance(value, str | os.PathLike)


def replace_path(source: Path, target: Path) -> None:
    """Rename the file or directory `source` to `target`, which is replaced if it is a file."""
    _retry_while_in_use(lambda: os.replace(source, target), target)


def remove_file(path: Path) -> None:
    """Delete the file or link `path`, if it exists."""
    _retry_while_in_use(lambda: path.unlink(missing_ok=True), path)


def _retry_while_in_use(operation: Callable[[], None], path: Path) -> None:
    """Call `operation` on `path`. On Windows, retry a PermissionError, then raise FileInUseError.

    There, an open file gives ERROR_SHARING_VIOLATION or ERROR_ACCESS_DENIED. The second is also
    the error for a read-only file, so the message names both causes.
    """
    if not IS_WINDOWS:
        return operation()
    for delay in (0, *RETRY_DELAYS_SECONDS):
        time.sleep(delay)
        with suppress(PermissionError):
            return operation()
    raise FileInUseError(
        errno.EACCES,
        f"{path} is open in another program, such as Excel or a virus scanner, or is read-only. "
        "Close it there or make it writable, then retry",
    )


def _sync_file(path: Path) -> None:
    with open(path, "rb+") as file:  # Windows flushes only a handle with write access
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last because numpy and Keras choose the format by it.
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield temporary_path
        _retry_while_in_use(lambda: _sync_file(temporary_path), path)
        replace_path(temporary_path, path)
    finally:
        with suppress(PermissionError):  # it must not mask the error of the write
            temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. The caller must hold `directory`'s lock."""
    for path in list(directory.rglob(".partial-*")):
        with suppress(PermissionError):  # nothing reads them, and the next call tries again
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


@contextmanager
def hold_staging_directory(
    directory: Path, output_path: Path, kind: str, is_resumable: bool = False
) -> Iterator[Path]:
    """Yield a locked, hidden subdirectory of `directory` in which to build `output_path`.

    It is deleted when the block ends. If `is_resumable`, an interrupted block's files are kept for
    the next call with the same `output_path`. Otherwise, those that killed processes left in
    `directory` for any output of this `kind` are deleted first.
    """
    staging = get_staging_directory(directory, output_path, kind)
    for stale in () if is_resumable else list(directory.glob(f".partial-{kind}-*")):
        with suppress(UserError, OSError):
            with hold_lock(stale / ".lock", "Its process is still running."):
                pass
            shutil.rmtree(stale)
    is_removable = False
    try:
        with hold_lock(staging / ".lock", f"Another process is writing {output_path}."):
            is_removable = not is_resumable
            yield staging
            is_removable = True
    finally:
        if is_removable:
            shutil.rmtree(staging, ignore_errors=True)


def get_staging_directory(directory: Path, output_path: Path, kind: str) -> Path:
    """Return the path that `hold_staging_directory` yields for the same arguments."""
    digest = hashlib.sha256(os.fsencode(output_path.name)).hexdigest()[:8]
    return directory / f".partial-{kind}-{digest}"


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`. Raise UserError if it is corrupt."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is corrupt ({error}). Restore it from a copy.") from None


def read_arrays(path: Path) -> dict[str, Any]:
    """Return the arrays of the .npz file at `path`, by name. Raise UserError if it is corrupt."""
    import numpy as np  # imported lazily, to keep start-up fast

    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (zipfile.BadZipFile, zlib.error, EOFError, TypeError, ValueError) as error:
        raise UserError(f"{path} is corrupt ({error}). Restore it from a copy.") from None


@contextmanager
def hold_lock(path: Path, busy_message: str | None = None) -> Iterator[None]:
    """Hold the lock file `path`. If it is held, wait, or raise UserError(`busy_message`)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        try:
            lock.acquire(timeout=0)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            # Without flock, the holder renews a lease, which expires if its process is killed.
            lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
            lock.acquire(timeout=2 * LEASE_SECONDS)
    except filelock.Timeout:
        if busy_message:
            raise UserError(busy_message) from None
        log.info("Waiting for another job that is preparing %s", path.parent)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
