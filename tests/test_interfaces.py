"""The command line, Python and the app share one learner, label store, predictor and summary."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from app_helpers import finish_project, wait_for_fit
from data_fixtures import format_flags
from image_fixtures import read_table, write_label_table, write_siglip
from text_fixtures import TOPICS, create_ticket

import fixmatch_boss
from fixmatch_boss.app.launching import open_project
from fixmatch_boss.app.views import build_overview
from fixmatch_boss.reporting.doubt import assess_fit
from fixmatch_boss.reporting.quality import summarize_quality
from fixmatch_boss.runs.label_store import Selection
from libml.backbones import catalog


@pytest.fixture
def settings(job, tmp_path, monkeypatch):
    """Labels inside and outside the pool, a class to ignore, and a backbone that reads names."""
    monkeypatch.setattr(catalog, "DEFAULT_IMAGE_SIZE", 28)
    root = shutil.copytree(job.directory, tmp_path / "job")
    rows = [(f"unlabeled/{path}", name) for path, name in list(job.truth.items())[::30]]
    rows += [("labeled/007/only.png", "007"), (f"unlabeled/{list(job.truth)[-1]}", "junk")]
    return {
        "labeled": write_label_table(root / "labels.csv", rows),
        "unlabeled": root / "unlabeled",
        "arch": f"{job.pretrained['arch']}+{write_siglip(tmp_path / 'siglip')}",
        "ignore_class": "junk",
    }


@pytest.mark.parametrize(
    "overrides", [{}, {"class_prior": "007:6,<script>:1,=1+1:2", "use_names": False, "seed": 3}]
)
@pytest.mark.parametrize("from_run", [False, True])
def test_same_labels_and_flags_give_same_probabilities_and_quality(
    settings, overrides, from_run, job, tmp_path, cli
):
    settings |= overrides
    terminal = cli(*format_flags(train_dir=tmp_path / "cli", **settings)).stdout
    python_run = fixmatch_boss.train(train_dir=tmp_path / "python", **settings)
    expected = python_run.predict(settings["unlabeled"]).probabilities
    arguments = {"from_run": python_run.directory} if from_run else settings
    with open_project(tmp_path / "project", **arguments) as (project, model, export_worker):
        app_probabilities = wait_for_fit(project, model).classifier.predict_proba(
            fixmatch_boss.embed(settings["unlabeled"], settings["arch"])
        )
        np.testing.assert_allclose(app_probabilities, expected, atol=1e-4)
        assert build_overview(project, model)["quality"]["lines"] == python_run.quality.lines
        for _ in range(12):
            item = build_overview(project, model)["auditQueue"][0]
            project.set_audit_answer(item, job.truth[project.get_name(item)] if item % 3 else "007")
        wait_for_fit(project, model)
        audited_lines = build_overview(project, model)["quality"]["lines"]
        app_run = finish_project(export_worker)

    assert all(line in terminal for line in python_run.quality.lines)
    assert app_run.quality.source == "audit" and app_run.quality.lines == audited_lines
    assert audited_lines[-1] in app_run.report().read_text(encoding="utf-8")
    for run in (fixmatch_boss.load(tmp_path / "cli"), app_run):
        probabilities = run.predict(settings["unlabeled"]).probabilities
        np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_selection_survives_restart_finish_and_later_rounds(settings, job, tmp_path, cli):
    def count_selections(run):
        selections = [record.selection for record in run.read_labels().records]
        return [selections.count(x) for x in (Selection.ACTIVE_LEARNING, Selection.BROWSING)]

    with open_project(tmp_path / "project", **settings) as (project, _, _):
        project.set_labels({1: job.truth[project.get_name(1)]}, "active_learning")
        project.set_labels({2: job.truth[project.get_name(2)]}, "browsing")
    selections = [row["selection"] for row in read_table(tmp_path / "project/labels.csv")]
    assert selections == ["imported"] * 6 + ["active_learning", "browsing"]
    with open_project(tmp_path / "project") as (project, model, export_worker):
        wait_for_fit(project, model)
        run = finish_project(export_worker)
    assert count_selections(run) == [1, 1]

    assert (
        cli(
            "suggest", *format_flags(out=tmp_path / "more", count=3), f"--from={run.directory}"
        ).returncode
        == 0
    )
    rows = read_table(table := tmp_path / "more/suggestions.csv")
    rows[0]["label"] = job.truth[rows[0]["path"].partition("unlabeled/")[2]]
    table.write_text("\n".join(map(",".join, [rows[0], *(row.values() for row in rows)])), "utf-8")
    next_run = fixmatch_boss.train(from_run=run, labeled=table, train_dir=tmp_path / "next")
    assert count_selections(next_run) == [2, 1]


def test_class_prior_follows_renames_and_merges(settings, tmp_path):
    settings["class_prior"] = "007:6,<script>:1,=1+1:1"
    with open_project(tmp_path / "project", **settings) as (project, _, _):
        project.edit_class("007", "red")
        project.merge_classes("=1+1", "<script>")
    with open_project(tmp_path / "project", **settings) as (project, model, _):
        prior = wait_for_fit(project, model).classifier.class_prior
        assert prior.tolist() == [0.25, 0.75]
        project.add_classes(["new"])
        assert "'new' has no weight" in build_overview(project, model)["error"]


def test_duplicate_texts_share_one_label_across_restarts(text_job, tmp_path):
    texts = [create_ticket(topic, seed) for topic in TOPICS for seed in range(5)]
    pool = tmp_path / "pool.jsonl"
    pool.write_text("".join(json.dumps({"text": text}) + "\n" for text in [*texts, texts[0]]))
    arguments = {"unlabeled": pool, "arch": text_job.arch, "class_names": "a,b"}
    with open_project(tmp_path / "project", **arguments) as (project, _, _):
        project.set_labels({0: "a", 7: "a"}, "browsing")
        project.set_labels({15: "b"}, "browsing")
    with open_project(tmp_path / "project") as (project, _, _):
        assert project.get_item_labels(project.annotations.store.labels) == {
            0: "b",
            15: "b",
            7: "a",
        }


def test_predictor_is_thread_safe(get_run, job, tmp_path):
    expected = get_run("pretrained").predict(job.images["test"]).probabilities
    run = fixmatch_boss.load(get_run("pretrained").directory, cache_dir=tmp_path)
    with ThreadPoolExecutor(6) as executor:
        for predictions in executor.map(run.predict, [job.images["test"]] * 6):
            np.testing.assert_allclose(predictions.probabilities, expected, atol=1e-5)


def test_quality_comes_from_audit_then_test_set_then_estimate():
    result = assess_fit({"expected_accuracy": 0.6}, unfamiliar_count=0, pool_size=100)
    audit = {"images": 30, "accuracy": 0.5, "low": 0.33, "high": 0.67}
    summaries = [
        summarize_quality(result),
        summarize_quality(result | {"accuracy": 0.9}),
        summarize_quality(result | {"accuracy": 0.9}, audit),
    ]
    assert [(x.source, x.accuracy, x.is_doubtful) for x in summaries] == [
        ("estimate", 0.6, True),
        ("test", 0.9, False),
        ("audit", 0.5, True),
    ]
