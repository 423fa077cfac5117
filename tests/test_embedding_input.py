"""Embeddings that were computed elsewhere, as the input of every command."""

import csv
import json
import shlex

import numpy as np
import pandas as pd
import pytest
from ai_edge_litert.interpreter import Interpreter
from test_docs import read_code_blocks

import fixmatch_boss
from fixmatch_boss.app.launching import open_project
from libml.data.dataset import open_dataset
from libml.errors import UserError

CLASSES = np.array(["cat", "dog", "fox"])
TRUTH = np.tile(CLASSES, 30)
IDS = [f"item-{index}" for index in range(len(TRUTH))]


def create_vectors(seed, width=12):
    centers = np.eye(3, width) * 4
    noise = np.random.default_rng(seed).normal(0, 0.4, (len(TRUTH), width))
    return (np.tile(centers, (30, 1)) + noise).astype(np.float32)


VECTORS = create_vectors(0)


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows):
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


def fill_labels(path):
    rows = [row | {"label": TRUTH[IDS.index(row["id"])]} for row in read_csv(path)]
    write_csv(path, rows)
    return rows


@pytest.fixture
def pool(tmp_path):
    np.savez(tmp_path / "pool.npz", embeddings=VECTORS, ids=np.array(IDS))
    return tmp_path / "pool.npz"


@pytest.fixture
def run(pool, tmp_path):
    labels = write_csv(tmp_path / "labels.csv", {"id": IDS[:3], "label": CLASSES})
    return fixmatch_boss.train(unlabeled=pool, labeled=labels, train_dir=tmp_path / "run")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv", "frame"])
def test_table_with_partial_label_column_is_pool_and_labeled_set(tmp_path, suffix):
    labels = [*CLASSES, *[None] * (len(TRUTH) - 3)]
    source = frame = pd.DataFrame({"id": IDS, "embedding": VECTORS.tolist(), "label": labels})
    if suffix != "frame":
        source = tmp_path / f"pool.{suffix}"
        if suffix == "jsonl":
            frame.to_json(source, orient="records", lines=True, double_precision=15)
        else:
            getattr(frame, f"to_{suffix}")(source, index=False)
    assert open_dataset(source).ids.tolist() == open_dataset(VECTORS).ids.tolist()
    run = fixmatch_boss.train(unlabeled=source, labeled=source, train_dir=tmp_path / "run")
    rows = read_csv(run.directory / "predictions.csv")
    assert [(row["id"], row["label"]) for row in rows] == list(zip(IDS, TRUTH, strict=True))
    assert [row["source"] for row in rows[:4]] == ["user", "user", "user", "model"]
    assert "embedding" not in rows[0]


def test_label_table_indexes_npy_rows_from_zero(tmp_path):
    np.save(pool := tmp_path / "pool.npy", VECTORS.astype(np.float64))
    labels = write_csv(tmp_path / "labels.csv", {"index": [0, 4, 8], "label": CLASSES})
    run = fixmatch_boss.train(unlabeled=pool, labeled=labels, train_dir=tmp_path / "run")
    rows = read_csv(run.directory / "predictions.csv")
    assert [row["label"] for row in rows] == TRUTH.tolist()
    assert [row["index"] for row in rows if row["source"] == "user"] == ["0", "4", "8"]


def test_predict_evaluate_and_litert_export_agree(run, tmp_path):
    run, vectors = fixmatch_boss.load(run.directory), create_vectors(1)
    np.testing.assert_allclose(
        run.predict(VECTORS).confidence[3:], run.predictions.confidence[3:], atol=1e-5
    )
    predictions = run.predict(vectors)
    assert predictions.labels == run.predict(vectors.tolist()).labels == TRUTH.tolist()
    np.savez(tmp_path / "test.npz", embeddings=vectors, labels=TRUTH)
    assert run.evaluate(tmp_path / "test.npz")["accuracy"] == 1
    run.export(tmp_path / "model.tflite", "litert")
    outputs = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(embeddings=vectors)
    np.testing.assert_allclose(outputs["probabilities"], predictions.probabilities, atol=1e-4)


