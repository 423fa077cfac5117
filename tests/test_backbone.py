import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import ROOT
from image_fixtures import create_dinov2_weights, create_image, write_dinov2, write_siglip
from safetensors import safe_open
from safetensors.numpy import save_file
from scipy.special import erf, softmax
from text_fixtures import create_ticket, write_bert

from libml.backbones import encoders, siglip
from libml.backbones.backbone import Backbone
from libml.backbones.embedder import Embedder
from libml.backbones.encoders import LiteRTEncoder, TensorFlowEncoder, create_encoder
from libml.backbones.hub import load_backbone, load_text_tower
from libml.errors import UserError
from libml.modalities.image.modality import IMAGE_MODALITY
from libml.modalities.text.modality import TextModality
from libml.models.ops import NUMPY


def resize_positions(positions, grid):
    """Cubic convolution with a = -0.75 and repeated edges, as in PyTorch, element by element."""

    def compute_cubic_weight(t):
        t = abs(t)
        return 1.25 * t**3 - 2.25 * t**2 + 1 if t <= 1 else -0.75 * (t**3 - 5 * t**2 + 8 * t - 4)

    def resize_rows(old):
        new = np.zeros((grid, *old.shape[1:]))
        for row in range(grid):
            source = (row + 0.5) * len(old) / grid - 0.5
            for tap in range(int(np.floor(source)) - 1, int(np.floor(source)) + 3):
                new[row] += compute_cubic_weight(source - tap) * old[min(max(tap, 0), len(old) - 1)]
        return new.swapaxes(0, 1)

    patches = resize_rows(resize_rows(positions[1:].reshape(4, 4, -1)))
    return np.vstack([positions[:1], patches.reshape(grid**2, -1)])


