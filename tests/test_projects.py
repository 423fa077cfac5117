"""A project's files survive what users do to them and to the pool."""

import contextvars
import json
import shutil

import pytest
from app_helpers import finish_project, wait_for_fit, wait_until
from image_fixtures import read_table
from text_fixtures import TOPICS, create_ticket, write_csv

from fixmatch_boss.app.launching import open_project
from fixmatch_boss.app.project import change_origin
from fixmatch_boss.app.snapshots import SnapshotCache
from fixmatch_boss.app.views import build_overview
from fixmatch_boss.config import recipes
from fixmatch_boss.pipelines import finetuning_offer
from libml.backbones import catalog
from libml.errors import UserError

TEXTS = [create_ticket(topic, seed) for topic in TOPICS for seed in range(4)]
LABELS = dict(zip((0, 4, 8), TOPICS, strict=True))


def write_pool(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def get_labels(project):
    return project.get_item_labels(project.annotations.store.labels)


@pytest.fixture
def directory(text_job, tmp_path):
    """A project with three labels, one of them on a text that holds a NUL."""
    pool = write_pool(tmp_path / "pool.jsonl", [TEXTS[0] + "\0", *TEXTS[1:]])
    arguments = {"unlabeled": pool, "arch": text_job.arch, "class_names": list(TOPICS)}
    with open_project(tmp_path / "project", **arguments) as (project, _, _):
        project.set_labels(LABELS, "browsing")
    return tmp_path / "project"


def test_a_text_with_a_nul_keeps_its_label(directory):
    with open_project(directory) as (project, _, _):
        assert get_labels(project) == LABELS and len(project) == len(TEXTS)


def test_added_columns_survive_relabeling_renaming_and_unlabeling(directory):
    for name in ("labels.csv", "classes.csv"):
        rows = read_table(directory / name)
        lines = [["note", *rows[0]], *([f"n{n}", *row.values()] for n, row in enumerate(rows))]
        (directory / name).write_text("\n".join(map(",".join, lines)), "utf-8-sig")
    with open_project(directory) as (project, _, _):
        project.edit_class("billing", "payments")
        project.set_labels({4: "payments", 8: None, 9: "payments"}, "browsing")
    with open_project(directory) as (project, _, _):
        assert get_labels(project) == dict.fromkeys((0, 4, 9), "payments")
    notes = {row["text"].rstrip("\0"): row["note"] for row in read_table(directory / "labels.csv")}
    assert notes == {TEXTS[0]: "n0", TEXTS[4]: "n1", TEXTS[8]: "n2", TEXTS[9]: ""}
    assert [row["note"] for row in read_table(directory / "classes.csv")] == ["n0", "n1", "n2"]


def test_conflicting_labels_of_duplicate_rows_are_both_kept(directory):
    write_csv(directory / "labels.csv", ("text", "label"), (TEXTS[1], "a"), (TEXTS[1], "b"))
    for _ in range(2):
        with open_project(directory) as (project, _, _):
            assert get_labels(project) == {1: "b"}
        assert [row["other_label"] for row in read_table(directory / "labels.csv")] == ["a"]


def test_audit_answers_follow_their_texts_when_the_open_pool_is_reordered(directory):
    with open_project(directory) as (project, model, export_worker):
        for item in (1, 2, 5, 9):
            project.set_audit_answer(item, list(TOPICS)[item // 4])
        wait_for_fit(project, model)
        write_pool(directory.with_name("pool.jsonl"), TEXTS[4:] + TEXTS[:4])
        run = finish_project(export_worker)
    result = json.loads((run.directory / "audit/result.json").read_text())
    assert (result["images"], result["accuracy"]) == (4, 1)


def test_a_deleted_runs_export_is_not_offered_for_a_new_run(directory):
    with open_project(directory) as (project, model, export_worker):
        wait_for_fit(project, model)
        finish_project(export_worker)
        shutil.rmtree(finish_project(export_worker, "litert").directory)
    with open_project(directory) as (project, model, export_worker):
        wait_for_fit(project, model)
        assert finish_project(export_worker).directory.name == "run-2"
        assert not export_worker.list_runs()[0]["outputs"]


def test_a_deleted_labeled_image_is_reported_and_does_not_block_finish(job, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "DEFAULT_IMAGE_SIZE", 28)
    pool = shutil.copytree(job.images["unlabeled"], tmp_path / "pool")
    arguments = {
        "unlabeled": pool,
        "labeled": job.images["labeled"],
        "arch": job.pretrained["arch"],
    }
    with open_project(tmp_path / "project", **arguments) as (project, model, export_worker):
        project.set_labels({0: "007"}, "browsing")
        wait_for_fit(project, model)
        path, content = project.get_source(0), project.get_source(0).read_bytes()
        path.unlink()
        finish_project(export_worker)
    with open_project(tmp_path / "project") as (project, model, _):
        assert build_overview(project, model)["missingNames"] == [path.name]
    path.write_bytes(content)
    with open_project(tmp_path / "project") as (project, _, _):
        assert get_labels(project)[0] == "007" and not project.missing_names


def test_undo_refuses_a_change_that_another_origin_has_built_on(directory):
    def run_from(origin, action, *arguments):
        context = contextvars.copy_context()
        context.run(change_origin.set, origin)
        return context.run(action, *arguments)

    with open_project(directory) as (project, _, _):
        run_from("first", project.set_labels, {1: "billing", 2: "billing"}, "browsing")
        run_from("first", project.add_classes, ["other"])
        run_from("second", project.set_labels, {2: "other"}, "browsing")
        for description in ("Added the class other", "Labeled 2 texts as billing"):
            with pytest.raises(UserError, match=f"Cannot undo “{description}”"):
                run_from("first", project.revert_change, "undo")
        assert get_labels(project) == LABELS | {1: "billing", 2: "other"}


def test_stored_preferences_are_applied(directory):
    (directory / "preferences.json").write_text(
        '{"key_indices": {"billing": 4}, "dismissed_warnings": ["a\\nb"], "target_precision": 0.8}'
    )
    with open_project(directory) as (project, _, _):
        annotations = project.annotations
    key_indices = {name: info.key_index for name, info in annotations.classes.items()}
    assert key_indices.pop("billing") == 4 and sorted(key_indices.values()) == [0, 1]
    assert (annotations.dismissed_warnings, annotations.target_precision) == ({"a\nb"}, 0.8)


def test_a_reopened_project_shows_cached_predictions_unless_its_inputs_changed(directory):
    def load_cached_snapshot():
        with open_project(directory) as (project, model, _):
            return SnapshotCache(project, model._settings).load_snapshot()

    with open_project(directory) as (project, model, _):
        expected = wait_for_fit(project, model).predictions
    cached = load_cached_snapshot().fit.predictions
    assert (cached.labels, *cached.confidence) == (expected.labels, *expected.confidence)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SnapshotCache, "save_snapshot", lambda *_: None)
        write_pool(directory.with_name("pool.jsonl"), [TEXTS[0] + "\0", *TEXTS[:0:-1]])
        assert load_cached_snapshot() is None


def test_finish_offers_fine_tuning_and_keeps_the_audit(app_setup, job, monkeypatch):
    (settings, truth), get_defaults = app_setup, recipes.RECIPES["finetune"]
    monkeypatch.setattr(finetuning_offer, "_MAX_EXPECTED_ACCURACY", 1)
    monkeypatch.setitem(
        recipes.RECIPES, "finetune", lambda x: get_defaults(x) | {"train_kimg": 0.01}
    )
    with open_project(**settings, labeled=job.images["labeled"]) as (project, model, worker):
        project.set_audit_answer(0, truth[0])
        wait_for_fit(project, model)
        finish_project(worker)
        assert "It takes about" in worker.list_runs()[0]["finetuningOffer"]
        project.edit_class(truth[0], "renamed")
        worker.finetune_run(1)
        wait_until(lambda: not worker.get_status()["task"], timeout=300)
        assert not worker.get_status()["error"]
        summary = worker.list_runs()[0]
    assert "One of the two runs is fine-tuned." in summary["changes"]
    assert not summary["finetuningOffer"]
    audit = json.loads((settings["directory"] / "run-2/audit/result.json").read_text())
    assert (audit["images"], audit["accuracy"]) == (1, 1)
