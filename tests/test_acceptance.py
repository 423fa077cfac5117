"""An audit's threshold and errors reach every output."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT
from image_fixtures import read_table, write_label_table
from text_fixtures import create_tickets, write_csv

import fixmatch_boss

EXPORTS_PAGE = ROOT / "docs/exports.md"


@pytest.fixture(scope="module")
def original_run(text_job, tmp_path_factory):
    directory, truth = tmp_path_factory.mktemp("acceptance"), dict(create_tickets(100, 100))
    pool = write_csv(directory / "pool.csv", ["text"], *zip(truth, strict=True))
    flags = {"unlabeled": pool, "test": None, "train_dir": directory / "run"}
    return fixmatch_boss.train(**text_job.flags | flags), pool, truth


@pytest.fixture
def workspace(original_run, tmp_path, monkeypatch, cli):
    """A copy of the run in `run`. `audit` draws a sample, answers it and returns the output."""
    run, pool, truth = original_run
    monkeypatch.chdir(tmp_path)
    run = fixmatch_boss.load(shutil.copytree(run.directory, tmp_path / "run"))

    def run_audit(draw_flags, score_flags=(), get_answer=truth.get):
        assert cli("audit", "--train_dir=run", *draw_flags).returncode == 0
        table = tmp_path / "run/audit/audit.csv"
        texts = [row["text"] for row in read_table(table)]
        write_csv(table, ("text", "label"), *((text, get_answer(text)) for text in texts))
        process = cli("audit", "--train_dir=run", f"--answers={table}", *score_flags)
        assert process.returncode == 0, process.stderr
        return texts, process.stdout, json.loads(table.with_name("result.json").read_text())

    return SimpleNamespace(run=run, pool=pool, truth=truth, run_audit=run_audit)


def check_outputs(workspace, cli, expected, audited_texts):
    """`expected` is the model's `accepted` for each row of the pool."""
    assert 0 < expected.sum() < len(expected)
    cli("predict", "--train_dir=run", "--out=new.csv", workspace.pool)
    assert [x["accepted"] == "true" for x in read_table("new.csv")] == list(expected)
    recipe, predictions = {}, workspace.run.predict(workspace.pool)
    exec(re.findall(r"```python\n(.*?)```", EXPORTS_PAGE.read_text("utf-8"), re.S)[-1], recipe)
    actual = recipe["find_accepted"](predictions.probabilities, predictions.familiarity, "run")
    assert list(actual) == list(expected)
    expected = expected | np.isin(list(workspace.truth), audited_texts)
    rows = read_table("run/predictions.csv")
    assert [row["accepted"] == "true" for row in rows] == list(expected)
    assert f"{expected.sum()} sorted" in cli("sort", "--train_dir=run", "--out=sorted").stdout


def test_a_certified_precision_sets_accepted_in_every_output(workspace, cli):
    model, truth = workspace.run.model_predictions, workspace.truth
    is_hard = dict(zip(truth, model.confidence < np.quantile(model.confidence, 0.3), strict=True))

    def get_answer(text):
        return next(x for x in model.classes if (x == truth[text]) != is_hard[text])

    first, output, result = workspace.run_audit(
        ["--count=15"], ["--target_precision=0.9"], get_answer
    )
    assert result["threshold"] is None and "more might certify it" in output
    second, output, result = workspace.run_audit(["--count=100"], [], get_answer)
    assert "Certified: at least 90% precision" in output and "(exact)" in output
    expected = model.is_familiar & (model.confidence >= result["threshold"])
    assert 0.5 < result["coverage"] == pytest.approx(expected.mean())
    check_outputs(workspace, cli, expected, first + second)
    report = (workspace.run.directory / "report.html").read_text(encoding="utf-8")
    assert "Precision against coverage" in report and "Audit errors" in report
    assert "Confusion matrix in the audit" in report and "<script>" not in report
    assert workspace.run.predict(workspace.pool, min_confidence=0).accepted.sum() > expected.sum()
    assert "Not certified" in cli("audit", "--train_dir=run", "--target_precision=0.999").stdout
    assert workspace.run.predictions.min_confidence == 0.9


