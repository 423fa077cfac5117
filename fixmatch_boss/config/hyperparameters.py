"""Hyperparameters that a custom method declares, each of which becomes a flag."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

from fixmatch_boss.config.declarations import Rule, allow_choices, validate_value
from fixmatch_boss.config.settings import FIELDS, FLAG_ALIASES, SETTINGS
from libml.errors import UserError


class Hyperparameter:
    """A class attribute of a custom method. On a trainer, it evaluates to the run's value.

    Parameters
    ----------
    default : bool, int, float or str
        The value if the flag is not passed. Its type is the flag's type.
    help : str
        The text that `--help` shows.
    minimum, maximum : float, optional
        The inclusive range of a numeric value.
    choices : sequence, optional
        The allowed values.
    """

    def __init__(
        self,
        default: bool | int | float | str,
        help: str = "",
        *,
        minimum: float = -math.inf,
        maximum: float = math.inf,
        choices: Sequence[Any] = (),
    ) -> None:
        self.default, self.help, self.type = default, help, type(default)
        self.rule: Rule | None = None
        if choices:
            self.rule = allow_choices(*choices)
        elif self.type in (int, float):
            is_bounded = math.isfinite(minimum) or math.isfinite(maximum)
            self.rule = (
                lambda value: minimum <= value <= maximum and math.isfinite(value),
                f"from {minimum} to {maximum}" if is_bounded else "finite",
            )

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        if trainer is None:
            return self
        return (trainer.settings.method_hyperparameters or {}).get(self.name, self.default)

    def validate_value(self, value: Any) -> Any:
        """Return `value` as the flag's type, or raise `UserError` if it is not allowed."""
        return validate_value(self.name, value, self.type, self.rule)


def list_hyperparameters(method_class: type) -> dict[str, Hyperparameter]:
    """Return the hyperparameters of `method_class` and of its bases, sorted by name."""
    declared = dict(inspect.getmembers(method_class, lambda x: isinstance(x, Hyperparameter)))
    reserved_names = {*FIELDS, *SETTINGS, *FLAG_ALIASES, "help", "version"}
    for base in method_class.__mro__:
        if base.__module__.startswith("fixmatch_boss."):
            reserved_names |= {*vars(base), *inspect.get_annotations(base)}
    for name, hyperparameter in declared.items():
        attribute = f"{method_class.__name__}.{name}"
        if name in reserved_names:
            raise UserError(f"{attribute} has the name of a built-in flag or attribute. Rename it.")
        if hyperparameter.type not in (bool, int, float, str):
            raise UserError(f"The default of {attribute} must be a bool, int, float or str.")
    return declared
