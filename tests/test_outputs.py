"""Predictions never become labels, and a person's labels reach every output."""

import json
import pickle
import shutil
import zipfile
from types import SimpleNamespace
from xml.etree import ElementTree

import pandas as pd
import pytest
from data_fixtures import format_flags
from image_fixtures import read_table
from text_fixtures import create_tickets, write_csv

import fixmatch_boss
from fixmatch_boss.pipelines.user_data import open_user_data
from libml.io.files import get_staging_directory, hold_staging_directory
from libml.io.table_writers import write_workbook

EXACT_CELLS = ["+44 20 7946", "=1+1", "007", " padded ", "a\nb", "@x", "<r>猫</r>", "1e5"]


@pytest.fixture
def workspace(text_job, tmp_path, monkeypatch):
    """A run in `run`, on a pool of 60 texts and four more copies of the first."""
    monkeypatch.chdir(tmp_path)
    texts = [*text_job.truth, *[next(iter(text_job.truth))] * 4]
    rows = list(enumerate(texts))
    flags = text_job.flags | {"unlabeled": write_csv(tmp_path / "pool.csv", ("id", "text"), *rows)}
    run = fixmatch_boss.train(train_dir="run", **flags)
    return SimpleNamespace(run=run, rows=rows, flags=flags, truth=text_job.truth)


def edit_label(source, target, index, label, row_slice=slice(None)):
    """Copy the table `source` to `target` with one label changed, and return that row's text."""
    rows = read_table(source)
    assert rows[index]["label"] != label
    rows[index]["label"] = label
    write_csv(target, list(rows[0]), *(row.values() for row in rows[row_slice]))
    return rows[index]["text"]


def read_new_labels(store, run):
    return {
        x.source: x.label for key, x in store.labels.items() if key not in run.read_labels().labels
    }


def answer_audit(cli, run, get_answer, count=6):
    assert cli("audit", f"--train_dir={run.directory}", f"--count={count}").returncode == 0
    table = run.directory / "audit/audit.csv"
    answers = {row["text"]: get_answer(n, row["text"]) for n, row in enumerate(read_table(table))}
    write_csv(table, ("text", "label"), *answers.items())
    return answers, ["audit", f"--train_dir={run.directory}", f"--answers={table}"]


def test_later_rounds_take_only_corrections_even_without_the_first_run(workspace, tmp_path):
    table, first = tmp_path / "edited.csv", workspace.run
    expected = {edit_label("run/predictions.csv", table, 1, "billing"): "billing"}
    fixmatch_boss.train(from_run="run", labeled=table, train_dir="2")
    first = fixmatch_boss.load(first.directory.rename("moved"))
    third = fixmatch_boss.train(from_run="2", seed=2, train_dir="3")
    assert read_new_labels(third.read_labels(), first) == expected
    expected[edit_label(table, table, 2, "billing")] = "billing"
    fourth = fixmatch_boss.train(from_run="3", train_dir="4")
    assert read_new_labels(fourth.read_labels(), first) == expected
    sources = {"unlabeled": "pool.csv", "labeled": table}  # as `label --from` opens them
    data = open_user_data(sources, {}, third, third.cache_dir)
    assert read_new_labels(data.label_store, first) == expected and len(data.labeled) == 5


@pytest.mark.parametrize("origin", ["some rows", "predict", "sort"])
def test_any_table_of_predictions_gives_only_its_corrections(workspace, tmp_path, cli, origin):
    source, table = "run/predictions.csv", tmp_path / "edited.csv"
    if origin == "predict":
        write_csv(tmp_path / "new.csv", ["text"], *([x] for x, _ in create_tickets(4, 5000)))
        cli("predict", "--train_dir=run", f"--out={(source := 'out.csv')}", "new.csv")
    elif origin == "sort":
        cli("sort", "--train_dir=run", "--out=sorted", "--min_confidence=0")
        source = "sorted/_script_.csv"
    text = edit_label(source, table, 1, "billing", slice(8))
    second = fixmatch_boss.train(from_run="run", labeled=table, train_dir="2")
    assert read_new_labels(second.read_labels(), workspace.run) == {text: "billing"}


def test_a_label_table_says_how_each_item_was_chosen(workspace, tmp_path):
    (first, first_label), (second, second_label) = list(workspace.truth.items())[:2]
    rows = (first, first_label, "active_learning"), (second, second_label, "")
    table = write_csv(tmp_path / "labels.csv", ("text", "label", "selection"), *rows)
    data = open_user_data({"unlabeled": "pool.csv", "labeled": table}, {}, None, tmp_path / "cache")
    assert [x.selection for x in data.label_store.records] == ["active_learning", "imported"]


