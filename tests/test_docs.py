"""The manual's examples, run as written on a miniature job."""

import re
import shlex
import shutil
import sys
import tomllib

import keras
import numpy as np
import pytest
from conftest import ROOT
from data_fixtures import TINY_SETTINGS, format_flags
from image_fixtures import read_table, write_label_table, write_siglip
from text_fixtures import write_bert, write_text_dataset

import fixmatch_boss
from libml.backbones import catalog, hub

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def working_directory(job, tmp_path, monkeypatch):
    """The folders that the manual names, with the tiny backbone standing in for the download."""
    for name, part in {"labeled": "labeled", "photos": "unlabeled", "test": "test"}.items():
        shutil.copytree(job.images[part], tmp_path / name)
    shutil.copy(job.images["test"] / "007/0.png", tmp_path / "new.jpg")
    monkeypatch.chdir(tmp_path)
    model_directories = job.pretrained["arch"], write_siglip(tmp_path / "siglip")
    model_directories = dict(zip(("facebook", "google"), model_directories, strict=True))
    model_directories["intfloat"] = model_directories["sentence-transformers"] = write_bert(
        tmp_path / "bert"
    )
    monkeypatch.setattr(
        hub,
        "_fetch_file",
        lambda spec, name: model_directories[spec.repository.partition("/")[0]] / name,
    )
    monkeypatch.setattr(catalog, "DEFAULT_IMAGE_SIZE", 28)
    return tmp_path


@pytest.mark.usefixtures("run_eagerly")
def test_the_own_images_and_refining_pages(working_directory, job, cli):
    pages = "docs/own-images.md", "docs/refining.md"
    for line in "".join(
        block for page in pages for block in read_code_blocks(page, "sh")
    ).splitlines():
        if "--arch=small" in line or "--dataset" in line:
            line += " --train_kimg=0.02" * ("--self_train" not in line or "--from" not in line)
        process = cli(*shlex.split(line, comments=True)[1:])
        assert process.returncode == 0, (line, process.stderr)
        for table in (
            *working_directory.glob("*/suggestions.csv"),
            *working_directory.glob("*/audit/audit.csv"),
        ):
            rows = [(row["path"], row["label"]) for row in read_table(table)]
            write_label_table(
                table, [(p, n or job.truth[p.partition("photos/")[2]]) for p, n in rows]
            )
    for block in (
        *read_code_blocks("docs/python.md", "python"),
        *read_code_blocks("docs/exports.md", "python"),
    ):
        exec(block, {})
    assert (working_directory / "model.tflite").exists()


@pytest.mark.usefixtures("run_eagerly")
def test_the_pages_on_texts_and_fine_tuning(working_directory, cli, capsys):
    write_text_dataset(working_directory)
    for line in "".join(
        read_code_blocks("docs/texts.md", "sh") + read_code_blocks("docs/fine-tuning.md", "sh")
    ).splitlines():
        process = cli(*shlex.split(line)[1:], *["--train_kimg=0.01"] * ("--finetune" in line))
        assert process.returncode == 0, (line, process.stderr)
    names, run = {}, fixmatch_boss.load("run")
    for block in read_code_blocks("docs/texts.md", "python"):
        exec(block, names)
    run.export("model.keras", "keras")
    ids, expected = names["input_ids"], run.predict([names["text"]]).probabilities
    for actual in (
        *(names[kind] for kind in ("onnx", "lite", "saved")),
        keras.saving.load_model("model.keras")(ids),
    ):
        np.testing.assert_allclose(actual, expected, atol=0.03)


def test_the_worked_example_of_a_method(tmp_path, cli, monkeypatch):
    (source,) = read_code_blocks("docs/adding-a-method.md", "python")
    (tmp_path / "median_match.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (line,) = read_code_blocks("docs/adding-a-method.md", "sh")
    process = cli(*shlex.split(line)[1:], *format_flags(**TINY_SETTINGS | {"train_kimg": 1}))
    accepted = [
        int(share) for share in re.findall(r"(\d+)% of pseudo-labels accepted", process.stdout)
    ]
    assert process.returncode == 0 and 30 < np.mean(accepted[len(accepted) // 2 :]) < 90


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        assert (target := page.parent / name if name else page).exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_package_and_its_metadata_have_one_version(cli):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert cli("--version").stdout.strip() == project["version"]
