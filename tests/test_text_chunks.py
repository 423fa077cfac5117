"""Embeddings of short and long texts in every runtime, on a tiny BERT with 24 positions."""

import json
import shutil

import keras
import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from conftest import ROOT
from safetensors.numpy import load_file
from scipy.special import ndtr, softmax
from text_fixtures import TOPICS, create_tickets, write_bert, write_text_dataset
from tokenizers import Tokenizer

import fixmatch_boss
from fixmatch_boss.pipelines.request import build_request
from libml.backbones import encoders
from libml.backbones.backbone import Backbone
from libml.backbones.hub import load_backbone
from libml.backbones.tensorflow_forward import convert_to_tensors, embed_batch
from libml.models.tensorflow_ops import TensorFlowOps

WORDS = " ".join(text for text, _ in create_tickets(9, 0)).split()
# A chunk holds 22 words, or 20 after E5's prefix.
TEXTS = [" ".join(WORDS[:count]) for count in (0, 1, 6, 7, 19, 20, 21, 22, 23, 40, 44, 45, 62, 150)]


def compute_reference_embedding(weights, ids):
    """The textbook's formulas, on the publisher's own tensors."""

    def apply_layer(x, name):
        weight, bias = weights[f"bert.{name}.weight"], weights[f"bert.{name}.bias"]
        if weight.ndim == 2:
            return x @ weight.T + bias
        return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * weight + bias

    tables = (
        weights[f"bert.embeddings.{k}_embeddings.weight"]
        for k in ("word", "position", "token_type")
    )
    x = apply_layer(
        next(tables)[ids] + next(tables)[: len(ids)] + next(tables)[0], "embeddings.LayerNorm"
    )
    for block in ("encoder.layer.0.", "encoder.layer.1."):
        parts = (
            apply_layer(x, f"{block}attention.self.{part}") for part in ("query", "key", "value")
        )
        heads = zip(*(np.hsplit(part, 2) for part in parts), strict=True)
        mixed = np.hstack([softmax(q @ k.T / 4, axis=1) @ v for q, k, v in heads])
        x = apply_layer(
            x + apply_layer(mixed, block + "attention.output.dense"),
            block + "attention.output.LayerNorm",
        )
        wide = apply_layer(x, block + "intermediate.dense")
        x = apply_layer(
            x + apply_layer(wide * ndtr(wide), block + "output.dense"), block + "output.LayerNorm"
        )
    return x.mean(axis=0) / np.linalg.norm(x.mean(axis=0))


def embed_texts(backbone, cache_dir):
    encoder = encoders.create_encoder(backbone, cache_dir)
    encoder.prepare_runtime()
    return encoder(TEXTS)


@pytest.mark.parametrize("max_tokens", [16, 64])
def test_every_runtime_averages_the_chunks(text_job, tmp_path, monkeypatch, max_tokens):
    backbone = load_backbone(str(text_job.arch), max_tokens)
    weights, expected = load_file(text_job.arch / "model.safetensors"), []
    for start_id, *content, end_id in map(backbone.tokenizer, TEXTS):
        chunks = [[start_id, *content[n : n + 22], end_id] for n in range(0, len(content) or 1, 22)]
        total = sum(len(ids) * compute_reference_embedding(weights, ids) for ids in chunks)
        expected.append(total / np.linalg.norm(total))
    quantized = embed_texts(backbone.quantize_int8(tmp_path), tmp_path)
    np.testing.assert_allclose(quantized[:, :32], expected, atol=0.02)
    np.testing.assert_allclose(embed_texts(backbone, tmp_path)[:, :32], expected, atol=1e-5)
    monkeypatch.setattr(encoders, "list_gpu_names", lambda: ["GPU"])
    np.testing.assert_allclose(embed_texts(backbone, tmp_path)[:, :32], expected, atol=1e-5)


