"""Literal classes and new table formats, through training and the commands that follow it."""

import pandas
from data_fixtures import format_flags
from text_fixtures import create_tickets, write_csv

import fixmatch_boss
from fixmatch_boss.app.launching import open_project


def test_literal_class_stays_a_class_in_runs_and_projects(text_job, tmp_path):
    rows = [(text, "-1" if label == "billing" else label) for text, label in create_tickets(1, 0)]
    labeled = write_csv(tmp_path / "labeled.csv", ("text", "label"), *rows)
    flags = {"unlabeled": text_job.flags["unlabeled"], "arch": text_job.arch, "labeled": labeled}
    run = fixmatch_boss.train(**flags, class_names=["-1"], train_dir=tmp_path / "run")
    assert "-1" in run.classes and run.evaluate(labeled)["images"] == len(rows)
    with open_project(tmp_path / "project", **flags, class_names="-1"):
        pass
    write_csv(
        labeled, ("text", "label"), ("one more", "-1"), ("and another", run.classes[1].upper())
    )
    with open_project(tmp_path / "project", **flags) as (project, _, _):
        assert sorted(project.annotations.classes) == run.classes
        assert len(project.annotations.store.labels) == len(rows) + 2


def test_embedded_images_train_and_can_be_audited(job, tmp_path, cli):
    paths = sorted(job.images["test"].rglob("*.png"))
    labels = [path.parent.name for path in paths]
    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    frame = pandas.DataFrame({"image": cells, "kind": labels, "camera": "left"})
    frame.to_parquet(pool := tmp_path / "pool.parquet")
    run = fixmatch_boss.train(
        labeled=frame.drop_duplicates("kind"),
        label_column="kind",
        unlabeled=pool,
        train_dir=tmp_path / "run",
        **job.pretrained,
    )
    assert run.predictions.labels == labels == run.predict(pandas.DataFrame({"file": paths})).labels
    train_dir = format_flags(train_dir=run.directory)
    assert cli("audit", *train_dir, "--count=2").returncode == 0
    answers = pandas.read_csv(table := run.directory / "audit/audit.csv").assign(label=labels[0])
    answers.to_csv(table, index=False)
    process = cli("audit", *train_dir, f"--answers={table}")
    assert process.returncode == 0, process.stderr
    edited = pandas.read_csv(table := run.directory / "predictions.csv")
    edited.loc[edited.index[edited.source == "model"][0], "label"] = "other"
    edited.to_csv(table, index=False)
    second = fixmatch_boss.train(from_run=run, labeled=table, train_dir=tmp_path / "second")
    assert second.classes == sorted([*run.classes, "other"])
    assert len(second.read_labels().labels) == len(run.classes) + 1