def test_the_predictions_of_an_unrelated_run_are_refused(workspace, tmp_path, cli):
    labeled = tuple(zip(*create_tickets(3, 700), strict=True))
    fixmatch_boss.train(train_dir="other", **workspace.flags | {"labeled": labeled})
    edit_label("other/predictions.csv", tmp_path / "edited.csv", 1, "billing")
    process = cli("train", "--from=run", "--labeled=edited.csv", "--train_dir=2")
    assert process.returncode == 2 and "the run that wrote it" in process.stderr


def test_predictions_are_no_test_set_but_a_column_of_the_user_is(workspace, text_job, cli):
    for command in ("evaluate", "--train_dir=run"), ("train", "--from=run", "--train_dir=2"):
        process = cli(*command, "--test=run/predictions.csv")
        assert process.returncode == 2 and "holds a run's predictions" in process.stderr
    predictions = workspace.run.predict(text_job.flags["test"])
    with pytest.raises(fixmatch_boss.UserError, match="holds a run's predictions"):
        workspace.run.evaluate(predictions.to_pandas())
    predictions.to_csv("scored.csv")
    assert workspace.run.evaluate("scored.csv", label_column="input_label")["images"] == 24


def test_sort_writes_each_row_of_a_reordered_pool_once(workspace, tmp_path, cli):
    write_csv(tmp_path / "pool.csv", ("id", "text"), *workspace.rows[::-1], (99, "refund is late"))
    assert "1 new" in cli("sort", "--train_dir=run", "--out=sorted").stdout
    rows = [row for path in (tmp_path / "sorted").rglob("*.csv") for row in read_table(path)]
    assert sorted((int(row["id"]), row["text"]) for row in rows) == workspace.rows
    assert all(row["label"] == workspace.truth[row["text"]] for row in rows)


def test_changes_between_rounds_are_matched_by_id(workspace, tmp_path):
    def read_changes(name, rows):
        pool = write_csv(tmp_path / f"{name}.csv", ("id", "text"), *rows)
        run = fixmatch_boss.train(from_run="run", unlabeled=pool, train_dir=name)
        review = json.loads((run.directory / "review.json").read_text())
        assert review["changed"] == review["changes"]["moves"] == []
        return review["changes"]["lines"]

    shifted = workspace.rows[1:] + workspace.rows[:1]
    assert "0 of the 64 texts in both pools changed class." in read_changes("shifted", shifted)
    disjoint = [(n, f"help {text} help help") for n, text in shifted]
    assert "No texts are known to be in both pools." in read_changes("disjoint", disjoint)


def test_an_ignored_item_has_no_class_in_any_output(workspace, tmp_path, cli):
    text = edit_label("run/predictions.csv", tmp_path / "edited.csv", 1, "ignore")
    run = fixmatch_boss.train(from_run="run", labeled="edited.csv", train_dir="2")
    cli("sort", "--train_dir=2", "--out=sorted")
    assert run.predictions.labels[1] == "ignore" and run.predictions.runner_up[1] is None
    for path in ("2/predictions.csv", "sorted/_unfamiliar.csv"):
        (row,) = (row for row in read_table(path) if row["text"] == text)
        assert (row["label"], row["runner_up"], row["source"]) == ("ignore", "", "user")


def test_audit_answers_reach_the_outputs_but_not_the_score_or_the_labels(workspace, tmp_path, cli):
    run, table, truth = workspace.run, tmp_path / "run/predictions.csv", workspace.truth

    def get_answer(index, text):
        other_class = next(name for name in run.classes if name != truth[text])
        return {0: other_class, 1: "ignore"}.get(index, truth[text])

    answers, command = answer_audit(cli, run, get_answer)
    texts = [text for _, text in workspace.rows]
    edited_index = texts.index(edited_text := list(answers)[2])
    edit_label(table, table, edited_index, "mine")
    for _ in range(2):
        assert "Accuracy: 66.7%" in cli(*command).stdout
    expected = [(answers[x], "audit") if x in answers else (truth[x], "model") for x in texts]
    assert list(zip(run.predictions.labels, run.predictions.source, strict=True)) == expected
    cli("sort", "--train_dir=run", "--out=sorted")
    rows = [row for path in (tmp_path / "sorted").rglob("*.csv") for row in read_table(path)]
    rows.sort(key=lambda row: int(row["id"]))
    assert [(row["label"], row["source"]) for row in rows] == expected
    expected[edited_index] = "mine", "model"
    assert [(row["label"], row["source"]) for row in read_table(table)] == expected

    second = fixmatch_boss.train(from_run="run", labeled=table, train_dir="2")
    assert read_new_labels(second.read_labels(), run) == {edited_text: "mine"}
    audited = {
        x["text"]: x["label"] for x in read_table("2/predictions.csv") if x["source"] == "audit"
    }
    assert audited == {text: label for text, label in answers.items() if text != edited_text}