@pytest.mark.parametrize("name, pooling_mode", [("e5-small", "mean"), ("encoder", "cls")])
def test_a_padded_batch_gives_the_embeddings_of_the_encoder(tmp_path, name, pooling_mode):
    (pooling_directory := write_bert(tmp_path / name) / "1_Pooling").mkdir()
    (pooling_directory / "config.json").write_text(json.dumps({"pooling_mode": pooling_mode}))
    (tmp_path / "stored").write_bytes(load_backbone(str(tmp_path / name), 64).serialize_weights())
    backbone = Backbone.load_file(tmp_path / "stored")
    weights = convert_to_tensors(backbone.read_weights())
    token_ids, expected = backbone.tokenizer.encode_padded(TEXTS), embed_texts(backbone, tmp_path)
    for xla in (False, True):
        actual = embed_batch(TensorFlowOps(), backbone.tower, weights, token_ids, xla)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_predict_and_the_exports_read_beyond_the_first_chunk(text_run, tmp_path):
    texts = [f"{'my the please help is ' * 5}{f'{words} ' * 20}" for words in TOPICS.values()]
    predictions = text_run.predict(texts := [*texts, "refund"])
    assert predictions.labels == [*TOPICS, "billing"]
    for export_format in ("litert", "onnx", "keras"):
        text_run.export(tmp_path / f"model.{export_format}", export_format)
    tokenizer = Tokenizer.from_file(str(tmp_path / "model.onnx.tokenizer.json")).compile()
    run_litert = Interpreter(str(tmp_path / "model.litert")).get_signature_runner()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    keras_model = keras.saving.load_model(tmp_path / "model.keras")
    for text, expected in zip(texts, predictions.probabilities, strict=True):
        input_ids = np.array([tokenizer.encode(text).ids], np.int32)
        for actual in (
            run_litert(input_ids=input_ids)["probabilities"],
            session.run(None, {"input_ids": input_ids})[0],
            keras_model(input_ids),
        ):
            np.testing.assert_allclose(actual[0], expected, atol=0.03)


def test_each_token_limit_has_its_own_cache_key(text_job):
    backbones = [load_backbone(str(text_job.arch), max_tokens) for max_tokens in (16, 24, 48, 64)]
    assert len({backbone.cache_key for backbone in backbones}) == len(backbones)


def test_a_round_from_a_stored_run_keeps_its_token_limit(tmp_path, monkeypatch):
    write_text_dataset(tmp_path, 6), write_bert(tmp_path / "bert")
    parent = shutil.copytree(ROOT / "tests/stored/v3/texts", tmp_path / "parent")
    monkeypatch.chdir(tmp_path)
    stored_identity = fixmatch_boss.load(parent).config["backbone"]
    run = fixmatch_boss.train(from_run=parent, seed=2, train_dir="same")
    assert (run.settings.max_tokens, run.config["backbone"]) == (256, stored_identity)
    run = fixmatch_boss.train(from_run=parent, max_tokens=64, train_dir="longer")
    assert run.config["backbone"].endswith("of 64 tokens, in chunks of 24")


def test_finetuning_reads_one_chunk_by_default(text_job, text_run, tmp_path):
    assert text_run.settings.max_tokens == 2048
    fixmatch_boss.train(**text_job.flags, max_tokens=2048, train_dir=tmp_path)  # as a project does
    for flags in (text_job.flags, {"from_run": text_run.directory}, {"from_run": tmp_path}):
        assert build_request(flags | {"finetune": "1"}).settings.max_tokens == 256


def test_lone_text_has_the_same_embedding_on_one_core_and_on_several(text_job, tmp_path):
    backbone = load_backbone(str(text_job.arch), 16).quantize_int8(tmp_path)
    (encoder := encoders.LiteRTTokenEncoder(backbone, tmp_path)).prepare_runtime()
    token_ids = backbone.tokenizer.encode_padded(["my parcel is locked"])
    on_several_cores = encoder(token_ids)
    encoder._latency_pool.get()  # as if another request held it
    np.testing.assert_array_equal(encoder(token_ids), on_several_cores)
