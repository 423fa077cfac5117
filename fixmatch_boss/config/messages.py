"""Spell the parameters in libml's errors and log records as command-line flags."""

import logging
import re
from typing import Any

from fixmatch_boss.config.settings import FIELDS
from libml.errors import ParameterError

_PARAMETER_PATTERN = re.compile(r"`(\w+)`")


def format_parameters_as_flags(message: BaseException | logging.LogRecord) -> str:
    """Return the text of an exception or a log record, with `arch` spelled as --arch.

    Only the format string of a ParameterError or a log record is rewritten. User data is in the
    arguments, so a text or a file name that contains backticks is never altered.
    """
    if isinstance(message, ParameterError):
        return _format_template(message.template, message.values)
    if isinstance(message, logging.LogRecord):
        if isinstance(message.msg, str) and isinstance(message.args, tuple):
            return _format_template(message.msg, message.args)
        return message.getMessage()
    return str(message)


def _format_template(template: str, values: tuple[Any, ...]) -> str:
    template = _PARAMETER_PATTERN.sub(_format_flag, template)
    values = tuple(
        format_parameters_as_flags(value) if isinstance(value, ParameterError) else value
        for value in values
    )
    return template % values if values else template


def _format_flag(match: re.Match[str]) -> str:
    return f"--{match[1]}" if match[1] in FIELDS else match[0]


class FlagFormatter(logging.Formatter):
    """A log formatter that applies `format_parameters_as_flags`."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return format_parameters_as_flags(record)
