"""Benchmark files: downloading, reading, converting to TFRecords and splitting."""

import gzip
import hashlib
import http.server
import json
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from conftest import ROOT
from data_fixtures import (
    archive_files,
    make_published_files,
    make_random_images,
    read_all_files,
    write_files,
)
from hypothesis import given
from hypothesis import strategies as st

from libml.data import benchmark_files, records, splits
from libml.data.benchmark import load_benchmark
from libml.data.catalog import BENCHMARKS, parse_split
from libml.data.dataset import open_dataset
from libml.errors import UserError
from libml.io.download import RemoteFile
from libml.modalities.image.modality import IMAGE_MODALITY


def load_split(dataset, directory):
    split = parse_split(dataset)
    return load_benchmark(
        split, directory / "data", directory / "cache", IMAGE_MODALITY, split.benchmark.image_size
    )


@pytest.fixture
def cifar_parts(tmp_path):
    files, parts = make_published_files("cifar10")
    write_files(tmp_path / "data", files)
    return parts


@pytest.mark.parametrize("is_archived", [False, True])
@pytest.mark.parametrize(
    "name", sorted({b.name for b in BENCHMARKS.values() if b.modality_name == "image"} - {"digits"})
)
def test_published_files_are_read_exactly(tmp_path, name, is_archived):
    source = BENCHMARKS[name].source_name
    files, parts = make_published_files(source)
    write_files(tmp_path / "data" / source, archive_files(source, files) if is_archived else files)
    data = load_split(f"{name}.1@{len(BENCHMARKS[name].classes)}-1", tmp_path)
    pool_parts = {"svhn": ["train", "extra"], "stl10": ["train", "unlabeled"]}.get(name, ["train"])
    images, labels = (np.concatenate([parts[part][i] for part in pool_parts]) for i in (0, 1))
    np.testing.assert_array_equal(data.pool[:], images[1:])
    np.testing.assert_array_equal(data.held_out["test"].inputs[:], parts["test"][0])
    np.testing.assert_array_equal(data.held_out["test"].labels, parts["test"][1])
    np.testing.assert_array_equal(data.labeled.inputs[:], images[data.labeled.inputs.names])
    np.testing.assert_array_equal(data.labeled.labels, labels[data.labeled.inputs.names])
    assert sorted(data.labeled.labels) == list(range(len(data.classes)))


def test_stl10_uses_its_folds_and_no_placeholder_labels(tmp_path):
    write_files(tmp_path / "data", make_published_files("stl10")[0])
    assert load_split("stl10.3@1000-1", tmp_path).labeled.inputs.names.tolist() == list(
        range(3, 13)
    )
    assert len(load_split("stl10", tmp_path).labeled) == 30


def test_fashion_mnist_files_are_not_mistaken_for_mnist(tmp_path):
    labels = bytes(8) + bytes([9, 0, 0, 3, 0, 2, 7, 2])
    write_files(tmp_path, {"train-labels-idx1-ubyte": labels})
    for source_name, expected in {"fashion_mnist": True, "mnist": False}.items():
        files = benchmark_files.PublishedFiles(source_name, tmp_path, tmp_path)
        assert bool(files.find_file("train-labels-idx1-ubyte")) == expected


def test_tensor_labels_are_accepted():
    pair = list(make_random_images(3, 8, 3)[0]), tf.constant([4, 5, 6])
    assert open_dataset(pair, "labeled").labels == ["4", "5", "6"]


def test_random_split_matches_fixmatch():
    labels = np.array([0, 1, 0, 0, 1, 0, 0, 1, 0])
    assert splits.draw_random_split(labels, 2, 0, 3) == [0, 1, 2]
    generator, zeros, ones = np.random.RandomState(5), [0, 2, 3, 5, 6, 8], [1, 4, 7]
    generator.shuffle(zeros)
    generator.shuffle(ones)
    assert splits.draw_random_split(labels, 2, 5, 6) == sorted(zeros[:4] + ones[:2])


@given(st.integers(2, 12), st.integers(1, 5), st.integers(0, 999))
def test_balanced_classes_get_equal_label_counts(class_count, per_class, seed):
    labels = np.arange(class_count * 5) % class_count
    indices = splits.draw_random_split(labels, class_count, seed, class_count * per_class)
    assert np.bincount(labels[sorted(set(indices))]).tolist() == [per_class] * class_count


