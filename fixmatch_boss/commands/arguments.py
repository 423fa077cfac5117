"""Positional arguments that name items."""

import os
from typing import Any


def parse_item_arguments(arguments: tuple[str, ...]) -> Any:
    """Return a source for `open_dataset`. One directory's files are named relative to it."""
    return arguments[0] if len(arguments) == 1 else list(map(_VerbatimPath, arguments))


class _VerbatimPath(os.PathLike[str]):
    """Marks an argument as a path, not a text, and unlike `Path` keeps its spelling."""

    def __init__(self, argument: str) -> None:
        self._argument = argument

    def __fspath__(self) -> str:
        return self._argument
