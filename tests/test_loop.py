"""Self-training, rounds, suggestions and audits."""

import json
import shlex
import shutil

import numpy as np
import pytest
from data_fixtures import TINY_SETTINGS, format_flags, read_all_files
from image_fixtures import CLASS_COLORS, create_image, read_table, save_image, write_label_table

import fixmatch_boss
from fixmatch_boss.analysis.audit_statistics import estimate_accuracy
from fixmatch_boss.config.resolution import resolve_settings
from fixmatch_boss.pipelines.request import build_request
from fixmatch_boss.reporting.advice import (
    is_unstable,
    suggest_instability_flags,
    suggest_local_minimum_flags,
)
from libml.data import records


@pytest.mark.usefixtures("run_eagerly")
def test_promoted_images_carry_predicted_labels_so_a_wrong_one_stays_wrong(tmp_path):
    settings = TINY_SETTINGS | {"train_kimg": 0.02}
    first = fixmatch_boss.train(
        train_dir=tmp_path / "first", data_dir=tmp_path / "data", **settings
    )
    before = read_all_files(first.directory)
    second = fixmatch_boss.train(
        train_dir=tmp_path / "second", from_run=first.directory, self_train=3
    )
    truth = [label for _, label in records.read_records(tmp_path / "data/digits-train.tfrecord")]
    (path,) = second.directory.glob("digitsp.1@*-label.tfrecord")
    indices = json.loads(path.with_suffix(".json").read_text())["label"]
    written = dict(zip(indices, (label for _, label in records.read_records(path)), strict=True))
    promoted = [int(row["path"]) for row in read_table(second.directory / "promoted.csv")]
    assert len(written) == 10 + len(promoted)
    assert [written[index] for index in promoted] == first.predictions.class_indices[
        promoted
    ].tolist()
    assert any(written[index] != truth[index] for index in promoted)
    assert (
        read_all_files(first.directory) == before
        and not (second.directory / "first_round").exists()
    )
    single_command_run = fixmatch_boss.train(train_dir=tmp_path / "both", self_train=3, **settings)
    np.testing.assert_array_equal(
        single_command_run.predictions.confidence, second.predictions.confidence
    )
    assert (
        fixmatch_boss.load(single_command_run.directory / "first_round").accuracy == first.accuracy
    )


def test_the_papers_recipe_self_trains_with_the_papers_settings():
    settings = build_request({"dataset": "cifar10p.3@10-1", "balance": 4, "self_train": 5})
    settings = settings.resolve_self_training_settings()
    assert (
        settings.balance,
        settings.batch,
        settings.uratio,
        settings.lr,
        settings.wd,
        settings.mom,
    ) == (0, 64, 7, 0.03, 5e-4, 0.9)


def test_a_round_keeps_the_old_run_and_shows_what_changed(get_run, job, tmp_path, cli):
    old = get_run("pretrained")
    before, start = (
        read_all_files(old.directory),
        format_flags(train_dir=tmp_path / "new", **{"from": old.directory}),
    )
    assert "Nothing differs" in cli(*start).stderr
    shutil.copytree(job.images["labeled"], tmp_path / "labeled")
    (tmp_path / "labeled/007").rename(tmp_path / "labeled/swap")
    (tmp_path / "labeled/=1+1").rename(tmp_path / "labeled/007")
    (tmp_path / "labeled/swap").rename(tmp_path / "labeled/=1+1")
    change = "80 of the 120 images in both pools changed class."
    assert change in cli(*start, f"--labeled={tmp_path / 'labeled'}").stdout
    assert change in (tmp_path / "new/report.html").read_text(encoding="utf-8")
    assert read_all_files(old.directory) == before


def test_a_stored_run_cannot_select_code_to_import(get_run, tmp_path, cli):
    shutil.copytree(get_run("scratch").directory, tmp_path / "run")
    config = json.loads((tmp_path / "run/config.json").read_text())
    config["given"]["method"] = "this:Trainer"
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    assert "give that flag again" in cli(f"--from={tmp_path / 'run'}", "--lr=0.1").stderr


def test_suggestions_cover_the_classes_and_a_filled_table_is_kept(job, tmp_path, cli):
    images = {"unlabeled": job.images["unlabeled"], "arch": job.pretrained["arch"]}
    command = ["suggest", *format_flags(classes=3, out=tmp_path, **images)]
    assert cli(*command).returncode == cli(*command).returncode == 0
    rows = read_table(tmp_path / "suggestions.csv")
    assert {row["label"] for row in rows} == {""}
    filled = [(row["path"], job.truth[row["path"].partition("unlabeled/")[2]]) for row in rows]
    assert {label for _, label in filled} == set(CLASS_COLORS)
    table = write_label_table(tmp_path / "suggestions.csv", filled)
    before = table.read_bytes()
    assert "has been filled in" in cli(*command).stderr and table.read_bytes() == before


