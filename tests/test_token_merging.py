"""Backbones with fewer tokens: the clustering, the runtimes, and the runs that use them."""

import dataclasses

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from image_fixtures import write_dinov2, write_siglip
from PIL import Image

import fixmatch_boss
from fixmatch_boss.app.launching import open_project
from libml.backbones import catalog, encoders, hub
from libml.backbones.backbone import Backbone
from libml.backbones.reduced_vision import ReducedVisionTower
from libml.backbones.token_merging import merge_tokens
from libml.io.files import read_json
from libml.models.ops import NUMPY

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 28, 28, 3), np.uint8)
FAMILIES = "dinov2-small", "siglip2-base"
DEFAULT_FLAGS = {"image_size": 28}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    writers = zip(FAMILIES, (write_dinov2, write_siglip), strict=True)
    return {catalog.SPECS[name].repository: f(tmp_path_factory.mktemp(name)) for name, f in writers}


@pytest.fixture(autouse=True)
def use_tiny_catalog(checkpoints, monkeypatch):
    """Back the catalog's names with tiny checkpoints, and merge within their four blocks."""
    monkeypatch.setattr(hub, "_fetch_file", lambda spec, name: checkpoints[spec.repository] / name)
    for name in FAMILIES:
        set_schedule(monkeypatch, name, (1, 0.7), (2, 0.4))


def set_schedule(monkeypatch, name, *schedule):
    spec = dataclasses.replace(catalog.SPECS[name], merge_schedule=schedule)
    monkeypatch.setitem(catalog.SPECS, f"{name}-fast", spec)


def embed_with_numpy(backbone, images=IMAGES):
    weights = {name: np.asarray(array) for name, array in backbone.read_weights().items()}
    return backbone.tower.compute_embeddings(NUMPY, weights, images.astype(np.float32))


def merge_with_loops(tokens, keys, sizes, saliency, output_count):
    """A reference for one item."""
    keys = keys / np.linalg.norm(keys, axis=1, keepdims=True)
    scores = [
        value * (1 - max(keys[saliency > value] @ key, default=-1))
        for key, value in zip(keys, saliency, strict=True)
    ]
    centers = np.argsort(scores)[::-1][:output_count]
    clusters, merged = (keys @ keys[centers].T).argmax(axis=1), []
    for members in clusters == np.arange(output_count)[:, None]:
        mean = np.average(tokens[members], axis=0, weights=sizes[members])
        norm = np.average(np.linalg.norm(tokens[members], axis=1), weights=sizes[members])
        merged.append(mean * norm / np.linalg.norm(mean))
    return merged, np.bincount(clusters, sizes)


def test_merge_matches_reference():
    generator = np.random.default_rng(0)
    tokens, keys = generator.normal(size=(2, 3, 20, 6))
    sizes, saliency = generator.integers(1, 5, (3, 20)), generator.uniform(size=(3, 20))
    actual = merge_tokens(NUMPY, tokens, keys, sizes, saliency, 7)
    for index in range(3):
        expected = merge_with_loops(tokens[index], keys[index], sizes[index], saliency[index], 7)
        np.testing.assert_allclose(actual[0][index], expected[0], atol=1e-5)
        np.testing.assert_allclose(actual[1][index], expected[1], atol=1e-5)


