import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from conftest import ROOT
from data_fixtures import format_flags
from image_fixtures import write_siglip
from PIL import ExifTags, Image

import fixmatch_boss
from libml.backbones.catalog import SPECS
from libml.data.encoding import decode_rows

STANDALONE_SCRIPT = """
import json, sys, keras, numpy as np, tensorflow as tf
images = np.load(sys.argv[3])
model = tf.saved_model.load(sys.argv[1])
outputs = model.serve(images)
keras_output = keras.saving.load_model(sys.argv[2])(images)
assert "libml" not in sys.modules and "fixmatch_boss" not in sys.modules
names = [name.decode() for name in outputs["class_names"].numpy()]
print(json.dumps([names, outputs["probabilities"].numpy().tolist(), keras_output.numpy().tolist()]))
"""


@pytest.mark.parametrize("variant", ["float32", "int8", "scratch"])
def test_exported_models_match_predict(variant, get_run, job, tmp_path, cli):
    if variant == "scratch":
        run = get_run(variant)
    else:
        combined_arch = {"arch": f"{job.pretrained['arch']}+{write_siglip(tmp_path / 'siglip')}"}
        settings = job.images | job.pretrained | combined_arch | {"precision": variant}
        run = fixmatch_boss.train(train_dir=tmp_path / "run", **settings)
    paths, size = sorted(job.images["test"].rglob("0.png")), run.settings.image_size
    images = np.stack([Image.open(p).resize((size, size), Image.Resampling.BICUBIC) for p in paths])
    np.save(tmp_path / "images.npy", images)
    expected = run.predict(paths)
    for export_format in ("saved_model", "litert", "onnx", "keras"):
        out = "model.keras" if export_format == "keras" else export_format
        command = [
            "export",
            *format_flags(train_dir=run.directory, format=export_format, out=tmp_path / out),
        ]
        assert cli(*command).returncode == 0
        assert "exists already" in cli(*command).stderr
    arguments = ["saved_model", "model.keras", "images.npy"]
    output = subprocess.check_output(
        [sys.executable, "-c", STANDALONE_SCRIPT, *arguments], cwd=tmp_path
    )
    names, saved_model_output, keras_output = json.loads(output)
    interpreter = Interpreter(str(tmp_path / "litert"))
    litert_outputs = interpreter.get_signature_runner()(images=images)
    session = onnxruntime.InferenceSession(tmp_path / "onnx")
    onnx = session.run(None, {"images": images})
    output_names = ["probabilities", "familiarity", "class_names"]
    assert [output["name"] for output in interpreter.get_output_details()] == output_names
    assert [output.name for output in session.get_outputs()] == output_names
    assert names == [name.decode() for name in litert_outputs["class_names"]] == run.classes
    assert onnx[2].tolist() == names
    np.testing.assert_allclose(litert_outputs["probabilities"], expected.probabilities, atol=1e-4)
    np.testing.assert_allclose(litert_outputs["familiarity"], expected.familiarity, atol=1e-4)
    for probabilities in (
        saved_model_output,
        keras_output,
        onnx[0],
    ):  # these do not quantize activations
        tolerance = 0.02 if variant == "int8" else 1e-4
        np.testing.assert_allclose(probabilities, expected.probabilities, atol=tolerance)


@pytest.mark.parametrize("is_format_1", [False, True])
def test_documented_example_matches_predict(job, tmp_path, monkeypatch, is_format_1):
    monkeypatch.chdir(tmp_path)
    noise = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    photo = Image.fromarray(noise).resize((320, 240), Image.Resampling.NEAREST)
    high_bit_depth = Image.fromarray(np.asarray(photo)[..., 0].astype(np.uint16) * 12 + 500)
    pool = shutil.copytree(job.images["unlabeled"], tmp_path / "pool")
    high_bit_depth.save(pool / "16-bit.png")
    settings = job.images | job.pretrained | {"unlabeled": pool, "precision": "float32"}
    if is_format_1:
        run = fixmatch_boss.load(shutil.copytree(ROOT / "tests/stored/v1/pretrained", "run"))
    else:
        run = fixmatch_boss.train(train_dir="run", **settings)
    for path, export_format in {
        "model.onnx": "onnx",
        "model.tflite": "litert",
        "saved": "saved_model",
    }.items():
        run.export(path, export_format)

    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    photo.save("new.jpg", exif=exif)
    high_bit_depth.save("16-bit.png")
    photo.putalpha(photo.getchannel("R").point(lambda value: 255 * (value > 99)))
    photo.save("transparent.png")
    page = (ROOT / "docs/exports.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (example,) = (block for block in blocks if "def preprocess_image" in block)
    for name in ("new.jpg", "16-bit.png", "transparent.png"):
        exec(example.replace("new.jpg", name), variables := {})
        expected = run.predict([tmp_path / name])
        assert [variables["label"]] == expected.labels
        for probabilities in (
            variables["onnx_probabilities"],
            variables["litert_probabilities"],
            variables["outputs"]["probabilities"],
        ):
            np.testing.assert_allclose(probabilities, expected.probabilities, rtol=2e-3, atol=1e-7)
        # Saturated outputs would hide a difference in preprocessing, so compare the pixels too.
        manifest = run.modality.list_items([tmp_path / name])
        decoded = decode_rows(manifest, [0], variables["images"].shape[1:])[0]
        np.testing.assert_array_equal(variables["images"], decoded)


def test_manual_names_the_license_of_each_backbone():
    lines = (ROOT / "docs/exports.md").read_text(encoding="utf-8").splitlines()
    for name, spec in SPECS.items():
        assert any(line.startswith(f"| {spec.license} |") and f"`{name}`" in line for line in lines)
