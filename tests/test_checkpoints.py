"""Checkpoints and tokenizers in the forms in which they are published."""

import json

import ml_dtypes
import numpy as np
import pytest
import tokenizers
from image_fixtures import write_dinov2, write_siglip
from safetensors.numpy import load_file, save_file
from text_fixtures import VOCABULARY, write_bert

import fixmatch_boss
from libml.backbones import catalog
from libml.backbones.backbone import Backbone
from libml.backbones.hub import get_revision, load_backbone, load_text_tower
from libml.backbones.tokenizer import Tokenizer, configure_tokenizer
from libml.errors import UserError


def convert_tensors(directory, dtype):
    path = directory / "model.safetensors"
    save_file({name: array.astype(dtype) for name, array in load_file(path).items()}, path)


def split_into_shards(directory):
    tensors = load_file(directory / "model.safetensors")
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({k: v for k, v in tensors.items() if shards[k] == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (directory / "model.safetensors").unlink()


def update_config(directory, **fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name, strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("write_model", [write_bert, write_dinov2, write_siglip])
def test_sharded_16_bit_checkpoint_equals_its_float32_copy(tmp_path, write_model, dtype):
    results = []
    for name in ("float32", "sharded"):
        (directory := tmp_path / name).mkdir()
        convert_tensors(write_model(directory), dtype)
        if name == "float32":
            convert_tensors(directory, np.float32)
        else:
            split_into_shards(directory)
        backbone = load_backbone(str(directory), 28)
        results.append(dict(backbone.read_weights()))
        if embed_texts := load_text_tower(str(directory), backbone, directory):
            results[-1]["phrases"] = embed_texts(["rust"])
    assert_same_weights(*results)


def test_every_shard_is_hashed_and_a_missing_one_is_named(tmp_path):
    split_into_shards(write_bert(tmp_path))
    revision, shard = get_revision(str(tmp_path)), tmp_path / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"1234")
    assert get_revision(str(tmp_path)) != revision
    shard.unlink()
    with pytest.raises(UserError, match="does not contain the model's model-1.safetensors"):
        load_backbone(str(tmp_path), 16)


@pytest.mark.parametrize("index", [[], {"weight_map": {}}, {"weight_map": {"a": "../b"}}])
def test_invalid_shard_index_is_refused(tmp_path, index):
    split_into_shards(write_bert(tmp_path))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="no weight_map"):
        load_backbone(str(tmp_path), 16)


@pytest.mark.parametrize(
    "modify_file, message",
    [
        (lambda path: convert_tensors(path.parent, np.int8), "quantized.*I8"),
        (lambda path: path.write_text("version https://git-lfs.github.com/"), "git lfs pull"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is corrupt"),
        (lambda path: update_config(path.parent, num_hidden_layers=3), "no tensor encoder.layer.2"),
    ],
)
def test_unusable_checkpoint_gets_its_true_cause(tmp_path, modify_file, message):
    modify_file(write_bert(tmp_path) / "model.safetensors")
    with pytest.raises(UserError, match=message):
        load_backbone(str(tmp_path), 16).read_weights()


@pytest.mark.parametrize(
    "name, config_name, has_prefix",
    [
        ("e5-small-v2", "", True),
        ("multilingual-e5-large", "", True),
        ("models--intfloat--e5-base/snapshots/abc", "", True),
        ("encoder", "intfloat/e5-base-v2", True),
        ("multilingual-e5-large-instruct", "", False),
        ("e5-small-comparison/minilm", "", False),
        ("phase5-base", "", False),
    ],
)
def test_e5_is_recognized_by_name(tmp_path, name, config_name, has_prefix):
    update_config(directory := write_bert(tmp_path / name), _name_or_path=config_name)
    tokenizer = load_backbone(str(directory), 16).tokenizer
    assert tokenizer("refund") == [2, *[1, 1] * has_prefix, VOCABULARY.index("refund"), 3]


def test_e5_is_recognized_by_hash_and_stored_runs_keep_their_tokens(tmp_path, monkeypatch):
    arch = str(write_bert(tmp_path / "encoder"))
    original = load_backbone(arch, 16)
    (tmp_path / "stored").write_bytes(original.serialize_weights())
    monkeypatch.setattr(catalog, "_E5_SMALL_HASH", get_revision(arch))
    current = load_backbone(arch, 16)
    assert current.tokenizer.prefix_length == 3 and current.cache_key != original.cache_key
    assert load_backbone(arch, 16, current.identity).identity == current.identity
    for stored in (
        Backbone.load_file(tmp_path / "stored"),
        load_backbone(arch, 16, original.identity),
    ):
        assert (stored.identity, stored.tokenizer.prefix_length) == (original.identity, 1)


def test_run_without_the_prefix_can_be_repeated(text_job, tmp_path, monkeypatch):
    original = fixmatch_boss.train(train_dir=tmp_path, **text_job.flags)
    monkeypatch.setattr(catalog, "_E5_SMALL_HASH", get_revision(str(text_job.arch)))
    repeated = fixmatch_boss.train(train_dir=tmp_path, **text_job.flags)
    assert repeated.config["backbone"] == original.config["backbone"]
    assert repeated.predictions.labels == original.predictions.labels


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("prefix, expected", [("", [2, 6, 6, 6, 3]), ("invoice", [2, 5, 6, 6, 3])])
def test_tokenizer_keeps_its_format_version(tmp_path, version, prefix, expected):
    """`tokenizers` 0.x loads only version 1.0."""
    path = write_bert(tmp_path) / "tokenizer.json"
    if version == "2.0":
        tokenizers.Tokenizer.from_file(str(path)).save(path)
    content = configure_tokenizer(path, 5, prefix)
    assert json.loads(content)["version"] == version
    assert Tokenizer(content, 5)("refund " * 9) == expected
