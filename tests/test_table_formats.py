"""Tables as people export them: headers, quotes, workbooks, Parquet and DataFrames."""

import io
import json
import logging
import pickle
import zipfile

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from image_fixtures import create_image, save_image
from openpyxl.styles import PatternFill
from PIL import Image

from libml.data.dataset import open_dataset
from libml.errors import UserError

TEXTS = [f"ticket number {index}" for index in range(6)]
LABELS = ["a", "a", "a", "b", "b", "b"]


@pytest.fixture
def open_table(tmp_path):
    def open_content(content, kind="pool", name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode())
        return open_dataset(tmp_path / name, kind, **options)

    return open_content


@pytest.mark.parametrize(
    "content",
    [
        "ID,Subject,Type\n1,late,Incident\n2,how,Question\n3,why,Question\n",
        "Subject,Type\nlate,Incident\nhow,Question\nlost,Task\n",
        ",Subject,Type\n0,late,Incident\n1,how,text\n2,lost,Task\n",
        "feedback\nlate again\nreview\nlost it\n",
        "feedback\nlate again\nwell, question\nlost it\nno answer\n",
    ],
)
def test_data_row_is_never_the_header(open_table, content):
    with pytest.raises(UserError, match=r"has the columns .*(Subject|feedback).*`text_column`"):
        open_table(content)


def test_label_value_does_not_make_its_row_the_header(open_table):
    content = "feedback,intent\nIt broke,complaint\nHow do I,question\nLove it,praise\n"
    with pytest.raises(UserError, match="has the columns feedback, intent"):
        open_table(content, "labeled")
    labeled = open_table(content, "labeled", text_column="feedback")
    assert labeled.labels == ["complaint", "question", "praise"]


@pytest.mark.parametrize(
    "content",
    [
        "store,type,text\nAldi,complaint,one\nTarget,review,two\n",
        "Review\nid,body\n1,one\n2,two\n",
        "Exported,May 2024\nBy,Ann\n\nid,body\n1,one\n2,two\n",
        "Tickets, May\nid,text\n1,one\n2,two\n",
        "My export\ntext\none\ntwo\n",
        "sep=;\rid;text\r1;one\r2;two",
        "id,text\n1,one\nid,text\n2,two\n",
    ],
)
def test_header_is_found_below_titles_only(open_table, content):
    assert open_table(content).sources == ["one", "two"]


def test_stray_quotes_in_a_tsv_join_no_rows(open_table):
    texts = ['"Great product', "Parcel is late", 'The screen is 15"', "Refund"]
    content = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts))
    assert open_table(content, name="a.tsv").sources == texts
    quoted = 'id\ttext\n1\t"two\nlines"\n2\tone line\n'
    assert open_table(quoted, name="a.tsv").sources == ["two\nlines", "one line"]
    with pytest.raises(UserError, match=r"line 2: .* unbalanced quote"):
        open_table(quoted + '3\t"open\n', name="a.tsv")


@pytest.mark.parametrize(
    "extra_rows",
    [
        'Response ID,What went wrong?\n"{""ImportId"":""_recordId""}","{""ImportId"":""QID2""}"\n',
        "Response ID,What went wrong?\n",
        ",Open-Ended Response\n",
    ],
)
def test_survey_header_rows_are_skipped(open_table, extra_rows):
    assert open_table(f"ResponseId,Q2\n{extra_rows}R_1,late\n", text_column="Q2").sources == [
        "late"
    ]


def test_cells_are_kept_as_written(open_table):
    table = open_table('id,text,phone\r\n007," a\r\nb ",+44 20 7946\r\n').table
    assert table.rows[0].cells == ["007", " a\r\nb ", "+44 20 7946"]


@pytest.mark.parametrize("content", ["\ufefftext\na\0b\n", "id,text\n1,a\0b\n"])
def test_nul_in_a_text_is_kept(open_table, content):
    assert open_table(content).sources == ["a\0b"]


def test_inferred_schema_is_logged_and_text_columns_are_joined(open_table, caplog):
    content = "Export\nid,subject,body\n1,Refund,see above\n2,Late,\n"
    with caplog.at_level(logging.INFO, "libml"):
        open_table(content)
    assert "2 rows, header on line 2, texts from 'body'. First item: 'see above'" in caplog.text
    assert "to 'subject,body'" in caplog.text
    assert open_table(content, text_column="subject,body").sources == ["Refund\nsee above", "Late"]
    for invalid, text_column in ((content, "subject,nope"), ("Comment,Comment\na,b\n", None)):
        with pytest.raises(UserError, match="`text_column`"):
            open_table(invalid, text_column=text_column)


