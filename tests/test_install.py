"""The environment markers, and the commands without the packages that the markers leave out."""

import io
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from conftest import ROOT
from data_fixtures import format_flags
from image_fixtures import create_image, write_dinov2
from packaging.requirements import Requirement
from text_fixtures import create_ticket, write_bert

from libml.backbones.encoders import create_encoder
from libml.backbones.hub import load_backbone
from libml.errors import DecodeError, UserError
from libml.io.table_writers import WRITERS_BY_SUFFIX
from libml.io.tables import read_table
from libml.modalities.image.decoding import decode_rgb

TENSORFLOW_PACKAGES = {"keras", "tensorboard", "tensorflow", "tf2onnx"}
RUNTIME_PACKAGES = {"ai-edge-litert", "onnxruntime"}
OPTIONAL_PACKAGES = {*TENSORFLOW_PACKAGES, *RUNTIME_PACKAGES, "pyarrow", "python-calamine"}
# scikit-learn dereferences a None in sys.modules, so this script patches the path finder.
FROZEN_PATH_SCRIPT = """
import ast, sys
from importlib.machinery import PathFinder

module_names, output_directory, image_pool, image_flags, text_flags = ast.literal_eval(sys.argv[1])
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in module_names else find_spec(name, *rest)
import fixmatch_boss.app.launching, fixmatch_boss.serving.server
from fixmatch_boss.cli.main import main

main(["train", *text_flags, f"--train_dir={output_directory}/text-run"])
run = f"{output_directory}/run"
main(["train", *image_flags, f"--train_dir={run}"])
main(["predict", image_pool, f"--train_dir={run}", f"--out={output_directory}/predictions.csv"])
main(["suggest", f"--from={run}", f"--out={output_directory}/suggestions"])
main(["audit", f"--train_dir={run}"])
main(["export", f"--train_dir={run}", "--format=onnx", f"--out={output_directory}/model.onnx"])
"""


@pytest.fixture
def hide_module(monkeypatch):
    return lambda module_name: monkeypatch.setitem(sys.modules, module_name, None)


@pytest.mark.parametrize(
    "platform, machine, python_version, expected",
    [
        ("linux", "x86_64", "3.11", set()),
        ("linux", "aarch64", "3.14", set()),
        ("darwin", "arm64", "3.14", set()),
        ("win32", "AMD64", "3.14", set()),
        ("win32", "ARM64", "3.14", TENSORFLOW_PACKAGES | {"pyarrow"}),
        ("darwin", "x86_64", "3.14", TENSORFLOW_PACKAGES | RUNTIME_PACKAGES),
        ("linux", "x86_64", "3.15", TENSORFLOW_PACKAGES | RUNTIME_PACKAGES),
        ("win32", "ARM64", "3.15", OPTIONAL_PACKAGES),
    ],
)
def test_markers_exclude_packages_without_a_wheel(platform, machine, python_version, expected):
    environment = dict(
        sys_platform=platform, platform_machine=machine, python_version=python_version
    )
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    excluded = {x.name for x in requirements if x.marker and not x.marker.evaluate(environment)}
    assert excluded == expected


def test_frozen_path_needs_no_optional_package(job, text_job, tmp_path):
    arguments = (
        [name.replace("-", "_") for name in (*OPTIONAL_PACKAGES, "pillow-heif")],
        str(tmp_path),
        str(job.images["unlabeled"]),
        format_flags(**job.images | job.pretrained),
        format_flags(**text_job.flags),
    )
    subprocess.run(
        [sys.executable, "-c", FROZEN_PATH_SCRIPT, repr(arguments)], cwd=ROOT, check=True
    )
    for name in ("text-run/report.html", "predictions.csv", "run/audit/audit.csv", "model.onnx"):
        assert (tmp_path / name).stat().st_size
    assert list((tmp_path / "suggestions").glob("*.csv"))


@pytest.mark.parametrize("modality_name", ["image", "text"])
@pytest.mark.parametrize("is_int8", [False, True])
def test_numpy_encoder_agrees_with_litert(modality_name, is_int8, hide_module, tmp_path):
    if modality_name == "image":
        backbone = load_backbone(str(write_dinov2(tmp_path)), 28)
        images = (create_image((60 * n, 90, 9), n).resize((28, 28)) for n in range(3))
        batch = np.stack(list(map(np.asarray, images)))
    else:
        backbone = load_backbone(str(write_bert(tmp_path)), 16)
        batch = np.array([create_ticket("billing", n) for n in range(12)], object)
    backbone = backbone.quantize_int8(tmp_path) if is_int8 else backbone

    def compute_embeddings():
        encoder = create_encoder(backbone, tmp_path)
        encoder.prepare_runtime()
        return encoder.cache_key, encoder(batch)

    litert_key, expected = compute_embeddings()
    hide_module("ai_edge_litert")
    numpy_key, actual = compute_embeddings()
    assert numpy_key != litert_key and actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=0.02 if is_int8 else 1e-4)


@pytest.mark.parametrize(
    "package, command",
    [
        ("tensorflow", "train --train_dir={out}"),
        ("tensorflow", "train --method=custom.py:Method --train_dir={out}"),
        ("tensorflow", "train --from={run} --finetune=1 --train_dir={out}"),
        ("tensorflow", "prepare"),
        ("tensorflow", "export --train_dir={run} --format=saved_model --out={out}"),
        ("ai-edge-litert", "export --train_dir={run} --format=litert --out={out}"),
        ("pyarrow", "predict {pool} --train_dir={run} --out={out}.parquet"),
    ],
)
def test_command_names_the_missing_package(
    package, command, get_run, job, cli, hide_module, tmp_path
):
    paths = dict(run=get_run("pretrained").directory, pool=job.images["test"], out=tmp_path / "out")
    hide_module(package.replace("-", "_"))
    process = cli(*(argument.format(**paths) for argument in command.split()))
    assert process.returncode == 2 and not list(tmp_path.iterdir())
    assert f"needs the package {package}, which is not" in process.stderr.splitlines()[-1]


@pytest.mark.parametrize("package, suffix", [("pyarrow", ".parquet"), ("python-calamine", ".xlsx")])
def test_table_reader_names_the_missing_package(package, suffix, hide_module, tmp_path):
    WRITERS_BY_SUFFIX[suffix](path := tmp_path / f"table{suffix}", {"text": ["a"]})
    hide_module(package.replace("-", "_"))
    with pytest.raises(UserError, match=f"needs the package {package}.*CSV"):
        read_table(path, [["text"]])


def test_heic_decoder_names_the_missing_package(hide_module):
    pillow_heif.from_pillow(create_image((9, 90, 9), 0)).save(buffer := io.BytesIO())
    hide_module("pillow_heif")
    with pytest.raises(DecodeError, match="HEIC needs the package pillow-heif"):
        decode_rgb(buffer.getvalue(), 16)