def test_suggest_and_audit_identify_rows_in_a_reordered_pool(cli, pool, tmp_path):
    out, run_directory = tmp_path / "first", tmp_path / "run"
    assert not cli("suggest", f"--unlabeled={pool}", "--classes=3", f"--out={out}").returncode
    assert {row["label"] for row in fill_labels(out / "suggestions.csv")} == set(CLASSES)
    np.savez(pool, embeddings=VECTORS[::-1], ids=np.array(IDS[::-1]))
    run = fixmatch_boss.train(
        unlabeled=pool, labeled=out / "suggestions.csv", train_dir=run_directory
    )
    assert run.predictions.labels == TRUTH[::-1].tolist()
    assert {x.selection for x in run.read_labels().records} == {"active_learning"}
    result = cli("audit", f"--train_dir={run_directory}", "--count=20", f"--out={out}")
    assert not result.returncode, result.stderr
    rows = fill_labels(out / "audit.csv")
    rows[0]["label"] = "cat" if rows[0]["label"] != "cat" else "dog"
    write_csv(out / "audit.csv", rows)
    np.savez(pool, embeddings=VECTORS, ids=np.array(IDS))
    result = cli("audit", f"--train_dir={run_directory}", f"--answers={out / 'audit.csv'}")
    assert not result.returncode, result.stderr
    assert json.loads((run_directory / "audit/result.json").read_text())["accuracy"] == 0.95
    assert not cli("sort", f"--train_dir={run_directory}", f"--out={tmp_path / 's'}").returncode
    sorted_ids = [row["id"] for path in (tmp_path / "s").rglob("*.csv") for row in read_csv(path)]
    assert sorted(sorted_ids) == sorted(IDS)


def test_labels_outside_the_pool_survive_the_next_round(cli, pool, tmp_path):
    labeled, out = (create_vectors(2)[:3], CLASSES), tmp_path / "next"
    first = fixmatch_boss.train(unlabeled=pool, labeled=labeled, train_dir=tmp_path / "run")
    result = cli("suggest", f"--from={first.directory}", "--count=2", f"--out={out}")
    assert not result.returncode, result.stderr
    assert len(fill_labels(out / "suggestions.csv")) == 2
    second = fixmatch_boss.train(
        from_run=first, labeled=out / "suggestions.csv", train_dir=tmp_path / "second"
    )
    assert second.classes == CLASSES.tolist()
    assert len(second.read_labels().labels) == 5


def test_only_corrected_predictions_become_labels(run, tmp_path):
    rows = read_csv(run.directory / "predictions.csv")
    rows[10]["label"] = "fox"
    corrected = write_csv(tmp_path / "corrected.csv", rows[::-1])
    second = fixmatch_boss.train(from_run=run, labeled=corrected, train_dir=tmp_path / "second")
    assert sorted(second.predictions.labeled_rows) == [0, 1, 2, 10]
    assert second.predictions.labels[10] == "fox"


def test_invalid_rows_are_unreadable_and_cannot_be_labeled(run, tmp_path, caplog):
    vectors = VECTORS.copy()
    vectors[3, 0], vectors[4], vectors[5, 0] = np.nan, 0, 1e9
    assert run.predict(vectors).status[3:6] == ["unreadable"] * 3
    assert "contains NaN" in caplog.text
    with pytest.raises(UserError, match=r"has a label, but cannot be read.*NaN"):
        fixmatch_boss.train(
            unlabeled=vectors, labeled=(vectors[1:4], CLASSES), train_dir=tmp_path / "other"
        )