def write_workbook(path, edit_workbook=None, replacement=(b"", b"")):
    """Write TEXTS and LABELS, then apply `replacement` (old, new) to the XML members."""
    workbook = openpyxl.Workbook()
    for row in [("id", "text", "label"), *zip(range(1, 7), TEXTS, LABELS, strict=True)]:
        workbook.active.append(row)
    if edit_workbook:
        edit_workbook(workbook)
    workbook.save(buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as original, zipfile.ZipFile(path, "w") as edited:
        assert any(replacement[0] in original.read(name) for name in original.namelist())
        for name in original.namelist():
            edited.writestr(name, original.read(name).replace(*replacement))
    return path


def add_hidden_sheet(workbook):
    sheet = workbook.create_sheet("Lists", 0)
    sheet.append(["text"])
    sheet.sheet_state, workbook.active = "hidden", 1


def add_merged_title(workbook):
    workbook.active.insert_rows(1)
    workbook.active["A1"] = "Review"
    workbook.active.merge_cells("A1:C1")


def add_unused_rows(workbook):
    workbook.active["F40"].fill = PatternFill("solid", "FFFF00")


WORKBOOK_VARIANTS = {
    "plain": {},
    "stale dimension": {"replacement": (b'ref="A1:C7"', b'ref="A1:C3"')},
    "single-cell dimension": {"replacement": (b'ref="A1:C7"', b'ref="A1"')},
    "empty fill": {"replacement": (b"</fills>", b"<fill/></fills>")},
    "merged labels": {"edit_workbook": lambda x: x.active.merge_cells("C2:C4")},
    "offset": {"edit_workbook": lambda x: x.active.move_range("A1:C7", rows=3, cols=2)},
    "empty second sheet": {"edit_workbook": lambda x: x.create_sheet()},
    "hidden sheet": {"edit_workbook": add_hidden_sheet},
    "merged title": {"edit_workbook": add_merged_title},
    "unused rows": {"edit_workbook": add_unused_rows},
}


@pytest.mark.parametrize("variant", WORKBOOK_VARIANTS)
def test_workbook_variant_is_read_like_the_plain_one(tmp_path, variant):
    path = write_workbook(tmp_path / "a.xlsx", **WORKBOOK_VARIANTS[variant])
    labeled = open_dataset(path, "labeled")
    assert open_dataset(path).sources == labeled.sources == TEXTS and labeled.labels == LABELS


def test_workbook_cells_are_read_as_displayed(tmp_path):
    def edit_cells(workbook):
        sheet = workbook.active
        sheet["A2"].number_format = "00000"
        sheet["B2"], sheet["C2"], sheet["C3"] = "one_x000D_\ntwo", "#N/A", 2.0

    path = write_workbook(tmp_path / "a.xlsx", edit_cells)
    rows = open_dataset(path).table.rows
    assert [row.cells for row in rows[:2]] == [
        ["00001", "one\r\ntwo", "#N/A"],
        ["2", TEXTS[1], "2"],
    ]
    assert open_dataset(path, "labeled").labels == ["2", *LABELS[2:]]


def test_unreadable_table_error_names_the_cause(tmp_path):
    two_sheets = write_workbook(tmp_path / "a.xlsx", lambda x: x.create_sheet("More").append([1]))
    corrupt = write_workbook(tmp_path / "b.xlsx", replacement=(b"</sheetData>", b"<row"))
    (tmp_path / "c.parquet").write_bytes(b"PAR1")
    for path, message in (
        (two_sheets, "2 sheets: Sheet, More"),
        (corrupt, "corrupt workbook"),
        (tmp_path / "c.parquet", "corrupt Parquet"),
    ):
        with pytest.raises(UserError, match=message):
            open_dataset(path)


def test_parquet_and_dataframes_of_texts_are_read(tmp_path):
    frame = pandas.DataFrame({"body": TEXTS, "label": [1, 2, None, -1, 1, 2]})
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (frame, tmp_path / "a.parquet", pyarrow.table(frame)):
        pool = open_dataset(source)
        assert pool.sources == TEXTS and pickle.loads(pickle.dumps(pool.table)) == pool.table
        assert open_dataset(source, "labeled").labels == ["1", "2", "1", "2"]


@pytest.fixture
def image_paths(tmp_path):
    paths = [tmp_path / f"images/{index}.png" for index in range(3)]
    for index, path in enumerate(paths):
        save_image(create_image((80 * index, 9, 9), index), path)
    return paths


def test_tables_of_image_paths_are_read(image_paths, tmp_path, open_table):
    frame = pandas.DataFrame({"file": image_paths, "label": ["a", None, "b"]})
    assert open_dataset(frame).sources == image_paths
    labeled = open_dataset(frame, "labeled")
    assert (labeled.sources, labeled.labels) == (image_paths[::2], ["a", "b"])
    pool = open_table("id,photo\n7,images/1.png\n8,images/missing.png\n")
    assert pool.sources[0] == image_paths[1] and pool.table.rows[1][0] == "8"
    assert [any(bytes(item_id)) for item_id in pool.ids] == [True, False]
    assert open_table("text,attachment\nsee this,images/1.png\n").sources == ["see this"]


def test_embedded_images_have_the_ids_of_their_files(image_paths, tmp_path):
    cells = [{"bytes": path.read_bytes(), "path": None} for path in image_paths[:2]]
    cells.append({"bytes": None, "path": str(image_paths[2])})
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({"image": cells, "label": [1, -1, 0]}, metadata=metadata)
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    expected_ids = open_dataset(image_paths).ids.tolist()
    for source in (path, table.to_pandas(), cells):
        assert open_dataset(source).ids.tolist() == expected_ids
    labeled = open_dataset(path, "labeled", cache_dir=tmp_path / "cache")
    assert labeled.labels == ["dog", "cat"] and labeled.ids.tolist() == expected_ids[::2]
    assert labeled.sources[0].suffix == ".png" and labeled.sources[0].is_relative_to(
        tmp_path / "cache"
    )
    frame = pandas.DataFrame({"picture": [Image.new("RGB", (4, 4))], "label": ["a"]})
    assert open_dataset(frame, "labeled").sources[0].size == (4, 4)
