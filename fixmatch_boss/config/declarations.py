"""Declaring a setting: its help text, allowed values, default and scopes."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

from fixmatch_boss.config.scopes import Scope
from libml.errors import UserError

Rule = tuple[Callable[[Any], bool], str]  # a predicate, and a description of the allowed values


def allow_choices(*choices: object) -> Rule:
    """Return a rule that allows only `choices`."""
    return (lambda value: value in choices), "one of " + ", ".join(map(str, choices))


def allow_range(low: float, high: float) -> Rule:
    """Return a rule that allows the inclusive range from `low` to `high`."""
    return (lambda value: low <= value <= high), f"from {low} to {high}"


POSITIVE: Rule = (lambda value: 0 < value < math.inf), "above 0"
NON_NEGATIVE: Rule = (lambda value: 0 <= value < math.inf), "0 or more"
BELOW_ONE: Rule = (lambda value: 0 <= value < 1), "at least 0 and below 1"


def declare_setting(
    help: str, rule: Rule | None = None, default: Any = None, scope: tuple[Scope, ...] = ()
) -> Any:
    """Return the dataclass field of a setting.

    Parameters
    ----------
    help : str
        The text that `--help` shows.
    rule : Rule, optional
        The allowed values.
    default : optional
        A recipe may override it. A stored run that predates the setting also takes it, so a new
        setting's default must reproduce the behavior without the setting.
    scope : tuple of Scope
        The conditions under which the setting has an effect.
    """
    metadata = {"help": help, "rule": rule, "default": default, "scope": scope}
    return dataclasses.field(default=None, metadata=metadata)


def validate_value(name: str, value: Any, value_type: Any, rule: Rule | None) -> Any:
    """Return the value of the flag `name` as `value_type`, or raise `UserError`."""
    accepted_type = {int: numbers.Integral, float: numbers.Real}.get(value_type, value_type)
    if not isinstance(value, accepted_type):
        raise UserError(f"--{name} takes a value of type {value_type.__name__}, not {value!r}.")
    if rule and not rule[0](value):
        raise UserError(f"--{name}={value} is not allowed: it must be {rule[1]}.")
    return value_type(value)
