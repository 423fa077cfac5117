"""Hashing the source of a custom method, which is part of a run's identity."""

import ast
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

_OWN_PACKAGES = "fixmatch_boss", "libml"
_HASH_LENGTH = 16


def find_source_files(module_name: str) -> dict[str, Path]:
    """Return the files of a module and of the local modules that it imports, by module name.

    Local modules are those in the same `sys.path` entry, or for an installed module, in the same
    top-level package. The result is empty for `__main__` and for a module without a source file.
    """
    loaded_module = sys.modules.get(module_name)
    spec = loaded_module.__spec__ if loaded_module else importlib.util.find_spec(module_name)
    if module_name == "__main__" or not spec or not (spec.origin or "").endswith(".py"):
        return {}
    origin = Path(spec.origin or "")
    root = origin.parents[module_name.count(".") + (origin.name == "__init__.py")]
    files: dict[str, Path] = {}
    pending = [module_name]
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        is_third_party = is_installed(root) and package != module_name.partition(".")[0]
        if name in files or package in _OWN_PACKAGES or is_third_party:
            continue
        stem = root.joinpath(*name.split("."))
        if path := next(filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py"))), None):
            files[name] = path
            pending += _list_imports(name, path)
    return files


def is_installed(path: Path) -> bool:
    """Return whether `path` is in the standard library or in a package installer's directory."""
    in_site_directory = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_site_directory) or path.is_relative_to(Path(ast.__file__).parent)


def hash_source_files(files: dict[str, Path]) -> str:
    """Hash the syntax trees of `files`, so that comments and formatting have no effect."""
    return _hash_values([(name, ast.unparse(_parse_file(files[name]))) for name in sorted(files)])


def hash_loaded_class(method_class: type) -> str:
    """Hash a class that was defined in a script or notebook, and the globals that it refers to."""
    return _hash_values(list(_describe_object(method_class, method_class.__module__, set())))


def _hash_values(values: list[Any]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:_HASH_LENGTH]


def _parse_file(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes(), str(path))


def _list_imports(module_name: str, path: Path) -> Iterator[str]:
    """Yield every name that an import statement in `path` may load as a module."""
    package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
    for node in ast.walk(_parse_file(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _describe_object(value: Any, module_name: str, visited: set[int]) -> Iterator[Any]:
    """Yield process-independent descriptions of `value` and of what it refers to."""
    if isinstance(value, bool | int | float | str | bytes | None):
        yield value
        return
    if isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
        return
    for wrapper_attribute in ("fget", "func", "__wrapped__"):  # properties and decorators
        value = getattr(value, wrapper_attribute, value)
    parts: list[Any] = []
    if isinstance(value, list | tuple | dict):
        parts = list(value.items() if isinstance(value, dict) else value)
    elif isinstance(value, CodeType):
        namespace = vars(sys.modules[module_name])
        parts = [value.co_code, *value.co_consts, *value.co_names]
        parts += [namespace[name] for name in value.co_names if name in namespace]
    elif inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value):
        if id(value) in visited:
            return
        visited.add(id(value))
        owner = value.__name__ if inspect.ismodule(value) else value.__module__
        if owner != module_name:
            path = getattr(sys.modules.get(owner), "__file__", None)
            is_local = path and not is_installed(Path(path))
            yield value.__name__, is_local and hash_source_files(find_source_files(owner))
        elif inspect.isclass(value):
            members = (
                x for x in vars(value).items() if not x[0].startswith("__") or callable(x[1])
            )
            parts = [*value.__bases__, *members]
        elif inspect.isfunction(value):
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__]
    elif hasattr(value, "__array__"):
        yield value.__array__().tobytes()
    for part in parts:
        yield from _describe_object(part, module_name, visited)
