"""Windows's file locks, shells and link privilege, simulated from their documentation."""

import errno
import os
import urllib.error
from pathlib import Path

import pytest
from app_helpers import call_api, read_saved_labels
from data_fixtures import format_flags

from fixmatch_boss.reporting.formatting import format_command
from libml.errors import UserError
from libml.io import files


@pytest.fixture
def lock_file(monkeypatch):
    """A function that makes the next `count` renames onto the file `name` fail as on Windows."""
    remaining_failures, replace = {}, os.replace

    def replace_unless_locked(source, target):
        if remaining_failures.get(name := Path(target).name):
            remaining_failures[name] -= 1
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        replace(source, target)

    monkeypatch.setattr(files, "IS_WINDOWS", True)
    monkeypatch.setattr(files, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    monkeypatch.setattr(os, "replace", replace_unless_locked)
    return lambda name, count=100: remaining_failures.update({name: count})


def test_write_is_retried_until_the_lock_is_released(lock_file, tmp_path):
    lock_file("labels.csv", 3)
    files.write_text(tmp_path / "labels.csv", "new")
    assert (tmp_path / "labels.csv").read_text() == "new"


def test_write_to_a_locked_file_names_the_cause_and_changes_nothing(lock_file, tmp_path):
    files.write_text(path := tmp_path / "labels.csv", "old")
    lock_file("labels.csv")
    with pytest.raises(UserError, match=r"labels\.csv is open in another program, such as Excel"):
        files.write_text(path, "new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_app_reports_a_locked_table_and_saves_the_label_on_retry(address, app_setup, lock_file):
    settings, true_classes = app_setup
    original_labels = read_saved_labels(settings["directory"])
    request = address, "do/label", {"labels": [[0, true_classes[0]]]}
    lock_file("labels.csv")
    with pytest.raises(urllib.error.HTTPError) as failure:
        call_api(*request)
    assert b"labels.csv is open in another program" in failure.value.read()
    assert read_saved_labels(settings["directory"]) == original_labels
    lock_file("labels.csv", 0)
    call_api(*request)
    new_labels = read_saved_labels(settings["directory"]).items() - original_labels.items()
    assert [label for _, label in new_labels] == [true_classes[0]]


def test_predict_reports_a_locked_output(get_run, job, cli, lock_file, tmp_path):
    flags = format_flags(train_dir=get_run("pretrained").directory, out=tmp_path / "out.csv")
    lock_file("out.csv")
    process = cli("predict", job.images["test"], *flags)
    assert process.returncode == 2 and "out.csv is open in another program" in process.stderr


@pytest.mark.parametrize("has_output_directory", [False, True])
def test_sort_without_the_link_privilege_can_be_retried(
    get_run, cli, lock_file, monkeypatch, tmp_path, has_output_directory
):
    def deny_link(*_):
        raise OSError(errno.EINVAL, "A required privilege is not held by the client")

    run, output_directory = get_run("pretrained"), tmp_path / "sorted"
    if has_output_directory:
        output_directory.mkdir()
    command = ["sort", *format_flags(train_dir=run.directory, out=output_directory)]
    monkeypatch.setattr(Path, "symlink_to", deny_link)
    process = cli(*command, "--link")
    assert process.returncode == 2 and "Repeat the command without --link" in process.stderr
    lock_file("complete", 2)  # a virus scanner reads the new copies
    assert cli(*command).returncode == 0
    copy_count = sum(path.is_file() for path in output_directory.rglob("*"))
    assert copy_count == len(run.predictions.paths) and not list(tmp_path.rglob(".partial-*"))


@pytest.mark.parametrize(
    "value, expected",
    [
        (r"C:\données\run-1", r"boss --out=C:\données\run-1"),
        (r"C:\my run", r'boss "--out=C:\my run"'),
        ("C:\\my run\\", r'boss "--out=C:\my run\\"'),
        ("a&b|c>d^e;f,g(h)'i", 'boss "--out=a&b|c>d^e;f,g(h)\'i"'),
        ("$(name)`", '& boss "--out=`$(name)``"'),
        ("%PATH%", '& boss "--out=$([char]37)PATH$([char]37)"'),
        ('a"b\u201dc\nd', '& boss "--out=a$([char]34)b$([char]8221)c$([char]10)d"'),
    ],
)
def test_commands_are_quoted_for_windows_shells(monkeypatch, value, expected):
    monkeypatch.setattr(files, "IS_WINDOWS", True)
    assert format_command("boss", out=value) == expected


def test_quoted_program_gets_the_call_operator(monkeypatch):
    monkeypatch.setattr(files, "IS_WINDOWS", True)
    assert format_command(r"C:\Program Files\python", "x") == r'& "C:\Program Files\python" x'
    assert format_command(out="a $b") == '"--out=a `$b"'
