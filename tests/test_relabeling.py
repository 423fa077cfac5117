"""People correct a few labels, move and renumber their files, and fill their disks."""

import csv
import errno
import json
import shutil
import tempfile

import numpy as np
import pytest
from data_fixtures import format_flags, read_all_files
from image_fixtures import CLASS_COLORS, create_image, read_table, save_image, write_label_table
from text_fixtures import write_csv

import fixmatch_boss
from libml.backbones import embedder


@pytest.fixture
def run(job, tmp_path):
    """Trained on a copy of the job, in which two of the pool's images are labeled too."""
    shutil.copytree(job.directory, tmp_path / "job")
    for path, name in list(job.truth.items())[:2]:
        shutil.copy(tmp_path / "job/unlabeled" / path, tmp_path / "job/labeled" / name)
    images = {name: tmp_path / "job" / name for name in ("labeled", "unlabeled")}
    return fixmatch_boss.train(train_dir=tmp_path / "run", **images, **job.pretrained)


def read_label_counts(run):
    return json.loads((run.directory / "review.json").read_text())["labels"]


def rotate_file_names(pool):
    """Each file takes the next one's name."""
    paths = sorted(pool.rglob("*.png"))
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents[-1:] + contents[:-1], strict=True):
        path.write_bytes(content)


def test_corrections_add_up_round_after_round_unless_told_to_replace(run, job, tmp_path):
    paths, table, last = list(job.truth), tmp_path / "fixes.csv", run
    for number, rows in enumerate(
        [[(paths[0], "=1+1"), (paths[50], "<script>")], [(paths[90], "=1+1")]]
    ):
        last = fixmatch_boss.train(
            from_run=last.directory,
            labeled=write_label_table(table, rows),
            train_dir=tmp_path / str(number),
        )
    assert read_label_counts(last) == {"007": 2, "<script>": 2, "=1+1": 3}
    table.unlink()
    rotate_file_names(tmp_path / "job/unlabeled")
    assert read_label_counts(
        fixmatch_boss.train(from_run=last.directory, train_dir=tmp_path / "2")
    ) == read_label_counts(last)
    only = {"labeled": job.images["labeled"], "replace_labels": True, "train_dir": tmp_path / "3"}
    assert set(
        read_label_counts(fixmatch_boss.train(from_run=last.directory, **only)).values()
    ) == {1}


def test_only_the_edited_rows_of_predictions_become_labels(run, tmp_path, cli):
    rows = read_table(table := run.directory / "predictions.csv")
    next(row for row in rows[::-1] if row["label"] == "007")["label"] = "<script>"
    with open(table, "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    next_run = fixmatch_boss.train(
        from_run=run.directory, labeled=table, train_dir=tmp_path / "again"
    )
    assert read_label_counts(next_run) == {"007": 3, "<script>": 2, "=1+1": 1}
    path_flags = format_flags(
        labeled=shutil.copy(table, tmp_path), unlabeled=tmp_path / "job/unlabeled"
    )
    assert (
        "Add --from=RUN"
        in cli(*path_flags, *format_flags(arch=run.settings.arch, image_size=28)).stderr
    )


def test_an_audit_follows_the_images_and_leaves_out_the_labeled(run, job, tmp_path, cli):
    pool, command = tmp_path / "job/unlabeled", ["audit", f"--train_dir={run.directory}"]
    truth = {(pool / path).read_bytes(): name for path, name in job.truth.items()}
    (pool / list(job.truth)[5]).unlink()
    rotate_file_names(pool)
    assert cli(*command, "--count=500").returncode == 0
    table = run.directory / "audit/audit.csv"
    paths = [row["path"] for row in read_table(table)]
    assert len(paths) == len(job.truth) - 3
    write_label_table(table, [(path, truth[(table.parent / path).read_bytes()]) for path in paths])
    assert "Accuracy: 100.0%" in cli(*command, f"--answers={table}").stdout
    rotate_file_names(pool)
    assert "another image than when" in cli(*command, f"--answers={table}").stderr


def test_suggest_can_be_told_where_the_images_went(run, tmp_path, cli):
    moved = (tmp_path / "job").rename(tmp_path / "moved")
    command = ["suggest", f"--from={run.directory}", f"--out={tmp_path / 'more'}"]
    assert "give --unlabeled" in cli(*command).stderr
    assert "give --labeled" in cli(*command, f"--unlabeled={moved / 'unlabeled'}").stderr
    assert (
        cli(
            *command, *format_flags(unlabeled=moved / "unlabeled", labeled=moved / "labeled")
        ).returncode
        == 0
    )