def test_the_suggested_command_finds_an_unlabeled_class(job, tmp_path, cli):
    shutil.copytree(job.directory, tmp_path / "my job")
    pool, labeled = tmp_path / "my job/unlabeled", tmp_path / "my job/labeled"
    for seed in range(8):
        save_image(create_image((235, 235, 235), seed), pool / f"forgotten {seed}.png")
    process = cli(
        *format_flags(train_dir=tmp_path / "run", labeled=labeled, unlabeled=pool, **job.pretrained)
    )
    (line,) = (line for line in process.stdout.splitlines() if "fixmatch-boss label" in line)
    out = f"--out={tmp_path / 'run-labels'}"
    assert cli("suggest", shlex.split(line)[2], out, "--count=6").returncode == 0
    rows = read_table(tmp_path / "run-labels/suggestions.csv")
    assert any("forgotten" in row["path"] for row in rows[:6])
    assert [row["label"] for row in rows] == [""] * 6 + sorted(CLASS_COLORS)


def test_ignored_items_are_out_of_distribution(job, tmp_path):
    shutil.copytree(job.directory, tmp_path / "job")
    (tmp_path / "job/labeled/007").rename(tmp_path / "job/labeled/ignore")
    images = {name: tmp_path / "job" / name for name in ("labeled", "unlabeled")}
    run = fixmatch_boss.train(train_dir=tmp_path / "run", **images, **job.pretrained)
    assert "ignore" not in run.classes
    predictions = run.predictions
    assert predictions.status == [
        "unfamiliar" if job.truth[p] == "007" else "ok" for p in predictions.paths
    ]
    assert run.predict(create_image(CLASS_COLORS["007"], 999)).status == ["unfamiliar"]


def test_an_audit_scores_the_sample_and_allows_for_skipped_images(get_run, job, tmp_path, cli):
    folder = shutil.copytree(get_run("pretrained").directory, tmp_path / "run")
    assert cli("audit", f"--train_dir={folder}", "--count=30").returncode == 0
    paths = [row["path"] for row in read_table(folder / "audit/audit.csv")]
    labels = [job.truth[path.partition("unlabeled/")[2]] for path in paths]
    labels[0], labels[1], labels[21:] = (
        next(n for n in CLASS_COLORS if n != labels[0]),
        "",
        [""] * 9,
    )
    table = write_label_table(folder / "audit/audit.csv", zip(paths, labels, strict=True))
    process = cli("audit", f"--train_dir={folder}", f"--answers={table}")
    assert "Accuracy: 95.0% (95% interval 71.1% to 99.2%; 20 answers)" in process.stdout
    assert "in an audit of 20" in (folder / "report.html").read_text(encoding="utf-8")
    assert cli("audit", f"--train_dir={folder}", "--count=10", "--seed=2").returncode == 0
    more = [row["path"] for row in read_table(table)]
    assert not set(more) & set(paths[:21]) and (folder / "audit/audit-1.csv").exists()
    rows = [(path, job.truth[path.partition("unlabeled/")[2]]) for path in more]
    write_label_table(table, [(more[0], "07"), *rows[1:]])
    assert "Did you mean '007'?" in cli(*process.args).stderr
    write_label_table(table, rows)
    assert "has been filled in" in cli(*process.args[:2]).stderr
    assert "30 answers)" in cli(*process.args).stdout


@pytest.mark.parametrize("accuracy", [0.6, 0.85, 0.96])
def test_the_audits_interval_covers_the_truth(accuracy):
    samples = np.random.default_rng(0).random((2000, 100)) < accuracy
    covered = [
        scores["low"] <= accuracy <= scores["high"] for scores in map(estimate_accuracy, samples)
    ]
    assert 0.925 < np.mean(covered) < 0.975


def test_a_drop_is_an_instability_and_the_two_remedies_are_opposite():
    rising = [{"confidence": value} for value in np.linspace(0.2, 0.95, 50)]
    assert not is_unstable(rising) and is_unstable(rising + [{"confidence": 0.6}])
    for balance, parameter in ((4, "delta"), (2, "wu")):
        given = {"dataset": "cifar10p.1@10-1", "balance": balance}
        current = resolve_settings(given)
        less, more = (
            resolve_settings(given | remedy(current))
            for remedy in (suggest_instability_flags, suggest_local_minimum_flags)
        )
        for name in (parameter, "lr", "wd"):
            assert getattr(less, name) < getattr(current, name) < getattr(more, name)
        assert more.confidence < current.confidence <= less.confidence
