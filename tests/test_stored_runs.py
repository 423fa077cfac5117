"""Runs and projects as users stored them. Later releases must open them. Never regenerate them."""

import dataclasses
import json
import shutil
import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from app_helpers import call_api, serve_project
from conftest import ROOT
from data_fixtures import format_flags, read_all_files
from image_fixtures import CLASS_COLORS, create_image, read_table, write_dinov2, write_image_dataset
from text_fixtures import TOPICS, create_ticket, write_bert, write_csv, write_text_dataset

import fixmatch_boss
from fixmatch_boss.config import resolution, settings
from fixmatch_boss.pipelines.request import build_request
from fixmatch_boss.runs.directory import compute_identity, read_config


@pytest.fixture(params=["pretrained", "scratch"])
def stored(request, tmp_path, monkeypatch):
    """The run, in a working folder with the images and the weights that it was trained on."""
    write_image_dataset(tmp_path, pool_per_class=6)
    write_dinov2(tmp_path / "weights")
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(ROOT / "tests/stored/v1" / request.param, tmp_path / "run")


@pytest.fixture
def new_setting(monkeypatch):
    """As if this release had added --novelty, with a default."""
    for name in ("EmbeddingSettings", "TrainerSettings"):
        old = getattr(settings, name)
        field = ("novelty", float, settings.declare_setting("New.", default=0.5))
        new = dataclasses.make_dataclass(name, [field], bases=(old,), frozen=True)
        monkeypatch.setattr(resolution, name, new)
        monkeypatch.setitem(resolution._UNSUPPORTED_REASONS, new, "here")
        monkeypatch.setitem(settings.SETTINGS, "novelty", settings.get_fields(new)["novelty"])


def test_a_stored_run_opens_whole(stored):
    run = fixmatch_boss.load(stored)
    expected = json.loads((ROOT / "tests/stored/v1/expected.json").read_text())[run.settings.recipe]
    images = [create_image(color, 999) for color in CLASS_COLORS.values()]
    np.testing.assert_allclose(run.predict(images).probabilities, expected, atol=1e-3)
    assert run.evaluate((images, list(CLASS_COLORS))).keys() >= {"accuracy", "baseline_accuracy"}
    assert set(run.predictions.labels) == set(CLASS_COLORS)
    assert "&lt;script&gt;" in run.report().read_text(encoding="utf-8")


def test_a_stored_run_exports(stored, tmp_path):
    run = fixmatch_boss.load(stored)
    run.export(tmp_path / "lite", "litert")
    images = np.asarray(create_image(CLASS_COLORS["007"], 9).resize([run.settings.image_size] * 2))[
        None
    ]
    actual = Interpreter(str(tmp_path / "lite")).get_signature_runner()(images=images)
    np.testing.assert_allclose(
        actual["probabilities"], run.predict(images).probabilities, atol=1e-4
    )


def test_a_stored_run_reopens_resumes_and_starts_a_round(stored, new_setting, cli):
    config = read_config(stored)
    assert config["settings"]["novelty"] == 0.5
    assert compute_identity(config)[:10] in ("3c6aec7945", "ccf15ebe7a")  # as in format 1
    command, before = (
        format_flags(train_dir=stored, **config["given"] | config["places"]),
        read_all_files(stored),
    )
    assert "already finished" in cli(*command).stdout
    assert all(path.read_bytes() == old for path, old in before.items() if path.stem != "config")
    next_run = fixmatch_boss.train(train_dir="round", from_run=stored, seed=2)
    assert next_run.settings.novelty == 0.5 and next_run.accuracy == 1
    (stored / "result.json").unlink()
    process = cli(*command)
    assert process.returncode == 0 and ("Resuming at step" in process.stdout) != bool(
        config["backbone"]
    )
    assert fixmatch_boss.load(stored).predict(create_image(CLASS_COLORS["007"], 9)).labels == [
        "007"
    ]


