"""A user's own method: its flags, its source hash and its table column."""

import json
import re
import shlex
import sys
import types

import pytest
from data_fixtures import TINY_SETTINGS, build_tiny_trainer, format_flags

import fixmatch_boss
from fixmatch_boss import UserError
from fixmatch_boss.config import methods
from fixmatch_boss.config.resolution import resolve_settings

METHOD = "own_method:Own"
SOURCE = """
import tensorflow as tf
from own_constants import OFFSET

from fixmatch_boss.config.hyperparameters import Hyperparameter
from fixmatch_boss.trainers.boss import Boss


class Own(Boss):
    cutoff = Hyperparameter(0.5, "The threshold of every class.", minimum=0, maximum=1)
    sharpen = Hyperparameter(True)

    def thresholds(self, guess, state):
        return tf.fill(guess.confidence.shape, self.cutoff + OFFSET), state
"""
SHORT_RUN = TINY_SETTINGS | {"train_kimg": 0.02, "recipe": "digits", "method": METHOD}


@pytest.fixture(autouse=True)
def source_path(tmp_path, monkeypatch):
    (tmp_path / "own_constants.py").write_text("OFFSET = 0.0\n")
    (tmp_path / "own_method.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(methods, "_imported_hashes", {})
    yield tmp_path / "own_method.py"
    for name in ("own_method", "own_constants"):
        sys.modules.pop(name, None)


def get_source_hash(method=METHOD):
    return resolve_settings({"method": method}).method_source_hash


def test_a_hyperparameter_is_a_validated_flag_of_its_method_only(cli):
    assert build_tiny_trainer(method=METHOD).cutoff == 0.5
    assert build_tiny_trainer(method=METHOD, cutoff=1).cutoff == 1.0
    help_text = cli(f"--method={METHOD}", "--help").stdout
    assert "The threshold of every class. Default: 0.5." in help_text
    assert "--[no]sharpen" in help_text and "method_source_hash" not in help_text
    assert "must be from 0 to 1" in cli(f"--method={METHOD}", "--cutoff=2").stderr
    assert "no flag --cutoff" in cli("--method=boss", "--cutoff=0.3").stderr
    for name in ("cutoff", "method_source_hash"):
        with pytest.raises(UserError, match=f"no setting '{name}'"):
            fixmatch_boss.train(**{name: 0.3})
    assert "cutoff" not in resolve_settings({"cutoff": 0.3}, False, ["cutoff"]).to_flags()


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("sharpen", "lr", "built-in flag"),
        ("sharpen", "classes", "built-in flag"),
        ("sharpen", "weigh", "built-in flag"),
        ("(True)", "([1])", "bool, int, float or str"),
        ("class Own", "class Other", "could not be loaded"),
        ("own_constants", "missing_module", "could not be loaded"),
        ("Own(Boss)", "Own(", "could not be loaded"),
        ("Own(Boss)", "Own", "not a training method"),
    ],
)
def test_an_invalid_method_is_a_user_error(source_path, cli, old, new, message):
    source_path.write_text(SOURCE.replace(old, new))
    process = cli(f"--method={METHOD}")
    assert process.returncode == 2 and message in process.stderr


def test_the_hash_and_the_loaded_code_follow_edits_but_not_comments(source_path):
    original_hash = get_source_hash()
    source_path.write_text(SOURCE + "# A comment.\n")
    assert get_source_hash() == original_hash
    source_path.with_name("own_constants.py").write_text("OFFSET = 0.1\n")
    assert get_source_hash() != original_hash and sys.modules["own_method"].OFFSET == 0.1


def test_a_class_without_a_source_file_is_hashed_by_its_code(source_path, monkeypatch):
    monkeypatch.syspath_prepend(source_path.parent)

    def hash_notebook(source):
        monkeypatch.setitem(sys.modules, "notebook", module := types.ModuleType("notebook"))
        exec(source, vars(module))
        return get_source_hash("notebook:Own")

    original_hash = hash_notebook(SOURCE)
    assert hash_notebook(SOURCE + "unrelated = 1") == original_hash
    assert hash_notebook(SOURCE + "OFFSET = 0.2") != original_hash
    assert hash_notebook(SOURCE.replace("+ OFFSET", "- OFFSET")) != original_hash