def write_fixmatch_directory(directory, name, order, images, labels):
    """Write the layout of FixMatch's scripts: a reordered pool, and no published files."""

    def write_tfrecord(path, rows):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        records.write_records(directory / path, records.encode_records(images[rows], labels[rows]))

    write_tfrecord(f"{name}-train.tfrecord", np.arange(len(labels)))
    write_tfrecord(f"{name}-test.tfrecord", np.arange(10))
    write_tfrecord(f"SSL2/{name}-unlabel.tfrecord", order)
    (directory / f"SSL2/{name}-unlabel.json").write_text(json.dumps({"indexes": order.tolist()}))


def test_read_only_fixmatch_directory_is_read_unmodified(tmp_path):
    images, labels = make_random_images(30, 32, 3)
    order = np.arange(30)[::-1]
    write_fixmatch_directory(tmp_path / "data", "cifar10", order, images, labels)
    before = read_all_files(tmp_path / "data")
    (tmp_path / "data").chmod(0o555)
    data = load_split("cifar10.0@10-5", tmp_path)
    assert data.held_out["valid"].inputs.names.tolist() == [29, 28, 27, 26, 25]
    np.testing.assert_array_equal(data.pool[:], images[:25])
    assert read_all_files(tmp_path / "data") == before


def test_script_builds_a_prototype_set_in_the_upstream_layout(tmp_path, cifar_parts):
    indices, data = [10, 1, 22, 3, 4, 5, 6, 7, 8, 29], tmp_path / "data"
    script = [ROOT / "scripts/build_prototypes.sh", "cifar10", "8", *map(str, indices)]
    subprocess.run([*script, f"--data_dir={data}"], check=True)
    index = json.loads((data / "SSL2/cifar10p.8@10-label.json").read_text())
    assert index == {"distribution": [1.0] * 10, "label": sorted(indices)}
    record = next(iter(tf.data.TFRecordDataset(str(data / "SSL2/cifar10p.8@10-label.tfrecord"))))
    features = tf.train.Example.FromString(record.numpy()).features.feature
    image = tf.io.decode_png(features["image"].bytes_list.value[0])
    np.testing.assert_array_equal(image, cifar_parts["train"][0][1])
    assert features["label"].int64_list.value == [1]
    assert (data / "SSL2/cifar10p-unlabel.tfrecord").exists()
    assert load_split("cifar10p.8@10-1", tmp_path).labeled.inputs.names.tolist() == sorted(indices)


@pytest.mark.parametrize(
    "dataset, prototypes, message",
    [
        ("cifar10p.8@10", "0,1,2,3,4,5,6,7,8,30", "index 30 (for class truck) is out of range"),
        ("cifar10p.8@10", "1,0,2,3,4,5,6,7,8,9", "airplane, but that image is of class automobile"),
        ("cifar10p.8@10", "0,1,2", "a class has no label"),
        ("cifar10p.3@10", "0,1,2,3,4,5,6,7,8,9", "built-in prototype set"),
        ("cifar10.1@10", "0,1,2,3,4,5,6,7,8,9", "cifar10p.NUMBER@10"),
    ],
)
def test_invalid_prototypes_are_rejected(tmp_path, cifar_parts, cli, dataset, prototypes, message):
    process = cli(
        "prepare",
        f"--dataset={dataset}",
        f"--prototypes={prototypes}",
        f"--data_dir={tmp_path}/data",
    )
    assert process.returncode == 2 and message in process.stderr
    assert not list(tmp_path.glob("data/SSL2/*-label.*"))


def test_svhn_prototypes_are_listed_by_digit():
    classes = BENCHMARKS["svhn"].classes
    splits.check_prototypes([9, *range(9)], np.arange(10), classes)
    with pytest.raises(UserError, match="must be of class 0, but that image is of class 1"):
        splits.check_prototypes(range(10), np.arange(10), classes)