@pytest.fixture(params=["v2", "v3"])
def stored_examples(request, tmp_path, monkeypatch):
    """v2 holds run format 2 and project format 1; v3 holds run format 3 and project format 2."""
    write_image_dataset(tmp_path, pool_per_class=6), write_text_dataset(tmp_path, 6)
    write_dinov2(tmp_path / "weights"), write_bert(tmp_path / "bert")
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(ROOT / "tests/stored" / request.param, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("kind", ["images", "texts"])
def test_a_run_with_a_head_opens_whole(stored_examples, kind, new_setting, cli):
    run, expected = (
        fixmatch_boss.load(kind),
        json.loads((stored_examples / "expected.json").read_text()),
    )
    images = [create_image(color, 999) for color in CLASS_COLORS.values()]
    new = images if kind == "images" else [create_ticket(topic, 999) for topic in TOPICS]
    np.testing.assert_allclose(run.predict(new).probabilities, expected[kind], atol=0.02)
    assert run.evaluate(run.config["places"]["test"])["accuracy"] == 1 and run.report().exists()
    command = format_flags(train_dir=kind, **run.config["given"] | run.config["places"])
    assert "already finished" in cli(*command).stdout
    assert cli("export", f"--train_dir={kind}", "--format=litert", "--out=lite").returncode == 0
    assert fixmatch_boss.train(train_dir="round", from_run=kind, seed=2).accuracy == 1


def test_a_stored_audit_keeps_its_answers_and_its_sample(stored_examples, cli):
    table, command = stored_examples / "images/audit/audit.csv", ["audit", "--train_dir=images"]
    stored_result = json.loads(table.with_name("result.json").read_text())
    assert cli(*command, f"--answers={table}").returncode == 0
    assert json.loads(table.with_name("result.json").read_text()).items() >= stored_result.items()
    assert cli(*command, "--count=100").returncode == 0
    assert len(read_table(table)) == 18 - stored_result["images"] - stored_result["skipped"]


def test_a_stored_project_opens_whole(stored_examples):
    tables = [
        stored_examples / "project" / name for name in ("labels.csv", "audit.csv", "classes.csv")
    ]
    stored_rows = [row for table in tables for row in read_table(table)]
    with serve_project(stored_examples / "project") as address:
        state = call_api(address, "state")
    assert sorted(state["labels"].values()) == sorted(x["label"] for x in read_table(tables[0]))
    assert set(state["labels"].values()) == set(CLASS_COLORS) and state["auditAnswerCount"] == 1
    rewritten_rows = [row for table in tables for row in read_table(table)]
    assert all(x.items() <= y.items() for x, y in zip(stored_rows, rewritten_rows, strict=True))


def test_a_round_from_format_1_keeps_its_default_backbone(tmp_path, monkeypatch):
    write_image_dataset(tmp_path, pool_per_class=6), write_dinov2(tmp_path / "weights")
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(ROOT / "tests/stored/v1/pretrained", tmp_path / "run")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"given": {}}))
    actual = build_request({"from_run": directory, "seed": 2}).settings
    assert (actual.arch, actual.image_size) == ("weights", 28)


def test_an_audit_adds_the_source_column_to_a_stored_table(stored_examples, cli):
    path = stored_examples / "images/predictions.csv"
    before = read_table(path)
    cli("audit", "--train_dir=images", "--answers=images/audit/audit.csv")
    after, run = read_table(path), fixmatch_boss.load("images")
    assert [row["source"] for row in after] == run.predictions.source
    assert [row["label"] for row in after] == run.predictions.labels
    assert "audit" in run.predictions.source
    pairs = zip(before, after, strict=True)
    assert all(old.items() <= new.items() for old, new in pairs if new["source"] == "model")


def test_a_stored_table_gives_its_corrections_alone(stored_examples):
    rows = read_table(stored_examples / "texts/predictions.csv")
    row = next(row for row in rows if row["label"] == "billing" and float(row["confidence"]) < 1)
    row["label"] = "<script>"
    write_csv(stored_examples / "edited.csv", list(row), *(x.values() for x in rows))
    request = build_request({"from_run": "texts", "labeled": "edited.csv"})
    assert len(request.user_data.labeled) == len(request.parent.read_labels().labels) + 1


def test_an_unknown_version_is_refused(stored, cli):
    config = json.loads((stored / "config.json").read_text())
    (stored / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    process = cli("report", f"--train_dir={stored}")
    assert process.returncode == 2 and "format version 99" in process.stderr


def test_a_model_that_holds_code_is_refused(stored):
    with zipfile.ZipFile(stored / "model.keras") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    function = {
        "class_name": "__lambda__",
        "config": {"code": "", "defaults": None, "closure": None},
    }
    layer = {"module": "keras.layers", "class_name": "Lambda", "config": {"function": function}}
    with zipfile.ZipFile(stored / "model.keras", "w") as archive:
        for name, content in (members | {"config.json": json.dumps(layer)}).items():
            archive.writestr(name, content)
    with pytest.raises(fixmatch_boss.UserError, match="cannot be opened"):
        fixmatch_boss.load(stored).predict(create_image((0, 0, 0), 0))