@pytest.mark.usefixtures("run_eagerly")
def test_a_stored_run_tracks_its_hyperparameters_and_its_source(source_path, tmp_path, cli):
    command = format_flags(train_dir="run", **SHORT_RUN)
    assert cli(*command, "--cutoff=0.25", "--nosharpen").returncode == 0
    run = fixmatch_boss.load("run")
    assert run.config["settings"]["method_hyperparameters"] == {"cutoff": 0.25, "sharpen": False}
    first_entry = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert set(first_entry["thresholds"].values()) - {None} == {0.25}
    assert cli(*command, "--cutoff=0.5", "--nosharpen").returncode == 2
    command += ["--cutoff=0.25", "--nosharpen"]
    assert "already finished" in cli(*command).stdout
    child = fixmatch_boss.train(from_run="run", method=METHOD, sharpen=True, train_dir="child")
    assert child.settings.method_hyperparameters == {"cutoff": 0.25, "sharpen": True}

    source_path.write_text(SOURCE.replace("+ OFFSET", "- OFFSET"))
    assert "method_source_hash" in cli(*command).stderr

    source_path.write_text("raise SystemExit('opening a run imported its method')")
    del sys.modules["own_method"]
    assert fixmatch_boss.load("run").report().exists() and "own_method" not in sys.modules


def test_the_manuals_example_of_a_hyperparameter(request, tmp_path, cli):
    page = (request.config.rootpath / "docs/adding-a-method.md").read_text(encoding="utf-8")
    source, commands = re.findall(r"(?s)```(?:py|shell)\n(.*?)```", page)
    (tmp_path / "margin_match.py").write_text(source)
    for command in commands.splitlines():
        process = cli(
            *shlex.split(command)[1:], *format_flags(**TINY_SETTINGS | {"train_kimg": 0.02})
        )
        assert process.returncode == 0 and "--margin" in process.stdout, process.stderr


@pytest.mark.usefixtures("run_eagerly")
def test_a_run_stored_without_a_source_hash_resumes(tmp_path, cli):
    command = format_flags(train_dir="run", **SHORT_RUN)
    assert cli(*command).returncode == 0
    config = json.loads((tmp_path / "run/config.json").read_text())
    del config["settings"]["method_source_hash"], config["settings"]["method_hyperparameters"]
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    (tmp_path / "run/result.json").unlink()
    process = cli(*command)
    assert process.returncode == 0 and "Resuming at step" in process.stdout


def test_a_custom_method_has_its_own_table_column(source_path, cli):
    command = ["table", "meta_t_stl10", f"--method={METHOD}", "--cutoff=0.25"]

    def list_runs():
        lines = cli(*command, "--dry_run", "--runs=1").stdout.splitlines()
        return [dict(flag[2:].split("=", 1) for flag in shlex.split(x)[3:]) for x in lines]

    *published_runs, own_run = list_runs()
    assert [run["method"] for run in published_runs] == ["fixmatch", "flexmatch", "meta_t"]
    assert not any("cutoff" in run for run in published_runs)
    assert (own_run["method"], own_run["cutoff"]) == (METHOD, "0.25")
    assert own_run["recipe"] == "meta_t_paper"
    (run_directory := source_path.parent / own_run["train_dir"]).mkdir(parents=True)
    (run_directory / "result.json").write_text('{"accuracy": 0.875}')
    table = cli(*command, "--runs=0").stdout
    assert f"| {METHOD}" in table and "not run [3.51] | 12.5 (1 of 5 runs) |" in table

    source_path.write_text(SOURCE.replace("+ OFFSET", "- OFFSET"))
    assert list_runs()[:-1] == published_runs and "12.5" not in cli(*command, "--runs=0").stdout