def test_error_names_the_class_without_a_label(tmp_path, cifar_parts):
    images, labels = make_random_images(10, 32, 3, class_count=9)
    records.write_records(
        tmp_path / "data/SSL2/cifar10.1@10-label.tfrecord", records.encode_records(images, labels)
    )
    with pytest.raises(UserError, match="no label for class truck"):
        load_split("cifar10.1@10-1", tmp_path)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda b: b[:-9], lambda b: b[:500] + bytes(9) + b[509:], lambda b: b"", lambda b: b + b],
)
def test_corrupt_tfrecord_is_reported_despite_the_cache(tmp_path, cifar_parts, corrupt_bytes):
    load_split("cifar10.1@10-1", tmp_path)
    path = tmp_path / "data/SSL2/cifar10-unlabel.tfrecord"
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(UserError, match="cifar10-unlabel.tfrecord is corrupt"):
        load_split("cifar10.1@10-1", tmp_path)
    path.unlink()
    assert len(load_split("cifar10.1@10-1", tmp_path).pool) == 29


def test_truncated_pixel_cache_is_rebuilt(tmp_path, cifar_parts):
    load_split("cifar10.1@10-1", tmp_path)
    for path in tmp_path.glob("cache/pixels/*/pixels.u8"):
        path.write_bytes(path.read_bytes()[:3072])
    np.testing.assert_array_equal(
        load_split("cifar10.1@10-1", tmp_path).pool[:], cifar_parts["train"][0][1:]
    )


def test_failed_conversion_leaves_no_tfrecord(tmp_path, cifar_parts):
    last = tmp_path / "data/cifar-10-batches-bin/data_batch_5.bin"
    last.write_bytes(last.read_bytes()[:-5])
    with pytest.raises(UserError, match="data_batch_5.bin is corrupt"):
        load_split("cifar10.1@10-1", tmp_path)
    assert not [p for p in tmp_path.rglob("*.tfrecord") if p.parent.name != ".locks"]


def test_concurrent_loads_convert_once(tmp_path, cifar_parts, caplog):
    caplog.set_level("INFO", "libml")
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as executor:
        parts_read, read = [], benchmark_files.read_cifar
        patch.setitem(
            benchmark_files.READERS,
            "cifar10",
            lambda f, part: parts_read.append(part) or read(f, part),
        )
        results = list(
            executor.map(lambda seed: load_split(f"cifar10.{seed}@10-1", tmp_path), [1, 1, 2, 3])
        )
    assert sorted(parts_read) == ["test", "train"]
    assert len({data.pool.compute_digest() for data in results}) == 1


@pytest.fixture
def server(monkeypatch):
    """Serve a small CIFAR-10 on loopback instead of the publisher."""
    ((name, content),) = archive_files("cifar10", make_published_files("cifar10")[0]).items()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(self.server.transform_body(content))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.transform_body = bytes
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        monkeypatch.setitem(
            benchmark_files.REMOTES, "cifar10", [RemoteFile(url, hashlib.md5(content).hexdigest())]
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "transform_body", [lambda content: content[:1000], lambda content: content[::-1]]
)
def test_corrupt_download_leaves_no_file_and_can_be_retried(tmp_path, server, transform_body):
    server.transform_body = transform_body
    with pytest.raises(UserError, match="cifar-10-binary.tar.gz"):
        load_split("cifar10.1@10-1", tmp_path)
    assert not list(tmp_path.rglob("*.gz"))
    server.transform_body = bytes
    assert len(load_split("cifar10.1@10-1", tmp_path).pool) == 29


def test_offline_error_names_the_url_and_the_directory(tmp_path, server):
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match=r"save in .*data.cifar10: http.*cifar-10-binary.tar.gz"):
        load_split("cifar10.1@10-1", tmp_path)


def test_archive_is_never_extracted_and_its_size_is_limited(tmp_path, cli):
    files = {"../escaped": b"x"} | make_published_files("cifar10")[0]
    write_files(tmp_path / "data", archive_files("cifar10", files))
    assert cli("prepare", "--dataset=cifar10.1@10", f"--data_dir={tmp_path}/data").returncode == 0
    assert not list(tmp_path.rglob("escaped"))
    entry = tarfile.TarInfo("cifar-10-batches-bin/data_batch_1.bin")
    entry.size = 5 * 10**9
    write_files(tmp_path / "huge", {"cifar-10-binary.tar.gz": gzip.compress(entry.tobuf())})
    process = cli("prepare", "--dataset=cifar10.1@10", f"--data_dir={tmp_path}/huge")
    assert process.returncode == 2 and "exceeds the limit of 4,000 MB" in process.stderr