@pytest.mark.parametrize("saliency", [0.0, 0.1])
def test_merge_of_tied_tokens_leaves_no_empty_cluster(saliency):
    tokens, sizes = np.ones((1, 10, 4), np.float32), np.ones((1, 10), np.float32)
    merged, merged_sizes = merge_tokens(NUMPY, tokens, tokens, sizes, sizes * saliency, 4)
    np.testing.assert_allclose(merged, np.ones((1, 4, 4)), atol=1e-6)
    np.testing.assert_allclose(merged_sizes, [[2.5] * 4], atol=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_merging_duplicate_tokens_is_lossless(name, monkeypatch):
    set_schedule(monkeypatch, name, (0, 0.5), (2, 2 / 16))
    images = np.zeros((1, 28, 28, 3))
    images[:, :7] = 200, 30, 90  # 4 patches of one kind and 12 of another

    def embed_without_positions(arch):
        backbone = hub.load_backbone(arch, 28)
        weights = backbone.read_weights()
        weights["patch_embed.bias"][-16:] = weights["patch_embed.bias"][-1]
        return backbone.tower.compute_embeddings(NUMPY, weights, images)

    np.testing.assert_allclose(
        embed_without_positions(f"{name}-fast"), embed_without_positions(name), atol=1e-4
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_stored_backbone_keeps_its_reduction(name, tmp_path, monkeypatch):
    backbone = hub.load_backbone(f"{name}-fast", 28)
    assert backbone.identity != hub.load_backbone(name, 28).identity
    (path := tmp_path / "backbone").write_bytes(backbone.serialize_weights())
    set_schedule(monkeypatch, name, (0, 0.5))
    assert hub.load_backbone(f"{name}-fast", 28).identity != backbone.identity
    assert Backbone.load_file(path).tower == backbone.tower
    encoder = encoders.create_encoder(Backbone.load_file(path), tmp_path)
    encoder.prepare_runtime()
    np.testing.assert_allclose(encoder(IMAGES), embed_with_numpy(backbone), atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("prefers_onnx_runtime", [False, True])
def test_int8_runtimes_match_float32(name, prefers_onnx_runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "_PREFERS_ONNX_RUNTIME", prefers_onnx_runtime)
    unreduced, backbone = (
        hub.load_backbone(arch, 28).quantize_int8(tmp_path) for arch in (name, f"{name}-fast")
    )
    assert isinstance(encoders.create_encoder(unreduced, tmp_path), encoders.LiteRTEncoder)
    encoder = encoders.create_encoder(backbone, tmp_path)
    assert isinstance(encoder, encoders.OnnxRuntimeEncoder) == prefers_onnx_runtime
    encoder.prepare_runtime()
    actual = encoder(IMAGES)
    cosines = NUMPY.l2_normalize(actual) * NUMPY.l2_normalize(embed_with_numpy(backbone))
    assert cosines.sum(axis=1).min() > 0.99
    np.testing.assert_array_equal(encoder(IMAGES[1:2]), actual[1:2])


def test_reduced_run_agrees_with_predict_and_exports(job, tmp_path):
    settings = job.images | DEFAULT_FLAGS | {"precision": "float32"}
    run = fixmatch_boss.train(train_dir=tmp_path / "run", **settings)
    assert run.accuracy == 1
    reloaded = fixmatch_boss.load(run.directory, cache_dir=tmp_path / "empty")
    pool = reloaded.predict(job.images["unlabeled"])
    assert pool.labels == run.predictions.labels
    np.testing.assert_allclose(pool.confidence, run.predictions.confidence, atol=1e-3)

    for export_format in "litert", "onnx", "saved_model", "keras":
        run.export(tmp_path / f"model.{export_format}", export_format)
    paths = sorted(job.images["test"].rglob("0.png"))
    images = np.stack([Image.open(path).resize((28, 28), Image.BICUBIC) for path in paths])
    run_litert = Interpreter(str(tmp_path / "model.litert")).get_signature_runner()
    saved_model = tf.saved_model.load(tmp_path / "model.saved_model")
    for probabilities in (
        run_litert(images=images)["probabilities"],
        onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})[0],
        saved_model.serve(images)["probabilities"],
        keras.saving.load_model(tmp_path / "model.keras")(images),
    ):
        np.testing.assert_allclose(probabilities, run.predict(paths).probabilities, atol=1e-4)


def test_run_and_project_of_the_earlier_default_keep_their_backbones(job, tmp_path, monkeypatch):
    flags, earlier_default = job.images | DEFAULT_FLAGS, "+".join(FAMILIES)
    monkeypatch.setattr(catalog, "DEFAULT_IMAGE_SIZE", 28)
    with monkeypatch.context() as patch:
        patch.setattr(catalog, "DEFAULT_BACKBONE", earlier_default)
        run = fixmatch_boss.train(train_dir=tmp_path / "run", **flags)
        with open_project(tmp_path / "project", unlabeled=job.images["unlabeled"]):
            pass
    resumed = fixmatch_boss.train(train_dir=run.directory, **flags)
    next_round = fixmatch_boss.train(train_dir=tmp_path / "next", from_run=run.directory, seed=2)
    assert resumed.settings.arch == next_round.settings.arch == earlier_default
    for name, arguments in {"project": {}, "new": {"from_run": run.directory}}.items():
        with open_project(tmp_path / name, **arguments):
            assert read_json(tmp_path / name / "project.json")["arch"] == earlier_default


@pytest.mark.parametrize("view_count", [0, 1])
@pytest.mark.usefixtures("run_eagerly")
def test_reduced_backbones_fine_tune(view_count, job, tmp_path):
    flags = DEFAULT_FLAGS | {"finetune": "3", "views": view_count, "train_kimg": 0.03}
    run = fixmatch_boss.train(train_dir=tmp_path / "run", **job.images | flags)
    is_reduced = [isinstance(x.tower, ReducedVisionTower) for x in run.predictor.backbones]
    assert is_reduced == [view_count == 0, True]
    initial = hub.load_backbone("dinov2-small", 28).read_weights()
    tuned = run.predictor.backbones[0].read_weights()
    assert 0 < np.abs(tuned["1.value.bias"] - initial["1.value.bias"]).max() < 0.1  # before a merge
    assert run.accuracy == 1
