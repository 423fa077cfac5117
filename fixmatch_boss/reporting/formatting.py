"""Format metrics and shell commands for display."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from fixmatch_boss.analysis.audit_statistics import Proportion
from libml.io import files

PROGRAM = "fixmatch-boss"
_MAX_CLASSES_SHOWN = 12
_WINDOWS_BARE_WORD = re.compile(r"[\w+=./\\:-]+")
# Special within double quotes: % to cmd.exe; $, ` and typographic quotes to PowerShell.
_WINDOWS_SPECIAL_CHARACTER = re.compile(r'["%$`\u201c-\u201e\x00-\x1f]')


def format_class_values(values: Mapping[str, Any], value_format: str) -> str:
    """Format `values` as `name: value` pairs on one line. Of many classes, show the lowest."""
    pairs = [(name, value) for name, value in values.items() if value is not None]
    shown = pairs
    if len(pairs) > _MAX_CLASSES_SHOWN:
        shown = sorted(pairs, key=lambda pair: pair[1])[:_MAX_CLASSES_SHOWN]
    line = "  ".join(f"{name}: {value_format.format(value)}" for name, value in shown)
    return line if shown is pairs else f"{line}  (the lowest of {len(pairs)})"


def format_command(*arguments: str, **flags: object) -> str:
    """Format `arguments` and `flags` as a command line, quoted for this platform's shells."""
    words = [*arguments, *(f"--{name}={value}" for name, value in flags.items())]
    if not files.IS_WINDOWS:
        return shlex.join(words)
    quoted_words = list(map(_quote_for_windows, words))
    # No quoting of these characters suits both shells. The call operator marks the command as
    # PowerShell's, which also needs it before a quoted program. To cmd.exe it is a syntax error.
    needs_powershell = bool(arguments) and (
        quoted_words[0] != words[0] or any(map(_WINDOWS_SPECIAL_CHARACTER.search, words))
    )
    return "& " * needs_powershell + " ".join(quoted_words)


def _quote_for_windows(word: str) -> str:
    """Quote `word` for cmd.exe and PowerShell, or for PowerShell if it has a special character."""
    if _WINDOWS_BARE_WORD.fullmatch(word):
        return word
    # A character code cannot end the quotes or start an expansion, even if cmd.exe reads it.
    word = _WINDOWS_SPECIAL_CHARACTER.sub(
        lambda match: f"`{match[0]}" if match[0] in "$`" else f"$([char]{ord(match[0])})", word
    )
    # The C runtime reads backslashes before a quote as escapes.
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", word) + '"'


def format_proportion(proportion: Proportion) -> str:
    """Format `proportion` with its counts and its interval."""
    correct_count, total, low, high = proportion
    if not total:
        return "not measured"
    return f"{correct_count / total:.0%} ({correct_count:,} of {total:,}; {low:.0%} to {high:.0%})"


def format_test_scores(scores: Mapping[str, Any]) -> str:
    """Format the test accuracy and the baselines in `scores` as one line."""
    line = f"Test accuracy: {scores['accuracy']:.2%} (balanced: {scores['balanced_accuracy']:.2%})"
    if "baseline_accuracy" in scores:
        line += f". Supervised baseline: {scores['baseline_accuracy']:.2%}"
    if "frozen_accuracy" in scores:
        line += f". Before fine-tuning: {scores['frozen_accuracy']:.2%}"
    return line + "."
