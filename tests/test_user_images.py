import csv
import io
import os
import shutil

import numpy as np
import pytest
from data_fixtures import format_flags, read_all_files
from image_fixtures import (
    CLASS_COLORS,
    create_image,
    read_table,
    save_image,
    write_label_table,
    write_siglip,
)
from PIL import Image

import fixmatch_boss
from libml.backbones import embedder


@pytest.fixture
def copy(job, tmp_path):
    shutil.copytree(job.directory, tmp_path / "job")
    return {name: tmp_path / "job" / name for name in job.images}


def test_a_directory_becomes_a_classifier(trained_run, job):
    rows = read_table(trained_run.directory / "predictions.csv")
    assert {row["path"]: row["label"] for row in rows} == job.truth
    assert all(row["runner_up"] != row["label"] for row in rows)
    assert trained_run.classes == sorted(CLASS_COLORS) and trained_run.accuracy == 1
    assert 0.5 < trained_run.result["baseline_accuracy"] <= 1
    text = (trained_run.directory / "predictions.csv").read_text(encoding="utf-8")
    assert (
        text.startswith("\ufeffpath,label,confidence,runner_up,status,source")
        and ",=1+1" not in text
    )


def test_a_copied_run_predicts_with_no_cache_as_it_did_in_training(trained_run, job, tmp_path, cli):
    shutil.copytree(trained_run.directory, tmp_path / "copy")
    path_flags = format_flags(train_dir=tmp_path / "copy", cache_dir=tmp_path / "empty")
    process = cli("predict", *path_flags, job.images["unlabeled"])
    rows = list(csv.DictReader(io.StringIO(process.stdout)))
    assert [row["path"] for row in rows] == trained_run.predictions.paths
    confidence = [float(row["confidence"]) for row in rows]
    assert confidence == pytest.approx(trained_run.predictions.confidence, abs=1e-4)


def test_evaluate_shows_the_baseline_beside_the_result(trained_run, job, cli):
    process = cli(
        "evaluate", *format_flags(train_dir=trained_run.directory, test=job.images["test"])
    )
    assert "Test accuracy: 100.00%" in process.stdout
    assert f"Supervised baseline: {trained_run.result['baseline_accuracy']:.2%}" in process.stdout


def test_files_arrays_and_pillow_images_get_the_same_answer(trained_run, tmp_path):
    image = create_image(CLASS_COLORS["007"], 999)
    path = save_image(image, tmp_path / "one.png")
    (tmp_path / "broken.jpg").write_bytes(path.read_bytes()[:60])
    actual = trained_run.predict([path, image, np.asarray(image), tmp_path / "broken.jpg"])
    assert actual.labels == ["007"] * 3 + [None] and actual.status == ["ok"] * 3 + ["unreadable"]
    for single in (path, image, np.asarray(image), np.asarray(image)[None]):
        alone = trained_run.predict(single).probabilities
        np.testing.assert_allclose(alone[0], actual.probabilities[0], atol=1e-5)
    with pytest.raises(fixmatch_boss.UserError, match="uint8"):
        trained_run.predict(np.zeros((2, 8, 8, 3)))


def test_predict_replaces_no_file_and_writes_none_among_the_images(get_run, job, tmp_path, cli):
    command = ["predict", f"--train_dir={get_run('scratch').directory}", job.images["unlabeled"]]
    assert cli(*command, f"--out={tmp_path}/out.csv").returncode == 0
    assert len(read_table(tmp_path / "out.csv")) == len(job.truth)
    assert "exists already" in cli(*command, f"--out={tmp_path}/out.csv").stderr
    assert "never written to" in cli(*command, f"--out={job.images['unlabeled']}/x.csv").stderr