def compute_reference_embedding(weights, image):
    """A reference ViT, with no scales folded into the weights and no centering."""

    def apply_linear(x, name):
        return x @ weights[name + ".weight"].reshape(-1, x.shape[1]).T + weights[name + ".bias"]

    def apply_norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * weights[name + ".weight"] + weights[name + ".bias"]

    x = (image / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    grid = len(image) // 7
    x = x.reshape(grid, 7, grid, 7, 3).transpose(0, 2, 4, 1, 3).reshape(grid**2, -1)
    x = apply_linear(x, "embeddings.patch_embeddings.projection")
    x = np.vstack([weights["embeddings.cls_token"][0], x])
    x, intermediates = x + resize_positions(weights["embeddings.position_embeddings"][0], grid), []
    for index in range(4):
        if index in (2, 3):
            intermediates.append(apply_norm(x, "layernorm")[1:].mean(0))
        name = f"encoder.layer.{index}."
        query, key, value = (
            np.stack(
                np.hsplit(
                    apply_linear(apply_norm(x, name + "norm1"), f"{name}attention.attention.{n}"), 2
                )
            )
            for n in ("query", "key", "value")
        )
        attended = np.hstack(softmax(query @ key.transpose(0, 2, 1) / 8**0.5, axis=2) @ value)
        x += (
            apply_linear(attended, name + "attention.output.dense")
            * weights[name + "layer_scale1.lambda1"]
        )
        hidden = apply_linear(apply_norm(x, name + "norm2"), name + "mlp.fc1")
        hidden *= (1 + erf(hidden / 2**0.5)) / 2
        x += apply_linear(hidden, name + "mlp.fc2") * weights[name + "layer_scale2.lambda1"]
    return np.concatenate([apply_norm(x, "layernorm")[0], *intermediates])


@pytest.mark.parametrize("image_size", [21, 28, 49])
def test_stored_backbone_matches_reference_vit(tmp_path, image_size):
    stored = tmp_path / "stored"
    stored.write_bytes(load_backbone(str(write_dinov2(tmp_path)), image_size).serialize_weights())
    images = np.random.default_rng(0).integers(0, 256, (2, image_size, image_size, 3), np.uint8)
    expected = [compute_reference_embedding(create_dinov2_weights()[1], image) for image in images]
    backbone = Backbone.load_file(stored)
    for encoder in (
        TensorFlowEncoder.from_backbone(backbone, False),
        LiteRTEncoder(backbone, tmp_path),
    ):
        encoder.prepare_runtime()
        np.testing.assert_allclose(encoder(images), expected, atol=1e-4)


@pytest.mark.parametrize("write_model", [write_dinov2, write_siglip])
def test_int8_error_is_small_and_corrupt_cache_is_rebuilt(tmp_path, write_model):
    float_backbone = load_backbone(str(write_model(tmp_path)), 28)
    images = np.random.default_rng(0).integers(0, 256, (5, 28, 28, 3), np.uint8)
    expected, results = (
        float_backbone.tower.compute_embeddings(NUMPY, float_backbone.read_weights(), images),
        [],
    )
    for _ in range(2):
        encoder = LiteRTEncoder(float_backbone.quantize_int8(tmp_path), tmp_path)
        encoder.prepare_runtime()
        results.append(encoder(images))
        for path in (tmp_path / "encoders").iterdir():
            path.write_bytes(path.read_bytes()[:-100] + b"x" * 100)
    np.testing.assert_array_equal(*results)
    assert 1e-4 < np.linalg.norm(results[0] - expected) / np.linalg.norm(expected) < 0.03


def test_text_tower_lowercases_truncates_and_caches(tmp_path, monkeypatch):
    arch, texts = str(write_siglip(tmp_path)), ["Rust", "rust", "scratch", "long " * 99]
    backbone = load_backbone(arch, 28)
    embeddings = load_text_tower(arch, backbone, tmp_path)(texts)
    np.testing.assert_allclose(embeddings[0], embeddings[1], atol=1e-6)
    assert np.abs(embeddings[1] - embeddings[2]).max() > 1e-3
    monkeypatch.setattr(siglip, "SiglipTextTower", None)
    np.testing.assert_array_equal(load_text_tower(arch, backbone, tmp_path)(texts), embeddings)


@pytest.mark.parametrize("kind", ["images", "texts"])
def test_version_1_file_is_migrated(kind, tmp_path):
    stored = Backbone.load_file(ROOT / "tests/stored/v2" / kind / "backbone-0.safetensors")
    tower = stored.tower
    size = tower.image_size if kind == "images" else tower.max_tokens
    arch = (write_dinov2 if kind == "images" else write_bert)(tmp_path)
    expected = load_backbone(str(arch), size).quantize_int8(tmp_path)
    (path := tmp_path / "current").write_bytes(stored.serialize_weights())
    assert read_header(path)["format_version"] == 2
    for backbone in (stored, Backbone.load_file(path)):
        assert (backbone.tower, backbone.cache_key) == (expected.tower, expected.cache_key)
        weights = backbone.read_weights()
        assert weights.keys() == expected.read_weights().keys()
        assert {"0.out_proj.kernel", "0.fc1.kernel", "0.fc2.kernel"} <= weights.keys()
        for name, array in expected.read_weights().items():
            np.testing.assert_allclose(weights[name], array, atol=1e-5, err_msg=name)


def read_header(path):
    return json.loads(safe_open(path, "numpy").metadata()["backbone"])


def test_unknown_file_version_is_refused(tmp_path):
    header = read_header(ROOT / "tests/stored/v2/images/backbone-0.safetensors")
    save_file({}, tmp_path / "future", {"backbone": json.dumps(header | {"format_version": 3})})
    with pytest.raises(UserError, match="format version 3"):
        Backbone.load_file(tmp_path / "future")


@pytest.mark.parametrize(
    "write_model, size, expected",
    [(write_dinov2, 28, -23.044), (write_siglip, 28, -9.383), (write_bert, 16, -21.257)],
)
def test_flat_weights_keep_the_order_of_released_checkpoints(tmp_path, write_model, size, expected):
    """`expected` is an order-sensitive checksum, computed with commit 1b28189."""
    from libml.backbones.trainable import TrainableBackbones
    from libml.models.cosine_head import CosineHead

    backbone = load_backbone(str(write_model(tmp_path)), size)
    head = CosineHead(np.eye(2), np.zeros(2), np.eye(2), np.zeros(2))
    weights = TrainableBackbones([backbone], None, head, 1).initial_weights.numpy()
    assert weights @ np.sin(np.arange(len(weights))) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("runtime", ["litert", "tensorflow"])
@pytest.mark.parametrize("kind", ["images", "texts"])
def test_embedder_is_thread_safe_from_the_first_call(kind, runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "list_gpu_names", lambda: ["GPU"] * (runtime == "tensorflow"))
    thread_count, weight_reads = 6, []
    if kind == "images":
        backbone = load_backbone(str(write_dinov2(tmp_path)), 28)
        modality, items = (
            IMAGE_MODALITY,
            [create_image((40 * n, 90, 9), n) for n in range(thread_count + 4)],
        )
    else:
        backbone = load_backbone(str(write_bert(tmp_path)), 16)
        modality, items = (
            TextModality(),
            [create_ticket("billing", n) for n in range(thread_count + 4)],
        )

    def read_weights():
        weight_reads.append(threading.get_ident())
        return backbone.read_weights()

    def create_embedder(cache_dir):
        counted = dataclasses.replace(backbone, read_weights=read_weights)
        return Embedder([create_encoder(counted, cache_dir)], cache_dir)

    def embed_window(start):
        manifest = modality.list_items(items[start : start + 5])
        barrier.wait(timeout=60)
        return embedder(manifest)[0].array

    embedder, barrier = create_embedder(tmp_path / "shared"), threading.Barrier(thread_count)
    with ThreadPoolExecutor(thread_count) as executor:
        results = list(executor.map(embed_window, range(thread_count)))
    assert len(weight_reads) == 1
    expected = create_embedder(tmp_path / "serial")(modality.list_items(items))[0].array
    for start, embeddings in enumerate(results):
        np.testing.assert_allclose(embeddings, expected[start : start + 5], atol=1e-4)