@pytest.mark.parametrize("link", [False, True])
def test_sorting_keeps_every_image_apart_and_inside_its_directory(job, tmp_path, cli, link):
    pool, out, colours = tmp_path / "pool", tmp_path / "deep/out", list(CLASS_COLORS.values())
    for seed in range(24):
        save_image(create_image(colours[seed % 3], seed), pool / str(seed) / "same name.png")
    (pool / "broken.png").write_text("x")
    labeled = [create_image(colour, 99) for colour in colours], ["../x", "_doubtful", "ignore"]
    run = fixmatch_boss.train(
        labeled=labeled, unlabeled=pool, train_dir=tmp_path / "run", **job.pretrained
    )
    before, threshold = (
        read_all_files(pool),
        np.median(run.predictions.confidence[run.predictions.is_familiar]),
    )
    command = [
        "sort",
        *format_flags(train_dir=run.directory, out=out, min_confidence=threshold, link=link),
    ]
    assert cli(*command).returncode == 0 and read_all_files(pool) == before
    actual = read_all_files(tmp_path / "deep")
    assert sorted(actual.values()) == sorted(before.values())
    assert all(path.is_relative_to(out) and path.is_symlink() == link for path in actual)
    assert len(list((out / "_unfamiliar").iterdir())) == 8
    assert len(list(out.glob("_doubtful/*/*"))) == 8 and len(list(out.glob("**/_._x/*"))) == 8
    assert "exists already" in cli(*command).stderr and read_all_files(tmp_path / "deep") == actual


def test_a_report_holds_no_path_of_this_machine(job, tmp_path):
    files = sorted(job.images["labeled"].glob("*/*"))
    labeled, pool = (files, [path.parent.name for path in files]), [job.images["unlabeled"]]
    run = fixmatch_boss.train(labeled=labeled, unlabeled=pool, train_dir=tmp_path, **job.pretrained)
    assert str(tmp_path.parent) not in run.report().read_text(encoding="utf-8")


def test_review_json_holds_no_absolute_path(job, tmp_path):
    files = sorted(job.images["labeled"].glob("*/*"))
    labeled, pool = (files, [path.parent.name for path in files]), [job.images["unlabeled"]]
    first = fixmatch_boss.train(
        labeled=labeled, unlabeled=pool, train_dir=tmp_path / "first", **job.pretrained
    )
    arch = shutil.copytree(job.pretrained["arch"], tmp_path / "weights")
    settings = {"unlabeled": pool, "labeled": labeled, "arch": arch, "image_size": 28, "seed": 2}
    second = fixmatch_boss.train(from_run=first, train_dir=tmp_path / "second", **settings)
    review = (second.directory / "review.json").read_text()
    assert "only.png" in review and "--arch has changed" in review
    assert str(tmp_path.parent) not in review


@pytest.mark.parametrize("change", ["deleted", "edited"])
def test_a_changed_photo_is_named_and_keeps_its_label_for_later_rounds(
    run, job, tmp_path, cli, change
):
    name = list(job.truth)[50]
    photo, table = tmp_path / "job/unlabeled" / name, tmp_path / "fixes.csv"
    content, item_id = photo.read_bytes(), bytes(run.item_ids[run.predictions.paths.index(name)])
    write_label_table(table, [(name, "007")])
    fixmatch_boss.train(from_run=run, labeled=table, train_dir=tmp_path / "1")
    if change == "deleted":
        photo.unlink()
    else:
        table.unlink()
        save_image(create_image((1, 2, 3), 0), photo)
    process = cli("train", f"--from={tmp_path / '1'}", f"--train_dir={tmp_path / '2'}")
    assert process.returncode == 0 and f"{photo}, labeled '007', is gone" in process.stdout
    assert read_label_counts(second := fixmatch_boss.load(tmp_path / "2")) == read_label_counts(run)
    assert second.read_labels().labels[item_id].label == "007"
    photo.write_bytes(content)
    third = fixmatch_boss.train(from_run=second, train_dir=tmp_path / "3")
    assert read_label_counts(third)["007"] == read_label_counts(run)["007"] + 1


def test_a_mistyped_path_is_still_refused(run, tmp_path, cli):
    table = write_label_table(tmp_path / "fixes.csv", [("typo.png", "007")])
    process = cli("train", *format_flags(**{"from": run.directory}, labeled=table))
    assert process.returncode == 2 and "there is no file 'typo.png'" in process.stderr


def test_an_inherited_table_follows_renamed_files(run, job, tmp_path):
    table = write_label_table(tmp_path / "fixes.csv", [list(job.truth.items())[50]])
    first = fixmatch_boss.train(from_run=run, labeled=table, train_dir=tmp_path / "1")
    rotate_file_names(tmp_path / "job/unlabeled")
    second = fixmatch_boss.train(from_run=first, train_dir=tmp_path / "2")
    assert second.read_labels().labels.keys() == first.read_labels().labels.keys()


