"""CLIP and ViT checkpoints, against a reference that folds and centers nothing."""

import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from image_fixtures import create_random_weights
from safetensors.numpy import load_file, save_file
from scipy.special import erf, expit, softmax

import fixmatch_boss
from libml.backbones.backbone import Backbone
from libml.backbones.encoders import LiteRTEncoder
from libml.backbones.hub import load_backbone, load_text_tower
from libml.errors import UserError

WIDTH, PROJECTION_WIDTH, DEPTH, MAX_TOKENS, START_ID, END_ID = 16, 12, 2, 10, 128, 129
SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 2}
# In the order: first norm, query, key, value, attention output, second norm, the MLP's two layers.
CLIP_LAYERS = (
    "layer_norm1 self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.out_proj layer_norm2 "
    "mlp.fc1 mlp.fc2"
).split()
VIT_LAYERS = (
    "layernorm_before attention.attention.query attention.attention.key attention.attention.value "
    "attention.output.dense layernorm_after intermediate.dense output.dense"
).split()
LAYER_SHAPES = (WIDTH,), *[(WIDTH, WIDTH)] * 4, (WIDTH,), (2 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 28, 28, 3), np.uint8)


def list_block_layers(prefix, names):
    pairs = list(zip(names, LAYER_SHAPES, strict=True))
    return {f"{prefix}.{index}.{name}": shape for index in range(DEPTH) for name, shape in pairs}


def write_model(directory, weights, **json_files):
    directory.mkdir()
    save_file(weights, directory / "model.safetensors")
    for name, content in json_files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return str(directory)


def write_clip(directory, **overrides):
    shapes = {
        "vision_model.embeddings.class_embedding": (WIDTH,),
        "vision_model.embeddings.patch_embedding.weight": (WIDTH, 3, 7, 7),
        "vision_model.embeddings.position_embedding.weight": (17, WIDTH),
        "text_model.embeddings.position_embedding.weight": (MAX_TOKENS, WIDTH),
        "text_model.embeddings.token_embedding.weight": (END_ID + 1, WIDTH),
        "visual_projection.weight": (PROJECTION_WIDTH, WIDTH),
        "text_projection.weight": (PROJECTION_WIDTH, WIDTH),
    }
    norms = "vision_model.pre_layrnorm vision_model.post_layernorm text_model.final_layer_norm"
    layers = dict.fromkeys(norms.split(), (WIDTH,))
    for tower in ("vision", "text"):
        layers |= list_block_layers(f"{tower}_model.encoder.layers", CLIP_LAYERS)
    config = {"model_type": "clip", "projection_dim": PROJECTION_WIDTH, "text_config": SHAPE}
    config |= {"vision_config": SHAPE | {"patch_size": 7}} | overrides
    vocabulary = {chr(n): n for n in range(128)} | {"<s>": START_ID, "</s>": END_ID}
    special_tokens = {"cls": ["<s>", START_ID], "sep": ["</s>", END_ID]}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "post_processor": {"type": "BertProcessing", **special_tokens},
    }
    weights = create_random_weights(shapes, layers)
    return write_model(directory, weights, config=config, tokenizer=tokenizer)


def write_vit(directory, **overrides):
    """Write a ViT as a classifier saves it, with its own normalization and no query bias."""
    shapes = {
        "vit.embeddings.cls_token": (1, 1, WIDTH),
        "vit.embeddings.position_embeddings": (1, 17, WIDTH),
    }
    layers = {"vit.embeddings.patch_embeddings.projection": (WIDTH, 3, 7, 7)}
    layers |= {"vit.layernorm": (WIDTH,)} | list_block_layers("vit.encoder.layer", VIT_LAYERS)
    weights = create_random_weights(shapes, layers)
    return write_model(
        directory,
        {name: array for name, array in weights.items() if not name.endswith("query.bias")},
        config={"model_type": "vit", "patch_size": 7} | SHAPE | overrides,
        preprocessor_config={"image_mean": [0.4, 0.3, 0.6], "image_std": [0.2, 0.3, 0.25]},
    )


class ReferenceModel:
    def __init__(self, arch, epsilon):
        self.weights, self.epsilon = load_file(f"{arch}/model.safetensors"), epsilon

    def apply_linear(self, x, name):
        kernel = self.weights[f"{name}.weight"].reshape(-1, x.shape[1])
        return x @ kernel.T + self.weights.get(f"{name}.bias", 0)

    def apply_norm(self, x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + self.epsilon)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def embed_patches(self, image, mean, std, name):
        patches = ((image / 255 - mean) / std).reshape(4, 7, 4, 7, 3).transpose(0, 2, 4, 1, 3)
        return self.apply_linear(patches.reshape(16, -1), name)

    def apply_blocks(self, x, prefix, names, activate, mask=0):
        for index in range(DEPTH):
            norm1, *projections, output, norm2, fc1, fc2 = (f"{prefix}.{index}.{n}" for n in names)
            query, key, value = (
                np.stack(np.hsplit(self.apply_linear(self.apply_norm(x, norm1), name), 2))
                for name in projections
            )
            attention = softmax(query @ key.transpose(0, 2, 1) / (WIDTH / 2) ** 0.5 + mask, axis=2)
            x = x + self.apply_linear(np.hstack(attention @ value), output)
            hidden = activate(self.apply_linear(self.apply_norm(x, norm2), fc1))
            x = x + self.apply_linear(hidden, fc2)
        return x

    def apply_clip_blocks(self, x, tower, mask=0):
        prefix = f"{tower}_model.encoder.layers"
        return self.apply_blocks(x, prefix, CLIP_LAYERS, lambda h: h * expit(1.702 * h), mask)


