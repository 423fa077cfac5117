import csv
import json
import signal
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from data_fixtures import TINY_SETTINGS, format_flags, read_all_files
from forking import fork_cli
from interruption import load_checkpoint_state
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fixmatch_boss
from fixmatch_boss.runs.directory import read_history
from fixmatch_boss.trainers.boss import Boss
from libml.data import records
from libml.io.files import hold_lock

CONVERGING_SETTINGS = {"train_kimg": 1.5, "image_size": 12, "filters": 8, "uratio": 5, "seed": 100}


def read_untimed_history(run_directory):
    return [entry | {"seconds": None} for entry in read_history(run_directory)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fixmatch_boss.train(train_dir=tmp_path_factory.mktemp("run"), **CONVERGING_SETTINGS)


def test_boss_beats_the_supervised_baseline(run, tmp_path):
    supervised = fixmatch_boss.train(
        train_dir=tmp_path, method="supervised", **CONVERGING_SETTINGS | {"uratio": None}
    )
    assert 0.5 < supervised.accuracy < run.accuracy - 0.05


def test_one_random_label_per_class_is_sufficient(tmp_path):
    settings = CONVERGING_SETTINGS | {"dataset": "digits.100@10-1", "train_kimg": 1}
    assert fixmatch_boss.train(train_dir=tmp_path, **settings).accuracy > 0.6


def test_supervised_on_every_label(tmp_path):
    settings = CONVERGING_SETTINGS | {
        "uratio": None,
        "dataset": "digits-0",
        "batch": 32,
        "train_kimg": 4,
        "filters": None,
    }
    assert fixmatch_boss.train(train_dir=tmp_path, method="supervised", **settings).accuracy > 0.9


def test_the_run_directory_has_the_final_model_predictions_and_history(run):
    entries = read_history(run.directory)
    accuracies = [entry["accuracy"] for entry in entries if "accuracy" in entry]
    assert run.accuracy == accuracies[-1] and run.result["steps"] == entries[-1]["step"] == 154
    assert run.result["median_accuracy"] == np.median(accuracies[-20:])
    assert list(run.result["class_accuracy"]) == list(entries[0]["pseudo_labels"]) == run.classes
    assert sum(entries[0]["pseudo_labels"].values()) == entries[0]["step"] * 50
    events = EventAccumulator(str(run.directory / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("accuracy")] == pytest.approx(accuracies)
    with open(run.directory / "predictions.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["path"] for row in rows] == list(map(str, range(1348)))
    assert keras.saving.load_model(run.directory / "model.keras").output_shape == (None, 10)


def test_a_finished_run_is_reopened_and_other_settings_are_refused(run, cli):
    before = read_all_files(run.directory)
    again = cli(*format_flags(train_dir=run.directory, **CONVERGING_SETTINGS))
    assert "built-in digits" in again.stdout.splitlines()[0] and "already finished" in again.stdout
    other = cli(*format_flags(train_dir=run.directory, lr=0.5, **CONVERGING_SETTINGS))
    assert other.returncode == 2 and "(now 0.5)" in other.stderr
    with hold_lock(run.directory / ".lock"):
        assert (
            "Another run is using"
            in cli(*format_flags(train_dir=run.directory, **CONVERGING_SETTINGS)).stderr
        )
    assert read_all_files(run.directory) == before


def test_a_directory_of_other_files_is_not_modified(tmp_path, cli):
    (tmp_path / "model.keras").write_text("mine")
    assert "holds other files" in cli(*format_flags(train_dir=tmp_path, **TINY_SETTINGS)).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model.keras"]


@pytest.mark.usefixtures("enable_grappler")  # its rewrites must be the same in every process
def test_a_killed_and_interrupted_run_equals_an_uninterrupted_one(tmp_path, cli):
    settings = TINY_SETTINGS | {
        "augment": "cta",
        "arch": "shake",
        "scales": 1,
        "confidence": 0.3,
        "train_kimg": 0.5,
    }
    interrupted = tmp_path / "broken"
    for stop, entries in ((signal.SIGKILL, 3), (signal.SIGINT, 12)):
        process = fork_cli(*format_flags(train_dir=interrupted, **settings))
        while len(read_history(interrupted)) < entries and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(stop)
        errors = process.communicate()[1]
        assert not (interrupted / "result.json").exists()
    assert process.returncode == 130 and errors == "Interrupted. Repeat the command to resume.\n"
    assert "Resuming at step" in cli(*format_flags(train_dir=interrupted, **settings)).stdout
    uninterrupted = fixmatch_boss.train(train_dir=tmp_path / "unbroken", **settings).directory
    np.testing.assert_equal(
        load_checkpoint_state(interrupted), load_checkpoint_state(uninterrupted)
    )
    assert read_untimed_history(interrupted) == read_untimed_history(uninterrupted)
    assert len(list((interrupted / "tensorboard").iterdir())) == 1


@pytest.mark.usefixtures("run_eagerly")
def test_scrambling_test_labels_and_hidden_labels_changes_no_weight(tmp_path):
    settings = TINY_SETTINGS | {"data_dir": tmp_path / "data", "confidence": 0.1, "delta": 0.05}
    settings |= {"train_kimg": 0.03}
    original = fixmatch_boss.train(train_dir=tmp_path / "honest", **settings)
    for name in ("digits-test", "digits-train", "SSL2/digits-unlabel"):
        path = tmp_path / f"data/{name}.tfrecord"
        images, labels = zip(*records.read_records(path), strict=True)
        scrambled = np.random.default_rng(0).permutation(labels).tolist()
        records.write_records(path, zip(images, scrambled, strict=True))
    other = fixmatch_boss.train(train_dir=tmp_path / "scrambled", **settings)
    np.testing.assert_equal(
        load_checkpoint_state(original.directory), load_checkpoint_state(other.directory)
    )
    assert original.result["class_accuracy"] != other.result["class_accuracy"]
    with pytest.raises(fixmatch_boss.UserError, match="other test images"):
        fixmatch_boss.train(train_dir=original.directory, **settings)


class DivergingMethod(Boss):
    def compute_learning_rate(self, step):
        return tf.where(step < 12, 0.03, np.nan)


def test_nan_stops_the_run_with_advice_and_keeps_the_last_good_checkpoint(tmp_path, cli):
    process = cli(
        *format_flags(train_dir=tmp_path, method=f"{__name__}:DivergingMethod", **TINY_SETTINGS)
    )
    assert (
        process.returncode == 2 and "diverged" in process.stderr and "lower --lr" in process.stderr
    )
    assert "no pseudo-label is being accepted" in process.stdout
    state = load_checkpoint_state(tmp_path)
    assert state["state/step"] == 12 and all(np.isfinite(value).all() for value in state.values())
    assert not (tmp_path / "result.json").exists()
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 3
    (tmp_path / "checkpoints/latest.npz").write_bytes(b"PK")
    assert "latest.npz is corrupt" in cli(*process.args).stderr
