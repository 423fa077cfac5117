"""A corrupt cache entry is a cache miss."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import fixmatch_boss
from libml.io.store import KeyValueCache


def execute_script(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


@pytest.mark.parametrize(
    "assignment",
    [
        "value = x'0000'",
        "value = NULL",
        "value = 7",
        "value = CAST(x'ff' AS TEXT)",
        "checksum = CAST(x'ff' AS TEXT)",
        "(value, checksum) = (SELECT value, checksum FROM entries WHERE key = x'62')",
    ],
)
def test_corrupt_entry_is_a_miss_until_rewritten(tmp_path, assignment):
    cache = KeyValueCache(path := tmp_path / "cache.sqlite")
    cache.write_values([(b"a", b"11"), (b"b", b"22")])
    execute_script(path, f"UPDATE entries SET {assignment} WHERE key = x'61'")
    assert list(cache.read_values([b"a", b"b"])) == [(1, b"22")]
    cache.write_values([(b"a", b"11")])
    assert list(cache.read_values([b"a", b"b"])) == [(0, b"11"), (1, b"22")]


def test_cache_without_checksums_is_refilled_without_a_warning(tmp_path, caplog):
    cache = KeyValueCache(path := tmp_path / "cache.sqlite")
    execute_script(path, "CREATE TABLE store (key, value); INSERT INTO store VALUES (x'61', x'00')")
    assert not list(cache.read_values([b"a"]))
    cache.write_values([(b"a", b"11")])
    assert list(cache.read_values([b"a"])) == [(0, b"11")] and not caplog.records


def test_corrupt_embedding_is_recomputed(text_job, tmp_path):
    options = {"arch": text_job.arch, "cache_dir": tmp_path}
    expected = fixmatch_boss.embed(["refund my payment"], **options)
    (path,) = (tmp_path / "features").glob("*.sqlite")
    content, value = path.read_bytes(), expected[0, 4:12].tobytes()
    assert value in content
    path.write_bytes(content.replace(value, bytes(len(value))))
    np.testing.assert_array_equal(fixmatch_boss.embed(["refund my payment"], **options), expected)