def compute_clip_embedding(arch, image):
    model, prefix = ReferenceModel(arch, 1e-5), "vision_model.embeddings"
    mean, std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    patches = model.embed_patches(image, mean, std, f"{prefix}.patch_embedding")
    x = np.vstack([model.weights[f"{prefix}.class_embedding"], patches])
    x += model.weights[f"{prefix}.position_embedding.weight"]
    x = model.apply_clip_blocks(model.apply_norm(x, "vision_model.pre_layrnorm"), "vision")
    x = model.apply_norm(x, "vision_model.post_layernorm")
    return model.apply_linear(x, "visual_projection")[0]


def compute_vit_embedding(arch, image):
    model, patch_layer = ReferenceModel(arch, 1e-12), "vit.embeddings.patch_embeddings.projection"
    patches = model.embed_patches(image, (0.4, 0.3, 0.6), (0.2, 0.3, 0.25), patch_layer)
    x = np.vstack([model.weights["vit.embeddings.cls_token"][0], patches])
    x += model.weights["vit.embeddings.position_embeddings"][0]
    x = model.apply_blocks(
        x, "vit.encoder.layer", VIT_LAYERS, lambda h: h * (1 + erf(h / 2**0.5)) / 2
    )
    return model.apply_norm(x, "vit.layernorm")[0]


@pytest.mark.parametrize(
    ("write_checkpoint", "compute_embedding"),
    [(write_clip, compute_clip_embedding), (write_vit, compute_vit_embedding)],
)
def test_stored_backbone_matches_reference(tmp_path, write_checkpoint, compute_embedding):
    arch, path = write_checkpoint(tmp_path / "model"), tmp_path / "stored"
    path.write_bytes(load_backbone(arch, 28).serialize_weights())
    encoder = LiteRTEncoder(Backbone.load_file(path), tmp_path)
    encoder.prepare_runtime()
    embeddings, expected = encoder(IMAGES), [compute_embedding(arch, image) for image in IMAGES]
    assert embeddings.shape[1] == sum(encoder.feature_widths)
    np.testing.assert_allclose(embeddings[:, : encoder.feature_widths[0]], expected, atol=1e-4)


def test_clip_text_tower_matches_reference_with_padding_and_truncation(tmp_path):
    arch, texts = write_clip(tmp_path / "model"), ["a", "cat", "much too long a text"]
    model, expected = ReferenceModel(arch, 1e-5), []
    for text in texts:
        ids = [START_ID, *map(ord, text[: MAX_TOKENS - 2]), END_ID]
        x = model.weights["text_model.embeddings.token_embedding.weight"][ids]
        x += model.weights["text_model.embeddings.position_embedding.weight"][: len(ids)]
        x = model.apply_clip_blocks(x, "text", np.where(np.tri(len(ids)), 0, -np.inf))
        x = model.apply_norm(x, "text_model.final_layer_norm")
        expected.append(model.apply_linear(x, "text_projection")[-1])
    embed_texts = load_text_tower(arch, load_backbone(arch, 28), tmp_path)
    np.testing.assert_allclose(embed_texts(texts), expected, atol=1e-4)


def test_normalization_is_part_of_the_cache_key(tmp_path):
    first = load_backbone(arch := write_vit(tmp_path / "model"), 28)
    (tmp_path / "model/preprocessor_config.json").write_text('{"do_normalize": false}')
    second = load_backbone(arch, 28)
    assert (second.tower.mean, second.tower.std) == ((0, 0, 0), (1, 1, 1))
    assert first.cache_key != second.cache_key


def test_unsupported_or_inconsistent_configs_are_rejected(tmp_path):
    with pytest.raises(UserError, match="activation 'relu'"):
        load_backbone(write_vit(tmp_path / "relu", hidden_act="relu"), 28)
    with pytest.raises(UserError, match="only models of RGB images"):
        load_backbone(write_vit(tmp_path / "gray", num_channels=1), 28)
    with pytest.raises(UserError, match="do not match its config"):
        load_backbone(write_clip(tmp_path / "clip", projection_dim=8), 28).read_weights()


@pytest.mark.parametrize("flags", [{}, {"finetune": "1", "train_kimg": 0.02}], ids=str)
def test_train_predict_and_export_agree(job, tmp_path, flags):
    arch = f"{write_clip(tmp_path / 'clip')}+{write_vit(tmp_path / 'vit')}"
    run = fixmatch_boss.train(
        **job.images, **flags, arch=arch, image_size=28, train_dir=tmp_path / "run"
    )
    predictions = fixmatch_boss.load(run.directory).predict(job.images["unlabeled"])
    is_predicted = np.array(run.predictions.source) == "model"
    np.testing.assert_allclose(
        predictions.confidence[is_predicted], run.predictions.confidence[is_predicted], atol=1e-4
    )
    run.export(tmp_path / "model.tflite", "litert")
    outputs = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(images=IMAGES)
    np.testing.assert_allclose(
        outputs["probabilities"], run.predict(IMAGES).probabilities, atol=1e-3
    )


def test_only_clip_reads_class_names(job, tmp_path):
    flags = {"unlabeled": job.images["unlabeled"], "class_names": "cat,dog", "image_size": 28}
    run = fixmatch_boss.train(**flags, arch=write_clip(tmp_path / "clip"), train_dir=tmp_path / "a")
    assert set(run.predictions.labels) == {"cat", "dog"}
    with pytest.raises(UserError, match="cannot read class names"):
        fixmatch_boss.train(**flags, arch=write_vit(tmp_path / "vit"), train_dir=tmp_path / "b")
