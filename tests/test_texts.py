"""Texts through every command, on a tiny BERT."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from app_helpers import call_api, serve_project, wait_for_item
from data_fixtures import format_flags, write_files
from hypothesis import given
from hypothesis import strategies as st
from image_fixtures import read_table
from playwright.sync_api import expect
from text_fixtures import TOPICS, create_ticket, create_tickets, write_csv

import fixmatch_boss
from fixmatch_boss.few_shot.zero_shot import are_words
from fixmatch_boss.pipelines.request import build_request
from libml.backbones import embedder
from libml.data.dataset import open_dataset
from libml.io.tables import write_table
from libml.modalities.detection import contains_texts
from libml.modalities.text.modality import TextModality

EDGE_CASE_TEXTS = ['=cmd|"a", b', "two\nlines", "", "猫 <script>alert(1)</script>", "late " * 3000]


def test_a_table_comes_back_in_order_with_its_own_columns(text_job, tmp_path, cli):
    rows = [
        (f"T-{n}", text, -n)
        for n, text in enumerate([*EDGE_CASE_TEXTS, *text_job.truth, EDGE_CASE_TEXTS[1]])
    ]
    pool = write_csv(tmp_path / "pool.csv", ("id", "Body", "label"), *rows)
    process = cli(*format_flags(**text_job.flags | {"unlabeled": pool}, train_dir=tmp_path / "run"))
    assert f"1 of {len(rows) - 1} texts are truncated to their first 2048 tokens" in process.stdout
    actual = read_table(table := tmp_path / "run/predictions.csv")
    assert [(r["id"], r["Body"], int(r["input_label"])) for r in actual] == rows
    assert [r["path"] for r in actual] == [str(n + 1) for n in range(len(rows))]
    assert [r["label"] for r in actual[5:-1]] == list(text_job.truth.values())
    assert (
        actual[2]["status"] == "unreadable" and actual[1]["confidence"] == actual[-1]["confidence"]
    )
    assert "'=cmd" in table.read_text("utf-8") and "'-1" not in table.read_text("utf-8")
    assert "<script>alert" not in (tmp_path / "run/report.html").read_text("utf-8")
    cli("predict", f"--train_dir={tmp_path}/run", f"--out={tmp_path}/again.csv", pool)
    assert read_table(tmp_path / "again.csv") == actual


def test_json_lines_files_frames_and_lists_give_one_answer(text_run, text_job, tmp_path):
    texts, labels = list(text_job.truth)[:9], list(text_job.truth.values())[:9]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    (tmp_path / "one.csv").write_text("text\n" + "".join(f'"{x[:1]}"{x[1:]}, is\n' for x in texts))
    (tmp_path / "tree").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / f"tree/{number}.txt").write_text(text.replace(" ", "\r\n"), "utf-8-sig")
    files = [tmp_path / name for name in ("a.jsonl", "one.csv", "tree")]
    for items in (*files, texts, pd.Series(texts), pd.DataFrame({"text": texts})):
        assert contains_texts(items) and text_run.predict(items).labels == labels
    assert text_run.predict([texts[0], None, np.nan]).status == ["ok", "unreadable", "unreadable"]
    pair = tuple(zip(*create_tickets(1, 0), strict=True))
    for number, pool in enumerate((tmp_path / "tree", iter(texts))):
        settings = {"arch": text_job.arch, "train_dir": tmp_path / str(number)}
        run = fixmatch_boss.train(labeled=pair, unlabeled=pool, **settings)
        assert run.predictions.labels == labels


def test_images_with_a_caption_each_are_images(job, tmp_path):
    pool = shutil.copytree(job.images["test"], tmp_path / "pool")
    for path in list(pool.rglob("*.png")):
        path.with_suffix(".txt").write_text("a caption")
    write_files(tmp_path / "scans", {"README.txt": b"Scans"} | {f"{n}.dcm": b"" for n in range(9)})
    assert not contains_texts(tmp_path / "scans")
    assert (
        not contains_texts(pool)
        and not contains_texts(["my photo.jpg"])
        and not contains_texts(["img_1"])
    )


@pytest.mark.parametrize(
    "content, message",
    [
        ("id,subject\n1,hello\n", "has the columns id, subject"),
        ("body,message\na,b\n", "--text_column"),
        ('id,text\n1,"open\n2,more\n', "line 2: unexpected end of data"),
        ("id,text\n1,hello, you\n", "line 2: the row does not split into 2 columns"),
        ("", "is empty"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(text_job, tmp_path, cli, content, message):
    (tmp_path / "pool.csv").write_text(content)
    process = cli(*format_flags(**text_job.flags | {"unlabeled": tmp_path / "pool.csv"}))
    assert process.returncode == 2 and message in process.stderr


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--image_size=32", "no effect on texts"),
        ("--arch=small", "is for images"),
        ("--method=meta_t", "Add --finetune"),
        ("--text_column=nope", "--text_column"),
        ("--finetune=0", "above 0, or all"),
    ],
)
def test_a_flag_that_does_not_suit_texts_is_refused(text_job, cli, flag, message):
    process = cli(*format_flags(**text_job.flags), flag)
    assert process.returncode == 2 and message in process.stderr


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from("\n\t\",;='")),
        max_size=6,
    )
)
def test_texts_survive_our_own_tables(tmp_path_factory, texts):
    modality, table = TextModality(), tmp_path_factory.getbasetemp() / "texts.csv"
    texts = [text for text in ["hello", *texts] if text.split()]
    write_table(table, [("text", "label"), *((modality.format_cell(x, table), "a") for x in texts)])
    actual = open_dataset(table, "labeled", modality=modality).sources
    assert list(map(modality.hash_item, actual)) == list(map(modality.hash_item, texts))


def test_suggesting_correcting_auditing_and_sorting(text_job, tmp_path, cli, monkeypatch):
    def fill_table(table):
        rows = [(r["text"], r["label"] or text_job.truth[r["text"]]) for r in read_table(table)]
        write_table(table, [("text", "label"), *rows])

    monkeypatch.chdir(tmp_path)
    pool = format_flags(unlabeled=text_job.flags["unlabeled"], arch=text_job.arch)
    for line, table in {
        ("suggest", *pool, "--classes=3", "--out=picks"): "picks/suggestions.csv",
        ("train", *pool, "--labeled=picks/suggestions.csv", "--train_dir=one"): None,
        ("suggest", "--from=one", "--count=3", "--out=more"): "more/suggestions.csv",
        ("train", "--from=one", "--labeled=more/suggestions.csv", "--train_dir=two"): None,
        ("audit", "--train_dir=two", "--count=12"): "two/audit/audit.csv",
        ("audit", "--train_dir=two", "--answers=two/audit/audit.csv"): None,
        ("sort", "--train_dir=two", "--out=sorted", "--min_confidence=0"): None,
        ("embed", pool[1], "--out=rows.npz", text_job.flags["unlabeled"]): None,
        ("evaluate", "--train_dir=two", f"--test={text_job.flags['test']}"): None,
    }.items():
        assert (process := cli(*line)).returncode == 0, process.stderr
        table and fill_table(tmp_path / table)
    audit = json.loads((tmp_path / "two/audit/result.json").read_text())
    assert (audit["images"], audit["accuracy"]) == (12, 1)
    assert {text_job.truth[r["text"]] for r in read_table("sorted/billing.csv")} == {"billing"}
    assert np.load("rows.npz")["embeddings"].shape == (60, 64)
    edited = read_table("two/predictions.csv")[::-1]
    row = next(r for r in edited if float(r["confidence"]) < 1)
    row["label"] = "other"
    write_table(tmp_path / "edited.csv", [list(row), *(r.values() for r in edited)])
    three = fixmatch_boss.train(from_run="two", labeled="edited.csv", train_dir="three")
    assert len(three.predictions.labeled_rows) == 7 and "other" in three.classes


def test_a_large_pools_embeddings_are_stored_in_a_file(text_job, tmp_path, monkeypatch):
    texts = [*text_job.truth, "", *text_job.truth]
    expected = fixmatch_boss.embed(texts, text_job.arch, "float32", tmp_path / "one")
    monkeypatch.setattr(embedder, "_MAX_ROWS_IN_MEMORY", 10)
    file_backed = embedder.Embedder(
        [SimpleNamespace(feature_widths=[4], input_shape=())], tmp_path / "not made yet"
    )
    assert isinstance(file_backed.allocate_embeddings(10), embedder.RowFile)
    for _ in ("cold", "warm"):
        actual = fixmatch_boss.embed(texts, text_job.arch, "float32", tmp_path)
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert fixmatch_boss.train(**text_job.flags, train_dir=tmp_path / "run").accuracy == 1


def test_the_app_labels_texts_and_finishes(text_job, tmp_path, page):
    texts = [f"<b>{text}</b>\n=1" for text in text_job.truth]
    pool = write_csv(tmp_path / "pool.csv", ["note"], *([text] for text in texts))
    settings = {"unlabeled": pool, "arch": text_job.arch, "labeled": text_job.flags["labeled"]}
    with serve_project(tmp_path / "project", **settings, text_column="note") as address:
        page.goto(address + "#queue")
        item = wait_for_item(page)
        expect(page.locator(".stage blockquote")).to_have_text(texts[item])
        page.keyboard.press("Enter")
        expect(page.locator("#saved")).to_have_text("4 labels saved")
    with serve_project(tmp_path / "project") as address:
        assert str(item) in call_api(address, "state")["labels"]
        page.goto(address + "#finish")
        page.click("#write-run")
        page.click("#write-litert-1")
        expect(page.get_by_role("link", name="Tokenizer")).to_be_visible()
    run = fixmatch_boss.load(tmp_path / "project/run-1")
    assert run.predictions.labeled_rows.tolist() == [item]
    assert run.predict([create_ticket(topic, 7) for topic in TOPICS]).labels == list(TOPICS)


def test_quantities_are_words_and_numbered_classes_are_not():
    assert are_words(["2 stars", "3 stars", "4 stars"]) and not are_words(["class 2", "class 3"])


@pytest.mark.parametrize(
    "text, arch",
    [
        ("How do I reset my card PIN?", "e5-small"),
        ("Meine Karte ist in der Filiale gesperrt, was nun?", "minilm-multilingual"),
        ("我的VISA卡被锁了", "minilm-multilingual"),
    ],
)
def test_the_default_encoder_reads_the_pools_language(text, arch):
    job = build_request({"labeled": ([text, text + "?"], ["a", "b"]), "unlabeled": [text] * 30})
    assert job.settings.arch == arch


def test_labels_that_are_stored_in_the_pool_serve_the_labels_only_method(text_job, tmp_path):
    labeled = list(text_job.truth)[:3], list(text_job.truth.values())[:3]
    settings = text_job.flags | {"labeled": labeled, "cache_dir": tmp_path / "cache"}
    assert (
        fixmatch_boss.train(**settings, method="supervised", train_dir=tmp_path / "a").accuracy == 1
    )