def test_arrays_train_like_directories(job, tmp_path):
    images = np.stack(
        [create_image(c, seed) for seed, c in enumerate(list(CLASS_COLORS.values()) * 20)]
    )
    settings = job.pretrained | {"class_prior": {0: 1, 1: 1, 2: 1}, "train_dir": tmp_path}
    run = fixmatch_boss.train(labeled=(images[:3], [0, 1, 2]), unlabeled=images[3:], **settings)
    assert run.accuracy is None and run.predictions.labels == ["0", "1", "2"] * 19


def test_grey_and_four_channel_images_train_from_scratch(job, tmp_path):
    images = [
        create_image(colour, seed) for seed, colour in enumerate(list(CLASS_COLORS.values()) * 4)
    ]
    mixed = [np.asarray(image.convert(("L", "RGBA")[n % 2])) for n, image in enumerate(images)]
    settings = job.scratch | {"train_kimg": 0.05, "train_dir": tmp_path}
    run = fixmatch_boss.train(labeled=(mixed[:3], [0, 1, 2]), unlabeled=mixed[3:], **settings)
    assert run.predictions.status == ["ok"] * 9


def test_bfloat16_features_differ_a_little_and_are_cached_apart(get_run, job, tmp_path):
    settings = job.pretrained | job.images | {"precision": "bfloat16", "train_dir": tmp_path}
    exact, rounded = get_run("pretrained").predictions, fixmatch_boss.train(**settings).predictions
    assert rounded.labels == exact.labels
    assert 0 < np.abs(rounded.confidence - exact.confidence).max() < 0.1


def test_new_labels_and_moved_images_need_no_new_features(
    get_run, job, copy, tmp_path, monkeypatch
):
    run = get_run("pretrained")
    monkeypatch.setattr(embedder, "decode_rows", None)
    chosen = list(job.truth.items())[::25]
    table = write_label_table(
        tmp_path / "job/labels.csv", [(f"unlabeled/{p}", n) for p, n in chosen]
    )
    settings = job.pretrained | copy
    assert fixmatch_boss.train(train_dir=tmp_path / "run", **settings | {"labeled": table}).accuracy
    shutil.copytree(run.directory, tmp_path / "moved")
    assert fixmatch_boss.train(train_dir=tmp_path / "moved", **settings).result == run.result


def test_an_noisy_pool_is_listed_counted_and_left_untouched(job, copy, tmp_path, cli):
    pool = copy["unlabeled"]
    for name in (".DS_Store", "._a.jpg", "Thumbs.db", "notes.txt"):
        (pool / name).write_text("no image")
    shutil.copy(copy["test"] / "007/0.png", pool / "png named as.JPG")
    save_image(create_image((9, 9, 9), 0).resize((300, 300)), pool / "cut.jpg")
    os.truncate(pool / "cut.jpg", 900)
    (pool / "loop").symlink_to(pool)
    (pool / "gone.png").symlink_to(tmp_path / "nowhere")
    before = read_all_files(tmp_path / "job")
    process = cli(*format_flags(train_dir=tmp_path / "run", **job.pretrained | copy))
    assert "cut.jpg: image file is truncated" in process.stdout
    assert "1 test images are also in the pool" in process.stdout
    status = {row["path"]: row["status"] for row in read_table(tmp_path / "run/predictions.csv")}
    assert status.keys() - job.truth.keys() == {"png named as.JPG", "cut.jpg", "gone.png"}
    assert status["cut.jpg"] == status["gone.png"] == "unreadable"
    assert read_all_files(tmp_path / "job") == before


INPUT_ERRORS = {
    "cannot be read": lambda f: (f / "labeled/007/only.png").write_text("x"),
    "has no image": lambda f: (f / "labeled/empty").mkdir(),
    "only one class": lambda f: [shutil.rmtree(f / "labeled" / n) for n in ("007", "=1+1")],
    "two labels": lambda f: shutil.copy(f / "labeled/007/only.png", f / "labeled/=1+1/b.png"),
    "was never labeled": lambda f: (f / "test/007").rename(f / "test/008"),
    "not in a class directory": lambda f: shutil.copy(f / "labeled/007/only.png", f / "labeled"),
    "past the limit": lambda f: Image.new("1", (15000, 15000)).save(f / "labeled/007/huge.png"),
    "is missing": lambda f: shutil.rmtree(f / "unlabeled"),
}


