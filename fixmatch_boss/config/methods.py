"""Importing the class that `--method` names. Only a user's flag may name it, never a stored run.

A method's module imports TensorFlow, so call `import_tensorflow` or `start_tensorflow` first.
"""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fixmatch_boss.config import method_source
from fixmatch_boss.config.hyperparameters import Hyperparameter, list_hyperparameters
from fixmatch_boss.config.settings import METHODS
from libml.errors import UserError

_imported_hashes: dict[str, str] = {}  # module name -> source hash when it was last imported


class CustomMethod(NamedTuple):
    """What a user's `module:Class` contributes to a run's settings."""

    hyperparameters: dict[str, Hyperparameter]
    source_hash: str


def import_method_class(method: str) -> Any:
    """Return the `Trainer` subclass for a built-in method's name or for `module:Class`."""
    module_name, _, class_name = METHODS.get(method, method).partition(":")
    with _prepare_import(method):
        method_class = getattr(importlib.import_module(module_name), class_name)
    # Imported by name, since the trainers are a layer above this package.
    base_class = importlib.import_module("fixmatch_boss.trainers.base").Trainer
    is_trainer = isinstance(method_class, type) and issubclass(method_class, base_class)
    if not is_trainer or inspect.isabstract(method_class):
        raise UserError(f"--method={method} is not a training method. Subclass Boss or FixMatch.")
    return method_class


def load_custom_method(method: str) -> CustomMethod:
    """Import `module:Class`, again if its source has changed, so the hash matches what runs."""
    module_name = method.partition(":")[0]
    with _prepare_import(method):
        files = method_source.find_source_files(module_name)
    source_hash = method_source.hash_source_files(files)
    previous_hash = _imported_hashes.get(module_name)
    if previous_hash != source_hash:
        _evict_modules(files, is_edited=previous_hash is not None)
    method_class = import_method_class(method)
    _imported_hashes[module_name] = source_hash
    if not files:
        source_hash = method_source.hash_loaded_class(method_class)
    return CustomMethod(list_hyperparameters(method_class), source_hash)


@contextlib.contextmanager
def _prepare_import(method: str) -> Iterator[None]:
    """Make `method` importable, and convert an import failure to a `UserError`."""
    if method not in METHODS and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # a console script's path lacks the working directory
    importlib.invalidate_caches()
    try:
        yield
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"--method={method} could not be loaded: {error}.") from None


def _evict_modules(files: dict[str, Path], is_edited: bool) -> None:
    """Discard the bytecode of `files`, and unload them if any was edited after its import."""
    for path in files.values():
        bytecode_path = Path(importlib.util.cache_from_source(str(path)))
        if not method_source.is_installed(path):
            with contextlib.suppress(OSError):
                is_edited |= bytecode_path.stat().st_mtime < path.stat().st_mtime
                # Python's own check misses an edit of the same size within the same second.
                bytecode_path.unlink()
    for module_name in files if is_edited else ():
        module = sys.modules.pop(module_name, None)
        package_name, _, attribute = module_name.rpartition(".")
        if module and package_name in sys.modules:  # or `from package import module` finds it
            vars(sys.modules[package_name]).pop(attribute, None)
