"""Input that exceeds a documented limit is rejected, in a process with too little memory for it."""

import gzip
import os
import subprocess
import sys
import zlib

import pytest
from conftest import ROOT
from image_fixtures import create_image, save_image, write_label_table

from libml.data.manifest import list_directory
from libml.modalities.image.modality import IMAGE_MODALITY

MEMORY_LIMITED_SCRIPT = """
import resource, sys
from pathlib import Path
from libml.data import benchmark_files, user_data
from libml.errors import UserError
from libml.modalities.image.modality import IMAGE_MODALITY
from fixmatch_boss.cli.process import configure_process
configure_process(sys.stderr)
resource.setrlimit(resource.RLIMIT_DATA, (800 << 20, 800 << 20))
try:
    {}
except UserError as error:
    print(error)
"""
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's RLIMIT_DATA")


def capture_user_error(statement, directory):
    """Run `statement` in `directory`, and return the message of the UserError that it raises."""
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT.format(statement)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.check_output(command, cwd=directory, env=environment, text=True)


def write_png_with_false_size(size, path):
    content = bytearray(save_image(create_image((9, 9, 9), 0), path).read_bytes())
    content[16:24] = size.to_bytes(4) * 2
    content[29:33] = zlib.crc32(content[12:29]).to_bytes(4)
    path.write_bytes(content)


@requires_linux
@pytest.mark.parametrize(
    "size, message",
    [(15_000, "limit of 210,000,000"), (90_000, "limit of 210,000,000"), (14_400, "memory")],
)
def test_pixel_limit_is_enforced(tmp_path, size, message):
    save_image(create_image((200, 9, 9), 0), tmp_path / "a/0.png")
    write_png_with_false_size(size, tmp_path / "b/0.png")
    assert message in capture_user_error("user_data.check_inputs(IMAGE_MODALITY, '.')", tmp_path)


@requires_linux
def test_class_limit_is_enforced(tmp_path):
    save_image(create_image((200, 9, 9), 0), tmp_path / "0.png")
    write_label_table(tmp_path / "labels.csv", [("0.png", str(index)) for index in range(5001)])
    assert "limit of 5,000" in capture_user_error(
        "user_data.check_inputs(IMAGE_MODALITY, 'labels.csv')", tmp_path
    )


@requires_linux
def test_table_size_limit_is_enforced(tmp_path):
    with open(tmp_path / "labels.csv", "wb") as file:
        file.truncate(10**9)
    assert "limit of 500 MB" in capture_user_error(
        "user_data.check_inputs(IMAGE_MODALITY, 'labels.csv')", tmp_path
    )


@requires_linux
def test_decompressed_size_limit_is_enforced(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(10**7)) * 500)
    files = "benchmark_files.PublishedFiles('mnist', Path(), Path())"
    statement = f"next(benchmark_files.read_idx({files}, 'train'))"
    assert "limit of 300 MB" in capture_user_error(statement, tmp_path)


def test_unreadable_subdirectory_is_logged_and_skipped(tmp_path, monkeypatch, caplog):
    for name in ("lost+found", "mine"):
        save_image(create_image((9, 9, 9), 0), tmp_path / name / "0.png")

    def fake_scandir(directory, real_scandir=os.scandir):  # file modes do not restrict root
        if directory.name == "lost+found":
            raise PermissionError
        return real_scandir(directory)

    monkeypatch.setattr("libml.data.filesystem.log.handlers", [caplog.handler])
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", fake_scandir)
        assert list_directory(tmp_path, IMAGE_MODALITY).names == ["mine/0.png"]
    assert "lost+found: permission denied" in caplog.text
