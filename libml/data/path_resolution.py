"""Conversion between the paths in a table's cells and the files on disk."""

import functools
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from libml.data.filesystem import escape_filename
from libml.data.manifest import Modality


class PathResolver:
    """Resolves a table's paths, tolerating other separators, Unicode forms and missing extensions.

    Parameters
    ----------
    roots : sequence of Path
        The directories to search, in order. The first is the table's own directory, whose
        subdirectories are searched last.
    modality : Modality
        Supplies the file extensions that a path may omit.
    """

    def __init__(self, roots: Sequence[Path], modality: Modality) -> None:
        self.roots, self._modality = roots, modality
        self._get_index = functools.cache(self._index_directory)

    def __call__(self, cell: str) -> list[Path]:
        """Return the files that match `cell`: none, one, or several if it is ambiguous."""
        if not cell:
            return []
        for root in self.roots:
            if matches := self._find_files(root, cell):
                return matches
        if cell.startswith(("/", "\\")) or PureWindowsPath(cell).drive:
            # An absolute path from another machine or from a labeling tool: try its suffixes.
            parts = PureWindowsPath(cell).parts[1:]
            suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
            results = (self._find_files(root, suffix) for suffix in suffixes for root in self.roots)
            return next(filter(None, results), [])
        return [path for root in self._subdirectories for path in self._find_files(root, cell)]

    @functools.cached_property
    def _subdirectories(self) -> list[Path]:
        paths = {path for paths in self._get_index(self.roots[0]).values() for path in paths}
        return sorted(path for path in paths if path.name[0] != "." and os.path.isdir(path))

    def _find_files(self, root: Path, cell: str) -> list[Path]:
        if os.path.isfile(root / cell):
            return [root / cell]
        for spelling in dict.fromkeys((cell, cell.replace("\\", "/"))):
            *directory_names, filename = spelling.split("/")
            paths = [Path("/") if spelling.startswith("/") else root]
            for name in (*filter(None, directory_names), filename):
                paths = [child for parent in paths for child in self._find_children(parent, name)]
            if files := [path for path in paths if os.path.isfile(path)]:
                return files
        return []

    def _find_children(self, directory: Path, name: str) -> list[Path]:
        if name in (".", ".."):
            return [directory / name]
        return self._get_index(directory).get(_normalize_filename(name), [])

    def _index_directory(self, directory: Path) -> dict[str, list[Path]]:
        """Map normalized names to paths. An item's file is also indexed under its stem."""
        index: dict[str, list[Path]] = {}
        try:
            paths = [directory / name for name in sorted(os.listdir(directory))]
        except OSError:
            return index
        for path in paths:
            index.setdefault(_normalize_filename(path.name), []).append(path)
            if path.suffix[1:].lower() in self._modality.suffixes:
                index.setdefault(_normalize_filename(path.stem), []).append(path)
        return index


def format_relative_path(path: Path, table_path: Path) -> str:
    """Return `path` relative to the table's directory, or absolute if it is on another drive."""
    path, directory = Path(os.path.abspath(path)), table_path.parent.resolve()
    if path.anchor == directory.anchor:
        path = Path(os.path.relpath(path, directory))
    return escape_filename(path.as_posix())


def _normalize_filename(name: str) -> str:
    """Remove the differences that a table does not preserve: raw bytes, Unicode form, spacing."""
    return " ".join(unicodedata.normalize("NFC", escape_filename(name)).split())
