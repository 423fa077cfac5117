"""Directory traversal that skips hidden and system files."""

import enum
import logging
import os
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger(__name__)
_SYSTEM_NAMES = {
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "#recycle",
    "#snapshot",
    "@Recycle",
    "@Recently-Snapshot",
    "~snapshot",
    "RECYCLER",
}


class EntryType(enum.IntEnum):
    """In traversal order. Symlinks are last, so that a directory is listed under its real name."""

    FILE = 0
    DIRECTORY = 1
    DIRECTORY_SYMLINK = 2


def escape_filename(name: str) -> str:
    """Replace the bytes of a file name that are not valid UTF-8 with \\xNN."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def walk_files(directory: Path) -> Iterator[str]:
    """Yield the relative POSIX path of each visible file under `directory`, in a fixed order."""
    return _walk_directory(directory, "", set())


def _walk_directory(directory: Path, prefix: str, visited: set[str]) -> Iterator[str]:
    visited.add(os.path.realpath(directory))
    for name, entry_type in sorted(list_entries(directory), key=lambda entry: entry[1]):
        if entry_type == EntryType.FILE:
            yield prefix + name
        elif os.path.realpath(subdirectory := directory / name) not in visited:
            try:
                yield from _walk_directory(subdirectory, f"{prefix}{name}/", visited)
            except PermissionError:
                path = escape_filename(str(subdirectory))
                log.warning("Skipping the directory %s: permission denied.", path)


def list_entries(directory: Path) -> list[tuple[str, EntryType]]:
    """Return the sorted names and types of the visible entries. A broken symlink is a file."""
    entries = []
    with os.scandir(directory) as iterator:
        for entry in iterator:
            if entry.name.startswith(".") or entry.name in _SYSTEM_NAMES:
                continue
            if os.path.isdir(entry):
                is_symlink = entry.is_symlink()
                entry_type = EntryType.DIRECTORY_SYMLINK if is_symlink else EntryType.DIRECTORY
                entries.append((entry.name, entry_type))
            elif os.path.isfile(entry) or not os.path.exists(entry):
                entries.append((entry.name, EntryType.FILE))
    return sorted(entries)