def test_an_audit_leaves_a_table_that_it_cannot_parse(workspace, tmp_path, cli):
    _, command = answer_audit(cli, workspace.run, lambda _, text: workspace.truth[text])
    (table := tmp_path / "run/predictions.csv").write_bytes(content := "path,é".encode("cp1252"))
    assert "was not updated" in cli(*command).stdout and table.read_bytes() == content


def test_a_run_and_its_predictions_can_be_pickled(workspace, tmp_path, monkeypatch):
    predictions = workspace.run.predict(tmp_path / "pool.csv")
    content = pickle.dumps((workspace.run, predictions))
    monkeypatch.chdir(tmp_path.parent)
    run, restored = pickle.loads(content)
    assert run.predict(tmp_path / "pool.csv").to_columns() == restored.to_columns()


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "xlsx"])
def test_the_cells_of_the_user_come_back_exactly(text_run, tmp_path, cli, suffix):
    records = [{"text": "refund invoice", "source": cell} for cell in EXACT_CELLS]
    records.append({"text": "", "source": "empty"})
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    out = tmp_path / f"out.{suffix}"
    process = cli("predict", *format_flags(train_dir=text_run.directory, out=out), source)
    assert process.returncode == 0, process.stderr
    if suffix == "xlsx":
        with zipfile.ZipFile(out) as archive:
            sheet, strings = (
                ElementTree.fromstring(archive.read(f"xl/{name}.xml"))
                for name in ("worksheets/sheet1", "sharedStrings")
            )
        cells = [cell for cell in sheet.iterfind(".//{*}c") if cell.get("r").startswith("I")]
        actual = ["".join(strings[int(cell[0].text)].itertext()) for cell in cells]
        assert actual == ["input_source", *EXACT_CELLS, "empty"] and sheet.find(".//{*}f") is None
        return
    actual = (
        pd.read_parquet(out) if suffix == "parquet" else pd.read_json(out, lines=True, dtype=False)
    )
    assert actual["input_source"].tolist() == [*EXACT_CELLS, "empty"]
    assert actual["source"].tolist()[:-1] == ["model"] * len(EXACT_CELLS)
    assert actual["label"].isna().tolist() == [False] * len(EXACT_CELLS) + [True]
    pd.testing.assert_frame_equal(actual, text_run.predict(source).to_pandas(), check_dtype=False)


def test_typed_columns_keep_their_types(text_run, tmp_path):
    columns = {"id": [2**60, -1], "price": [0.5, None], "paid": [True, False], "zip": ["007", ""]}
    frame = pd.DataFrame({"text": ["refund", "parcel"]} | columns)
    predictions = text_run.predict(frame)
    predictions.to_file(tmp_path / "out.parquet"), predictions.to_file(tmp_path / "out.xlsx")
    for actual in predictions.to_pandas(), pd.read_parquet(tmp_path / "out.parquet"):
        pd.testing.assert_frame_equal(actual[frame.columns], frame)
    assert text_run.predict(tmp_path / "out.xlsx").to_columns(False)["id"] == [str(2**60), "-1"]


def test_the_classes_of_a_run_decide_the_spelling_of_later_labels(workspace, tmp_path, cli):
    pair = tuple(zip(*((x, name.upper()) for x, name in create_tickets(1, 300)), strict=True))
    assert workspace.run.evaluate(pair)["accuracy"] == 1
    second = fixmatch_boss.train(from_run="run", labeled=pair, test=pair, train_dir="2")
    assert second.classes == workspace.run.classes
    _, command = answer_audit(cli, second, lambda _, text: workspace.truth[text].upper())
    assert "Accuracy: 100.0%" in cli(*command).stdout


def test_a_cell_too_long_for_a_workbook_is_refused(tmp_path):
    with pytest.raises(fixmatch_boss.UserError, match="32,768 characters in a cell"):
        write_workbook(tmp_path / "out.xlsx", {"text": ["x" * 2**15]})
    assert not list(tmp_path.iterdir())


def test_an_export_removes_the_files_of_killed_exports_alone(text_run, tmp_path):
    with hold_staging_directory(tmp_path, tmp_path / "running", "export") as running:
        for name in ("model.tflite", "other.onnx"):
            shutil.copytree(
                running, killed := get_staging_directory(tmp_path, tmp_path / name, "export")
            )
            (killed / "model.litert").write_bytes(b"truncated")
        text_run.export(tmp_path / "model.tflite", "litert")
        assert list(tmp_path.glob(".partial-*")) == [running]
    (tmp_path / "model.tflite").unlink()  # as if killed after writing its tokenizer
    text_run.export(tmp_path / "model.tflite", "litert")
    assert not list(tmp_path.glob(".partial-*"))
