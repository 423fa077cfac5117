"""libml names parameters, and the terminal shows them as flags."""

import ast
import logging
import pickle
import re

import pytest
from conftest import ROOT

from fixmatch_boss.config.messages import FlagFormatter, format_parameters_as_flags
from fixmatch_boss.config.settings import FIELDS
from libml.errors import ParameterError, UserError

USER_TEXT = "100% `arch` %s.csv"


def test_parameter_error_is_formatted_with_flags_and_unchanged_values():
    error = ParameterError("`labeled`=%s has no `header`. Set `text_column`.", USER_TEXT)
    assert str(error) == f"`labeled`={USER_TEXT} has no `header`. Set `text_column`."
    expected = f"--labeled={USER_TEXT} has no `header`. Set --text_column."
    assert format_parameters_as_flags(error) == expected
    assert format_parameters_as_flags(pickle.loads(pickle.dumps(error))) == expected
    assert format_parameters_as_flags(ParameterError("Failed: %s", error)) == f"Failed: {expected}"


@pytest.mark.parametrize("error_type", [UserError, OSError])
def test_other_errors_are_not_rewritten(error_type):
    assert format_parameters_as_flags(error_type(USER_TEXT)) == USER_TEXT


def test_log_record_is_formatted_with_flags_and_unchanged_arguments():
    record = logging.makeLogRecord({"msg": "%s exceeds `max_tokens`=%d", "args": (USER_TEXT, 8)})
    assert FlagFormatter().format(record) == f"{USER_TEXT} exceeds --max_tokens=8"


def walk_libml():
    for path in sorted((ROOT / "libml").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield path.relative_to(ROOT).as_posix(), node


def test_no_string_in_libml_names_a_flag():
    nvidia_smi_arguments = {"--query-gpu=name", "--format=csv,noheader"}
    violations = [
        (path, node.value)
        for path, node in walk_libml()
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if re.search(r"(?<!-)--([a-z]|$)", node.value) and node.value not in nvidia_smi_arguments
    ]
    assert not violations


def test_parameter_names_in_libml_errors_become_flags():
    """A plain UserError would show the backticks, and an unknown name would stay unconverted."""
    calls = [
        (path, ast.unparse(node.func), name)
        for path, node in walk_libml()
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("UserError", "ParameterError")
        for name in re.findall(r"`(\w+)`", ast.unparse(node))
    ]
    assert calls
    assert not [call for call in calls if call[1] == "UserError" or call[2] not in FIELDS]