def test_a_correction_survives_respelling_renaming_and_deletion(run, job, tmp_path):
    rows = read_table(run.directory / "predictions.csv")
    index = next(n for n, x in enumerate(rows) if (x["label"], x["source"]) == ("007", "model"))
    rows[index]["label"] = "<script>"
    for row in rows:  # as a spreadsheet saves them
        row["label"] = row["label"].replace("007", "7")
        row["confidence"] = f"{float(row['confidence']):.3f}".replace(".", ",")
    table = write_csv(tmp_path / "edited.csv", list(rows[0]), *(row.values() for row in rows))
    (tmp_path / "job/unlabeled" / rows[-1]["path"]).unlink()
    rotate_file_names(tmp_path / "job/unlabeled")
    labels = fixmatch_boss.train(
        from_run=run, labeled=table, train_dir=tmp_path / "1"
    ).read_labels()
    (new_id,) = labels.labels.keys() - run.read_labels().labels.keys()
    assert new_id == bytes(run.item_ids[index]) and labels.labels[new_id].label == "<script>"


def test_a_photo_removed_from_its_class_directory_is_named(run, tmp_path, cli):
    (photo := tmp_path / "job/labeled/007/only.png").unlink()
    process = cli("train", f"--from={run.directory}", f"--train_dir={tmp_path / '1'}")
    assert process.returncode == 0 and f"{photo}, labeled '007', has left" in process.stdout


@pytest.mark.parametrize("is_existing", [False, True])
def test_an_interrupted_sort_looks_unfinished_and_resumes(
    run, tmp_path, cli, monkeypatch, is_existing
):
    out, copied, copy_file = tmp_path / "outputs/sorted", [], shutil.copy2
    (out if is_existing else out.parent).mkdir(parents=True)

    def copy_until_disk_full(source, target):
        copied.append(copy_file(source, target))
        if len(copied) == 20:
            target.write_bytes(source.read_bytes()[:9])
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copy2", copy_until_disk_full)
    command = ["sort", *format_flags(train_dir=run.directory, out=out)]
    assert cli(*command).returncode == 2
    assert out.exists() == is_existing and not list(out.glob("[!.]*"))
    assert cli(*command).returncode == 0
    originals = read_all_files(tmp_path / "job/unlabeled")
    assert sorted(read_all_files(out.parent).values()) == sorted(originals.values())
    assert len(copied) == len(originals) + 1 and not list(out.parent.rglob(".*"))


def test_full_disks_and_a_killed_export(run, job, tmp_path, cli, monkeypatch):
    import keras  # slow, and no other test here needs it
    import tensorflow as tf

    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def raise_tensorflow_disk_full(*_, **__):
        raise tf.errors.ResourceExhaustedError(None, None, "variables; No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(embedder, "_MAX_ROWS_IN_MEMORY", 2)
        file_backed = run.predict(job.images["test"]).labels
        patch.setattr(tempfile, "TemporaryFile", raise_disk_full)
        assert run.predict(job.images["test"]).labels == file_backed
        archive_class = type(keras.export.ExportArchive())
        patch.setattr(archive_class, "write_out", raise_tensorflow_disk_full)
        process = cli("export", *format_flags(train_dir=run.directory, out=tmp_path / "saved"))
    assert process.returncode == 2 and "Free some space" in process.stderr
    (run.directory / ".partial-left/model").mkdir(parents=True)
    assert (
        cli(
            *format_flags(train_dir=run.directory, **run.config["given"] | run.config["places"])
        ).returncode
        == 0
    )
    assert not list(run.directory.glob(".partial-*"))


def test_a_pool_listed_in_a_table_takes_corrections(job, tmp_path):
    rows = ([job.images["unlabeled"] / path] for path in job.truth)
    settings = (
        job.pretrained | job.images | {"unlabeled": write_csv(tmp_path / "p.csv", ["path"], *rows)}
    )
    run = fixmatch_boss.train(train_dir=tmp_path / "run", **settings)
    rows = read_table(run.directory / "predictions.csv")
    rows[3]["label"] = "ignore"
    table = write_csv(tmp_path / "edited.csv", list(rows[0]), *(row.values() for row in rows))
    second = fixmatch_boss.train(from_run=run, labeled=table, train_dir=tmp_path / "second")
    assert second.predictions.labeled_rows.tolist() == [3]
    assert second.predictions.labels[3] == "ignore"