def test_skipped_items_count_as_errors(workspace):
    skipped = set(list(workspace.truth)[::4])
    _, _, result = workspace.run_audit(
        ["--count=100"],
        ["--target_precision=0.9"],
        lambda text: "" if text in skipped else workspace.truth[text],
    )
    assert result["accuracy"] == 1 and result["threshold"] is None


def test_a_sample_by_score_certifies_recall_and_stays_out_of_accuracy(workspace, cli):
    texts, output, result = workspace.run_audit(["--count=90", "--target_recall=billing:0.7"])
    assert np.mean([workspace.truth[text] == "billing" for text in texts]) > 0.45  # of 0.33
    assert "70% recall of billing" in output and "approximate" in output
    assert result["images"] == 0 and workspace.run.quality.source == "estimate"
    predictions = workspace.run.predict(workspace.pool)
    expected = predictions.is_familiar & (np.array(predictions.labels) != "billing")
    probabilities = predictions.probabilities[:, predictions.classes.index("billing")]
    check_outputs(workspace, cli, expected & (probabilities < result["threshold"]), texts)
    random_texts, _, result = workspace.run_audit(["--count=50"])
    assert set(random_texts) & set(texts) and result["images"] == 50
    assert result["answers_used"] == len({*texts, *random_texts})


def test_recall_from_a_random_sample_is_exact(workspace):
    _, output, result = workspace.run_audit(["--count=100"], ["--target_recall=billing:0.8"])
    assert result["exact"] and "80% recall of billing, with 90% confidence (exact)" in output


def test_answers_of_no_class_blame_no_class(workspace, cli):
    ignored = set(list(workspace.truth)[::2])
    workspace.run_audit(["--count=40"], [], lambda x: "ignore" if x in ignored else "billing")
    output = cli("report", "--train_dir=run").stdout
    assert "Doubtful" in output and "of 40 answers fit no class" in output
    assert "Weakest" not in output and "Warning, class" not in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target_precision=95"], "below 1"),
        (["--target_precision=0.9"], "needs answers"),
        (["--target_recall=billing"], "CLASS:R"),
        (["--target_recall=biling:0.9"], "is no class"),
        (["--target_recall=billing:0.9", "--target_precision=0.9"], "one threshold"),
    ],
)
def test_a_bad_target_is_refused(workspace, cli, flags, message):
    process = cli("audit", "--train_dir=run", *flags)
    assert process.returncode == 2 and message in process.stderr


def test_probability_columns_follow_ours_and_rename_those_of_the_user(workspace, cli, tmp_path):
    rows = ("text", "probability_billing", "accepted"), ("refund invoice", "a", "b"), ("", "c", "d")
    table, run = write_csv(tmp_path / "new.csv", *rows), workspace.run
    cli("predict", "--train_dir=run", "--probabilities", "--min_confidence=0", "--out=o.csv", table)
    first, empty = read_table("o.csv")
    actual = [float(first[f"probability_{name}"]) for name in run.classes]
    np.testing.assert_allclose(actual, run.predict(table).probabilities[0], rtol=1e-5)
    assert (first["input_probability_billing"], first["input_accepted"]) == ("a", "b")
    assert (empty["accepted"], empty["probability_billing"]) == ("false", "")


def test_an_audit_stores_thumbnails_of_its_errors(get_run, job, tmp_path, cli):
    directory = shutil.copytree(get_run("pretrained").directory, tmp_path / "run")
    cli("audit", f"--train_dir={directory}", "--count=20")
    table = directory / "audit/audit.csv"
    paths = [row["path"] for row in read_table(table)]
    write_label_table(table, [(path, "007") for path in paths])
    cli("audit", f"--train_dir={directory}", f"--answers={table}")
    names = {path.partition("unlabeled/")[2] for path in paths}
    errors = json.loads((directory / "audit/errors.json").read_text())
    assert {x["name"] for x in errors} == {name for name in names if job.truth[name] != "007"}
    report = (directory / "report.html").read_text(encoding="utf-8")
    assert errors and all(error["thumbnail"] in report for error in errors)
