"""The default output directories, which must be outside the user's data."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import platformdirs

from libml.errors import UserError
from libml.io.files import is_path


def get_data_directory(override: str | Path | None) -> Path:
    """Return the benchmark directory: `override`, else $ML_DATA, else `data`."""
    return Path(override or os.environ.get("ML_DATA") or "data").expanduser()


def get_cache_directory(override: str | Path | None) -> Path:
    """Return the cache directory: `override`, else $FIXMATCH_BOSS_CACHE, else the platform's."""
    default = os.environ.get("FIXMATCH_BOSS_CACHE") or platformdirs.user_cache_dir("fixmatch-boss")
    return Path(override or default).expanduser()


def require_outputs_outside(sources: Iterable[Any], **outputs: str | Path) -> None:
    """Raise `UserError` if a path in `outputs`, keyed by flag, is inside a source directory."""
    directories = [Path(source).expanduser().resolve() for source in sources if is_path(source)]
    for flag, output in outputs.items():
        for directory in directories:
            if directory.is_dir() and Path(output).expanduser().resolve().is_relative_to(directory):
                raise UserError(
                    f"--{flag}={output} is inside the input directory {directory}, which is never "
                    f"written to. Choose a --{flag} outside it."
                )