def test_malformed_input_is_rejected(run, tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([[1.0], [1.0, 2.0]], object))
    np.savez(tmp_path / "pickled.npz", embeddings=VECTORS, ids=np.array(IDS, object))
    np.savez(tmp_path / "ambiguous.npz", first=VECTORS, second=VECTORS)
    np.savez(tmp_path / "short.npz", embeddings=VECTORS, labels=CLASSES)
    for source, message in [
        (tmp_path / "pickled.npy", "pickled objects"),
        (tmp_path / "pickled.npz", "pickled objects"),
        (tmp_path / "ambiguous.npz", "has the arrays first, second"),
        (tmp_path / "short.npz", "one entry for each of the 90"),
        (tmp_path / "absent.npy", "is missing"),
        (tmp_path, "is a directory"),
        (VECTORS[:, :5], "5 dimensions, and 12 are expected"),
        (VECTORS[0], r"shape \(12,\)"),
        ([[1.0] * 12, [1.0]], "row 2: the embedding has 1 dimensions"),
        (["a text"], "not a flat list of numbers"),
        (pd.DataFrame({"id": IDS}), "no column named embedding"),
    ]:
        with pytest.raises(UserError, match=message):
            run.predict(source)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"class_names": "cat,dog,owl"}, "Class names need a text encoder"),
        ({"finetune": "2"}, "--finetune needs the images or texts"),
        ({"arch": "small"}, "--arch=small has no effect on embeddings"),
        ({"method": "fixmatch"}, "trains a network"),
        ({"image_size": 32}, "no effect on embeddings"),
        ({"labeled": None}, r"need --labeled\."),
        ({"precision": "int8"}, "no effect on embeddings"),
        ({"labeled": pd.DataFrame({"index": [0, 90], "label": ["a", "b"]})}, "the index '90'"),
        ({"labeled": pd.DataFrame({"row": [0, 1], "label": ["a", "b"]})}, "names rows of the pool"),
        ({"labeled": (VECTORS[:3, :5], CLASSES)}, "5 dimensions, and 12 are expected"),
    ],
)
def test_inapplicable_settings_are_rejected(pool, tmp_path, flags, message):
    arguments = {"unlabeled": pool, "labeled": (VECTORS[:3], CLASSES)} | flags
    with pytest.raises(UserError, match=message):
        fixmatch_boss.train(train_dir=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_class_directories_are_rejected(pool, job, tmp_path):
    with pytest.raises(UserError, match="is a directory"):
        fixmatch_boss.train(
            unlabeled=pool, labeled=job.images["labeled"], train_dir=tmp_path / "run"
        )


def test_ambiguous_id_is_rejected(tmp_path):
    pool = pd.DataFrame({"id": ["a", "a", "b"], "embedding": list(VECTORS[:3])})
    labeled = pd.DataFrame({"id": ["a", "b"], "label": ["cat", "dog"]})
    with pytest.raises(UserError, match="2 rows of the pool have the id 'a'"):
        fixmatch_boss.train(unlabeled=pool, labeled=labeled, train_dir=tmp_path / "run")


def test_text_column_takes_precedence_unless_modality_is_set():
    frame = pd.DataFrame({"text": ["a b", "c d"], "embedding": VECTORS[:2].tolist()})
    assert open_dataset(frame).modality.modality_name == "text"
    assert open_dataset(frame, modality="embedding").table.header[0] == "text"


def test_app_rejects_embeddings(pool, tmp_path):
    with (
        pytest.raises(UserError, match="cannot display embeddings"),
        open_project(tmp_path / "project", unlabeled=pool),
    ):
        pass


def test_manual_examples(cli, pool, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("new.npy", create_vectors(1))
    for line in read_code_blocks("docs/embeddings.md", "sh")[0].splitlines():
        process = cli(*shlex.split(line, comments=True)[1:])
        assert process.returncode == 0, (line, process.stderr)
        fill_labels("first/suggestions.csv")
    assert [row["label"] for row in read_csv("new.csv")] == TRUTH.tolist()
    exec(read_code_blocks("docs/embeddings.md", "python")[0], {})
    assert "['cat', 'dog']" in capsys.readouterr().out
