"""Reading labels from tables, class directories and Python containers."""

import json
import os
import unicodedata
import zipfile

import numpy as np
import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_fixtures import create_image, save_image

from fixmatch_boss.config.prior import parse_prior
from fixmatch_boss.pipelines.request import normalize_arguments
from fixmatch_boss.runs.blank_tables import write_blank_table
from libml.data.dataset import open_dataset
from libml.errors import UserError
from libml.modalities.image.modality import IMAGE_MODALITY

IMAGE = create_image((120, 90, 160), 0)
CANONICAL_CSV = "path,label\nin/a b.png,007\nin/b.png,NA\nin/c.png,café\n"
CSV_VARIANTS = {
    "byte-order mark and CRLF": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "title and blank rows": "My labels, May\n\n" + CANONICAL_CSV.replace("\n", "\n,\n"),
    "header in capitals": CANONICAL_CSV.replace("path,label", "Path,LABEL"),
    "other order": "label,path\n007,in/a b.png\nNA,in/b.png\ncafé,in/c.png",
    "no header": CANONICAL_CSV.removeprefix("path,label\n"),
    "extra whitespace": CANONICAL_CSV.replace(",", " , ").replace("\n", " \n"),
    "Windows paths": CANONICAL_CSV.replace("/", "\\"),
    "decomposed accents": unicodedata.normalize("NFD", CANONICAL_CSV),
    "other names and more columns": CANONICAL_CSV.replace("path,label", "id,image,choice").replace(
        "in/", "7,in/"
    ),
    "ids beside a label of any name": "id,breed\na b,007\nb,NA\nc,café\n",
    "absolute paths from a labeling tool": CANONICAL_CSV.replace("in/", "/data/upload/in/"),
    "lists": 'path,label\nin/a b.png,"[""007""]"\nin/d.png,[]\nin/b.png,[\'NA\']\nin/c.png,café',
    "path, space, label": CANONICAL_CSV.removeprefix("path,label\n").replace(",", " "),
    "JSON lines": "".join(
        json.dumps({"file_name": f"in/{name}.png", "label": label}) + "\n"
        for name, label in (("a b", "007"), ("d", None), ("b", ["NA"]), ("c", "café"))
    ),
    "a row left blank": CANONICAL_CSV + "in/d.png,\n",
}


def open_labeled(source, **options):
    return open_dataset(source, "labeled", **options)


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    for name in ("a b", "b", "c"):
        save_image(IMAGE, directory / f"in/{name}.png")
    return directory / "labels.csv"


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_table_variant_is_read_like_the_canonical_csv(table_path, variant):
    table_path.write_bytes(CSV_VARIANTS[variant].encode())
    manifest = open_labeled(table_path)
    assert manifest.labels == ["007", "NA", "café"]
    assert [path.name for path in manifest.sources] == ["a b.png", "b.png", "c.png"]


@pytest.mark.parametrize(
    "content, message",
    [
        (CANONICAL_CSV.encode("cp1252"), "CSV UTF-8"),
        (CANONICAL_CSV.encode("utf-16"), "CSV UTF-8"),
        (CANONICAL_CSV.replace("in/b", "in/x").encode(), "line 3: there is no file"),
        (CANONICAL_CSV.replace("in/b", "C:\\in\\x").encode(), "Windows drive"),
        (CANONICAL_CSV.replace("NA", "cat, black").encode(), "line 3: the row does not split"),
        (CANONICAL_CSV.replace("NA", '"[""a"", ""b""]"').encode(), "line 3: .* is several labels"),
        (b"who,photo,kind\nme,in/b.png,cat\n", "columns who, photo, kind.*`label_column`"),
        (b"path,label\nin/b.png,\n", "no row with a label"),
    ],
)
def test_invalid_table_error_names_the_cause(table_path, content, message):
    table_path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_labeled(table_path)


SPECIAL_CHARACTERS = "=+-@'\",;|\t a猫0\\é"


@given(
    st.lists(
        st.text(SPECIAL_CHARACTERS + "\n\udcff", min_size=1, max_size=6), min_size=2, max_size=2
    ),
    st.text(SPECIAL_CHARACTERS, min_size=1).map(str.strip).filter(bool),
)
def test_generated_table_round_trips(tmp_path_factory, path_parts, label):
    directory = tmp_path_factory.mktemp("special")
    image_path = directory / f"{path_parts[0]}.png,x" / f"{path_parts[1]}.png"
    image_path.parent.mkdir()
    image_path.touch()
    write_blank_table(
        directory / "table.csv", IMAGE_MODALITY, [(image_path, ""), (image_path, label)]
    )
    manifest = open_labeled(directory / "table.csv", modality="image")
    assert manifest.labels == [label] and os.path.samefile(manifest.sources[0], image_path)


def test_workbook_is_read_with_explicit_columns(table_path, tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["who", "photo", "kind"], ["me", "b.png", 7]):
        workbook.active.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    manifest = open_labeled(
        tmp_path / "labels.xlsx",
        path_column="photo",
        label_column="kind",
        search_directories=[table_path.parent / "in"],
    )
    assert manifest.labels == ["7"]


def test_zip_archive_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "labels.zip", "w") as archive:
        archive.writestr("labels.csv", CANONICAL_CSV)
    with pytest.raises(UserError, match="zip archive"):
        open_labeled(tmp_path / "labels.zip")


def test_metadata_file_is_read_and_split_directories_are_rejected(tmp_path):
    for split in ("train", "val", "test"):
        save_image(IMAGE, tmp_path / split / "0.png")
    (tmp_path / "train/metadata.jsonl").write_text('{"file_name": "0.png", "label": "cat"}')
    assert open_labeled(tmp_path / "train").labels == ["cat"]
    with pytest.raises(UserError, match=r"not classes. Pass one, such as .*train\."):
        open_labeled(tmp_path)


def test_recycle_bins_and_snapshots_are_skipped(tmp_path):
    for name in ("#recycle", "#snapshot", "trip"):
        save_image(IMAGE, tmp_path / name / "0.png")
    assert open_dataset(tmp_path).names == ["trip/0.png"]


def test_nfc_and_nfd_directory_names_are_one_class(tmp_path):
    for form in ("NFC", "NFD"):
        save_image(IMAGE, tmp_path / unicodedata.normalize(form, "café") / f"{form}.png")
    assert open_labeled(tmp_path).labels == ["café", "café"]


def test_python_containers_are_read_and_one_hot_labels_are_rejected(table_path):
    paths = sorted((table_path.parent / "in").iterdir())
    for images in (pandas.Series(paths, [5, 3, 1]), np.array(list(map(str, paths))), iter(paths)):
        manifest = open_labeled((images, pandas.Series([1, None, 2])))
        assert (manifest.labels, manifest.sources) == (["1", "2"], paths[::2])
    with pytest.raises(UserError, match="one-hot"):
        open_labeled((paths, np.eye(3)))


def test_class_prior_follows_the_series_index_or_numeric_order():
    prior = pandas.Series({"b": 3, "a": 1})
    assert normalize_arguments({"class_prior": prior}) == {"class_prior": "b:3,a:1"}
    assert parse_prior("1,2,5", ["0", "180", "45"]).tolist() == [1 / 8, 5 / 8, 2 / 8]
