"""Which label values are classes, which mark unlabeled rows, and which are rejected."""

import json

import numpy as np
import pandas
import pytest
from image_fixtures import create_image, save_image

from fixmatch_boss import FewLabelClassifier
from fixmatch_boss.config.class_names import normalize_class_names
from libml.data.dataset import open_dataset
from libml.errors import UserError
from libml.io.tables import write_table


@pytest.fixture(params=["file", "dataframe", "pair"])
def read_labels(request, tmp_path):
    def open_labels(labels, **options):
        texts = [f"text {index}" for index in range(len(labels))]
        write_table(tmp_path / "a.csv", [("text", "label"), *zip(texts, labels, strict=True)])
        sources = {
            "file": tmp_path / "a.csv",
            "dataframe": pandas.DataFrame({"text": texts, "label": labels}),
            "pair": (texts, labels),
        }
        return open_dataset(sources[request.param], "labeled", **options).labels

    return open_labels


def test_spellings_of_a_class_are_merged(read_labels):
    labels = [
        "late delivery",
        "Late  delivery",
        "late\xa0delivery",
        "1.0",
        "1",
        "1.10",
        "1.1",
        "01",
    ]
    assert read_labels(labels) == [*["late delivery"] * 3, "1", "1", "1.10", "1.1", "01"]
    assert read_labels(["1.0", "2.0"]) == ["1.0", "2.0"]
    assert read_labels(["1", "CAT"], class_names=["1.0", "Cat"]) == ["1.0", "Cat"]
    assert read_labels(["1", "1.0"], class_names=["1", "1.0"]) == ["1", "1.0"]


def test_markers_mean_unlabeled_unless_they_are_known_classes(read_labels, caplog):
    labels = ["a", "-1", "#N/A", "", "-1.0", "C#"]
    assert read_labels(labels) == ["a", "C#"] and "`class_names`" in caplog.text
    assert read_labels(labels, class_names=["-1"]) == ["a", "-1", "-1", "C#"]
    assert read_labels(["0", "1", "-1", "-1", "-1"]) == ["0", "1"]
    assert read_labels(["0", "1", "-1"], class_names=["0", "1"]) == ["0", "1"]


@pytest.mark.parametrize(
    "labels, cause",
    [
        (["1", "0", "-1"], "could be a class or mark unlabeled"),
        (["a", "b", "NA", "NA", "NA"], "could be a class or mark unlabeled"),
        (["a", "c", "a#b"], "several labels"),
        (["a", "b", "a; b"], "several labels"),
        (["a", "b", "#REF!"], "formula error"),
    ],
)
def test_ambiguous_label_is_rejected_unless_it_is_a_known_class(read_labels, labels, cause):
    with pytest.raises(UserError, match=f"(line 4|line 3|Index 2).*{cause}.*`class_names`"):
        read_labels(labels)
    assert read_labels(labels, class_names=labels[-1:]) == labels


def test_labels_of_a_project_table_and_of_directories_are_classes(tmp_path):
    (tmp_path / "labels.csv").write_text("text,label,content\nbad one,'-1,\ngood one,1,\n")
    assert open_dataset(tmp_path / "labels.csv", "labeled").labels == ["-1", "1"]
    for name in ("-1", "a  b", "a b"):
        save_image(create_image((9, 9, 9), 0), tmp_path / "classes" / name / "0.png")
    assert open_dataset(tmp_path / "classes", "labeled").labels == ["-1", "a b", "a b"]


def test_membership_column_is_never_trained_on():
    columns = {"text": ["one", "two"], "category_name": ["a", "b"], "label": [True, False]}
    frame = pandas.DataFrame(columns)
    for label_column in (None, "category_name"):
        with pytest.raises(UserError, match=r"True or False.*category_name"):
            open_dataset(frame, "labeled", label_column=label_column)
    assert open_dataset(frame[:1], "labeled", label_column="category_name").labels == ["a"]
    assert open_dataset(frame, "labeled", class_names=["True", "False"]).labels == ["True", "False"]


@pytest.mark.parametrize("column, suffix", [("text", ""), ("filename", ".png")])
def test_indicator_columns_are_read_as_labels(tmp_path, column, suffix):
    for name in "abc":
        (tmp_path / f"{name}.png").touch()
    content = f"id,{column}, cat, dog\n0,a{suffix},0,1\n1,b{suffix},1.0,\n1,c{suffix},0,0\n"
    (path := tmp_path / "labels.csv").write_text(content)
    assert open_dataset(path, "labeled").labels == ["dog", "cat"]
    path.write_text(content.replace("0,0", "1,1"))
    with pytest.raises(UserError, match=r"line 4: .* cat and dog are several labels"):
        open_dataset(path, "labeled")


@pytest.mark.parametrize(
    "content, expected",
    [
        ("photo\ndiagram\ntext\ntable\n", dict.fromkeys(["photo", "diagram", "text", "table"], "")),
        ("text\nphoto\n", {"text": "", "photo": ""}),
        ("text,written words\nlabel,a sticker\n", {"text": "written words", "label": "a sticker"}),
        ("category\nbilling\nname\n", {"billing": "", "name": ""}),
        ("My classes\n\nname\na\nb\n", {"a": "", "b": ""}),
        ("id,category,description\n1,a,fees\n2,b,\n", {"a": "fees", "b": ""}),
        ("name,definition\nLD,late\n", {"LD": "late"}),
        ("code,description\nLD,late\n", {"LD": "late"}),
    ],
)
def test_class_name_file_keeps_every_class(tmp_path, content, expected):
    (tmp_path / "names.csv").write_text(content)
    assert json.loads(normalize_class_names(tmp_path / "names.csv")) == expected


@pytest.mark.parametrize("content", ["age\nname\ncity\n", "label,a sticker\nlogo,a mark\n"])
def test_ambiguous_class_name_header_is_rejected(tmp_path, content):
    (tmp_path / "names.csv").write_text(content)
    with pytest.raises(UserError, match="could be a header or a class"):
        normalize_class_names(tmp_path / "names.csv")


def test_class_names_are_read_from_json_and_dataframes(tmp_path):
    (tmp_path / "names.json").write_text('{"a": "fees", "b": ""}')
    frame = pandas.DataFrame({"name": ["a", "b"], "description": ["fees", None]})
    for source in (tmp_path / "names.json", frame):
        assert json.loads(normalize_class_names(source)) == {"a": "fees", "b": ""}


@pytest.mark.parametrize("classes", [["a", "b"], [0, 1]])
@pytest.mark.parametrize("marker", [-1, "-1", "#N/A", "", None, np.nan, pandas.NA])
def test_estimator_skips_unlabeled_rows(classes, marker):
    X = np.eye(2, 8)[np.arange(40) % 2] + np.random.default_rng(0).normal(0, 0.05, (40, 8))
    y = [*classes, *[marker] * 38]
    classifier = FewLabelClassifier().fit(X, y)
    assert classifier.transduction_.tolist() == classes * 20
    assert classifier.score(X, pandas.Series(y)) == 1
