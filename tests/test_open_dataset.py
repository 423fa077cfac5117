"""`open_dataset` and the manifest that it returns."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

from libml.data.dataset import open_dataset
from libml.data.encoding import encode_pixels
from libml.data.manifest import Manifest
from libml.errors import UserError
from libml.modalities.image.modality import ImageModality

TEXTS = ["the parcel is late", "refund my order", "the parcel is late", ""]


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for index in range(3):
        Image.new("RGB", (8, 8), (80 * index, 0, 0)).save(directory / f"{index}.png")
    return directory


def test_modality_is_inferred_from_the_source(image_directory):
    assert open_dataset(image_directory).modality.modality_name == "image"
    assert open_dataset(TEXTS).modality.modality_name == "text"
    assert open_dataset(["a", "b"], modality="text").sources == ["a", "b"]
    with pytest.raises(UserError, match="no effect on images"):
        open_dataset(image_directory, modality="image", text_column="body")


def test_generators_lose_no_item_to_modality_inference():
    assert open_dataset(iter(TEXTS)).sources == TEXTS
    labeled = open_dataset((iter(TEXTS[:2]), iter(["late", "refund"])), "labeled")
    assert (labeled.sources, labeled.labels) == (TEXTS[:2], ["late", "refund"])
    assert open_dataset(labeled, "labeled") is labeled


def test_only_the_items_kind_accepts_a_single_file(image_directory):
    assert len(open_dataset(image_directory / "0.png", "items")) == 1
    with pytest.raises(UserError, match="is a file"):
        open_dataset(image_directory / "0.png")
    with pytest.raises(UserError, match="no image"):
        open_dataset([], "items")


def test_inferred_columns_are_reported(image_directory, tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text("Export\n\nid,Body,Category\n1,the parcel is late,late\n")
    assert open_dataset(table).inferred.text_column == "Body"
    inferred = open_dataset(table, "labeled").inferred
    assert (inferred.text_column, inferred.label_column) == ("Body", "Category")
    (table := tmp_path / "tables/paths.csv").parent.mkdir()
    table.write_text("class,File\nred,2.png\n")
    labeled = open_dataset(table, "labeled", search_directories=[image_directory])
    assert labeled.sources == [image_directory / "2.png"]
    assert (labeled.inferred.path_column, labeled.inferred.label_column) == ("File", "class")


def test_find_rows_matches_content_and_never_an_unreadable_item():
    pool, reordered = open_dataset(TEXTS), open_dataset(["", "a new text", *TEXTS[:2]])
    assert pool.ids[0] == pool.ids[2] and not any(bytes(pool.ids[3]))
    assert pool.find_rows(reordered.ids).tolist() == [-1, -1, 0, 1]
    assert pool.find_rows([bytes(pool.ids[1]), b""]).tolist() == [1, -1]


def test_each_item_is_hashed_once(image_directory, tmp_path, monkeypatch):
    hashed, digest = [], ImageModality.hash_item
    monkeypatch.setattr(
        ImageModality,
        "hash_item",
        lambda self, source: hashed.append(source) or digest(self, source),
    )
    pool = open_dataset(image_directory, cache_dir=tmp_path / "cache")
    ids = pool.ids
    subset = pool.with_fitted_modality().select([2, 0])
    joined = Manifest.concatenate(subset, pool)
    encoded = encode_pixels(joined, (8, 8, 3), tmp_path / "cache")
    assert np.array_equal(encoded.file_hashes, ids[[2, 0, 0, 1, 2]]) and len(hashed) == 3
    assert joined.cache_dir == subset.cache_dir == tmp_path / "cache"
    assert dataclasses.replace(subset, sources=subset.sources[::-1]).ids[0] == ids[0]


def test_concatenate_keeps_labels_aligned():
    labeled = open_dataset((TEXTS[:2], ["late", "refund"]), "labeled")
    joined = Manifest.concatenate(open_dataset(["a new text"]), labeled)
    assert joined.labels == ["", "late", "refund"] and joined.sources[1:] == TEXTS[:2]


def test_language_is_detected(image_directory):
    assert open_dataset(TEXTS).is_english and open_dataset(image_directory).is_english
    assert not open_dataset(["посылка опаздывает", "верните деньги"]).is_english
