"""Dependencies that are not installed on every platform. See the markers in requirements.txt."""

import importlib.util

from libml.errors import UserError


def is_installed(module_name: str) -> bool:
    """Return whether the top-level module `module_name` is installed, without importing it."""
    return importlib.util.find_spec(module_name) is not None


def require_module(module_name: str, purpose: str, alternative: str) -> None:
    """Raise UserError unless the top-level module `module_name` is installed.

    Parameters
    ----------
    module_name : str
        With hyphens for underscores, it is also the name of its package.
    purpose : str
        What needs the module, as the subject of the message.
    alternative : str
        What the user can do without the module, as an imperative clause.
    """
    if not is_installed(module_name):
        raise UserError(
            f"{purpose} needs the package {module_name.replace('_', '-')}, which is not installed. "
            f"Install it (docs/install.md lists the platforms that have it), or {alternative}."
        )