@pytest.mark.parametrize("message", INPUT_ERRORS)
def test_an_error_in_the_images_is_named_before_training(job, copy, tmp_path, cli, message):
    INPUT_ERRORS[message](tmp_path / "job")
    process = cli(*format_flags(train_dir=tmp_path / "run", **job.pretrained | copy))
    assert process.returncode == 2 and message in process.stderr and process.stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "prior, message",
    [
        ("1,2", "2 weights for 3 classes"),
        ("007:1,=1+1:2", "leaves out '<script>'"),
        ("1,0,1", "every weight above 0"),
    ],
)
def test_a_wrong_prior_is_explained(job, cli, prior, message):
    assert message in cli(*format_flags(class_prior=prior, **job.pretrained | job.images)).stderr


@pytest.mark.parametrize("damage", ["garbage", "in the way"])
def test_a_bad_cache_only_costs_time(get_run, job, tmp_path, damage):
    settings = job.pretrained | job.images | {"cache_dir": tmp_path / "cache"}
    if damage == "garbage":
        fixmatch_boss.train(train_dir=tmp_path / "first", **settings)
        for path in (tmp_path / "cache").rglob("*.sqlite"):
            path.write_bytes(b"garbage" * 1000)
    else:
        (tmp_path / "cache").write_text("a file, so nothing can be written under it")
    run = fixmatch_boss.train(train_dir=tmp_path / "run", **settings)
    assert run.predictions.labels == get_run("pretrained").predictions.labels


def test_names_train_without_labels_and_a_file_describes_them(job, tmp_path, cli):
    both = f"{job.pretrained['arch']}+{write_siglip(tmp_path / 'siglip')}"
    command = format_flags(unlabeled=job.images["unlabeled"], image_size=28)
    (names := tmp_path / "names.csv").write_text("Name;Description\nb;blue, mostly\na;\n")
    for run, given in (("listed", "a,b"), ("described", names)):
        process = cli(
            *command, *format_flags(arch=both, class_names=given, train_dir=tmp_path / run)
        )
        assert "Classes with a name but no label: a, b." in process.stdout, process.stderr
        assert "--method" not in process.stdout
    listed, described = (fixmatch_boss.load(tmp_path / run) for run in ("listed", "described"))
    assert listed.classes == ["a", "b"] and listed.result["doubtful"] is True
    assert "Doubtful. Only about 50%" in listed.report().read_text(encoding="utf-8")
    assert described.settings.class_names == '{"a": "", "b": "blue, mostly"}'
    assert not np.allclose(listed.predictions.confidence, described.predictions.confidence)
    assert sum(path.stat().st_size for path in listed.directory.glob("backbone-1*")) < 60_000
    refused = cli(*command, *format_flags(arch=job.pretrained["arch"], class_names="a,b"))
    assert "cannot read class names" in refused.stderr


def test_a_users_label_is_never_overruled(job, copy, tmp_path):
    mislabeled = next(path for path, name in job.truth.items() if name == "007")
    rows = [(f"unlabeled/{path}", name) for path, name in list(job.truth.items())[5::6]]
    table = write_label_table(
        tmp_path / "job/labels.csv", [*rows, (f"unlabeled/{mislabeled}", "=1+1")]
    )
    run = fixmatch_boss.train(
        train_dir=tmp_path / "run", **job.pretrained | copy | {"labeled": table}
    )
    (row,) = (
        row for row in read_table(run.directory / "predictions.csv") if row["path"] == mislabeled
    )
    assert (row["label"], row["runner_up"], row["status"]) == ("=1+1", "007", "ok")
    assert 0.8 < run.result["cross_validated_accuracy"] < 1 and run.result["doubtful"] is False
