"""Fine-tuning on cached activations, and the frozen run's offer of it."""

import dataclasses
import json
import shlex

import numpy as np
import pytest
import tensorflow as tf
from data_fixtures import format_flags
from image_fixtures import write_siglip
from interruption import assert_run_resumes_exactly

import fixmatch_boss
from fixmatch_boss.config.resolution import resolve_settings, restore_settings
from fixmatch_boss.config.settings import METHODS
from fixmatch_boss.pipelines import finetuning_offer
from fixmatch_boss.pipelines.cached_finetuning import (
    average_with_frozen,
    build_cached_trainer,
    sample_splits,
)
from fixmatch_boss.pipelines.finetuning_offer import estimate_finetuning_offer
from libml.backbones import activations, encoders
from libml.backbones.activations import (
    create_activation_encoder,
    dequantize_activations,
    plan_cache,
    quantize_activations,
)
from libml.backbones.backbone import Backbone
from libml.backbones.hub import load_backbone
from libml.backbones.trainable import TrainableLastBlocks
from libml.backbones.transformer import TransformerShape
from libml.backbones.vision import VisionTower
from libml.data.array_datasets import ArrayDataset, DataSplits, LabeledDataset
from libml.data.batches import BatchSampler
from libml.errors import UserError
from libml.modalities.image.cached_views import CachedViews
from libml.modalities.image.modality import IMAGE_MODALITY
from libml.models.cosine_head import CosineHead
from libml.models.ops import NUMPY

SHORT_RUN = {"finetune": 1, "train_kimg": 0.02, "batch": 4, "uratio": 2}
SMALL_TOWER = VisionTower(TransformerShape(384, 6, 12, 1e-6, False), 224, 14, (), (), (6, 9), True)


def create_splits(items, labels):
    dataset = ArrayDataset.from_array(items)
    labeled = LabeledDataset(dataset.select(slice(len(labels))), labels)
    return DataSplits(IMAGE_MODALITY, list("abc"), labeled, dataset, {"test": labeled}, {})


@pytest.mark.parametrize("family", ["dinov2", "siglip"])
@pytest.mark.parametrize("has_gpu", [False, True])
def test_cached_activations_give_the_whole_backbones_output(
    family, has_gpu, job, tmp_path, monkeypatch
):
    monkeypatch.setattr(encoders, "list_gpu_names", lambda: ["mock"] * has_gpu)
    arch = job.pretrained["arch"] if family == "dinov2" else write_siglip(tmp_path / "siglip")
    backbone = load_backbone(str(arch), 28)
    tower, weights = backbone.tower, backbone.read_weights()
    pixels = np.random.default_rng(0).integers(0, 256, (3, 28, 28, 3), np.uint8)
    encoder = create_activation_encoder(backbone, 3, tmp_path)
    encoder.prepare_runtime()
    cached = quantize_activations(encoder(pixels))
    assert cached.dtype == np.int8 and cached.shape == (3, tower.max_token_count, 17)
    output = tower.complete_embeddings(NUMPY, weights, dequantize_activations(NUMPY, cached), 3)
    expected = tower.compute_embeddings(NUMPY, weights, pixels.astype("f"))
    np.testing.assert_allclose(output[:, :16], expected[:, :16], atol=0.02 * np.abs(expected).max())


def test_quantization_scales_each_token_separately():
    tokens = np.random.default_rng(0).normal(size=(4, 64)) * np.array([[0], [0.01], [1], [1e4]])
    errors = np.abs(dequantize_activations(NUMPY, quantize_activations(tokens)) - tokens)
    assert (errors.max(axis=1) <= np.abs(tokens).max(axis=1) / 200).all()


@pytest.mark.parametrize("label_count", [2, 215, 50_000])
@pytest.mark.parametrize("strong_view_count", [1, 16])
def test_cache_stays_within_its_budget(label_count, strong_view_count):
    layout = plan_cache(SMALL_TOWER, label_count, 10**6, 10**4, strong_view_count)
    assert 0.99 < layout.byte_count / activations.MAX_CACHE_BYTES <= 1
    assert layout.labeled_view_count >= 2 and layout.pool_count >= 75
    assert layout.labeled_count >= min(label_count, 500)


def test_sample_keeps_rare_classes_and_leaves_labeled_items_out_of_the_pool():
    labels = np.repeat([0, 1, 2], [2000, 2, 1])
    splits = create_splits(np.zeros((2100, 1)), labels)
    splits = dataclasses.replace(splits, labeled_in_pool=dict(enumerate(labels)))
    settings = resolve_settings({"finetune": 1}, own_data=True)
    sample, layout = sample_splits(settings, SMALL_TOWER, splits, np.arange(2050))
    assert np.bincount(sample.labeled.labels).tolist() == [layout.labeled_count - 3, 2, 1]
    assert sorted(sample.pool.rows) == list(range(2003, 2050))
    assert len(sample.held_out["test"]) == layout.held_out_count < 300


def test_weak_view_is_unaugmented_and_tokens_follow_the_step():
    view_indices, token_indices = np.indices((3, 17), np.int8)
    items = np.stack([view_indices, token_indices], axis=-1)[None].repeat(32, axis=0)
    splits = create_splits(items, np.arange(32) % 3)
    batch = BatchSampler(splits.labeled, splits.pool, 32, 32, 0).get_batch(0)
    views = CachedViews((32, 32), seed=1, has_class_token=True)
    first, repeated, second = (
        np.stack([view.images for view in views.augment_batch(tf.constant(step), None, batch)])
        for step in (0, 0, 1)
    )
    assert [set(view[..., 0].ravel()) for view in first] == [{0, 1, 2}, {0}, {1, 2}]
    tokens = first[..., 1].reshape(96, -1)
    assert not tokens[:, 0].any() and {len(set(row)) for row in tokens} == {5}
    assert np.array_equal(first, repeated) and not np.array_equal(first, second)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_the_last_block_only(job, method):
    settings = resolve_settings({"finetune": 1, "method": method}, own_data=True)
    backbone, generator = load_backbone(str(job.pretrained["arch"]), 28), np.random.default_rng(0)
    head = CosineHead(np.eye(16), np.zeros(16), generator.normal(0, 9, (16, 3)), np.zeros(3))
    network, xla = TrainableLastBlocks([backbone], 1, head, 1), method == "boss"
    splits = create_splits(
        quantize_activations(generator.normal(size=(20, 3, 17, 16))), np.arange(3)
    )
    teacher = generator.dirichlet(np.ones(3), 20)
    trainer = build_cached_trainer(
        settings, network, backbone.tower, splits, np.ones(3) / 3, teacher, xla
    )
    step = trainer.compiled_step if xla else trainer.step
    state, _ = step(trainer.create_initial_state(), trainer.batches.get_batch(0), trainer.phase(0))
    old, new = (
        network.extract_models(weights)[0][0].read_weights()
        for weights in (network.initial_weights, state["weights"])
    )
    assert {name[:2] for name in old if not np.array_equal(old[name], new[name])} == {"3."}


def test_average_keeps_the_frozen_label_where_the_tuned_classifier_is_less_confident():
    frozen_embeddings = np.random.default_rng(0).normal(size=(500, 2))
    rotation = np.array([[0.0, 1], [-1, 0]])
    tuned_embeddings = frozen_embeddings @ rotation

    def create_classifier(projection, kernel):
        return CosineHead(projection, np.zeros(2), np.array(kernel, float), np.zeros(2))

    frozen = create_classifier(np.eye(2), [[2, -2], [0, 0]])  # the sign of column 0
    overconfident = create_classifier(rotation.T, [[0, 0], [50, -50]])  # the sign of column 1
    average = average_with_frozen(overconfident, frozen, frozen_embeddings, tuned_embeddings)
    labels = average.compute_logits(average.compute_features(tuned_embeddings)).argmax(axis=1)
    assert np.mean(labels == (frozen_embeddings.sum(axis=1) < 0)) > 0.97


@pytest.mark.usefixtures("run_eagerly")
def test_resumed_run_trains_the_first_of_two_backbones(job, tmp_path, cli):
    siglip = write_siglip(tmp_path / "siglip")
    flags = job.images | job.pretrained | {"arch": f"{job.pretrained['arch']}+{siglip}"}
    arguments = format_flags(**flags | SHORT_RUN, augment="gentle")
    assert_run_resumes_exactly(cli, arguments, tmp_path)
    run = fixmatch_boss.load(tmp_path / "resumed")
    assert run.accuracy == run.result["frozen_accuracy"] == 1
    assert run.result["median_accuracy"] is not None and "finetuning_seconds" not in run.result
    stored = [
        Backbone.load_file(path).identity for path in sorted(run.directory.glob("backbone-*"))
    ]
    published = [load_backbone(str(x), 28).identity for x in (job.pretrained["arch"], siglip)]
    assert stored[0] != published[0] and stored[1] == published[1]


@pytest.mark.usefixtures("run_eagerly")
def test_supervised_fine_tuning_needs_no_pool(job, tmp_path):
    flags = job.pretrained | {"labeled": job.images["labeled"], "test": job.images["test"]}
    run = fixmatch_boss.train(
        **flags, finetune=1, method="supervised", train_kimg=0.02, train_dir=tmp_path
    )
    assert run.accuracy == 1


@pytest.mark.parametrize(
    "flags", [{"finetune": "all"}, {"augment": "cta"}, {"start": "fresh"}, {"modality": "text"}]
)
def test_views_are_cached_only_where_they_can_be(flags):
    flags = {"finetune": 2} | flags
    assert resolve_settings(flags, own_data=True).views is None
    for name in ("views", "guide"):
        with pytest.raises(UserError, match=f"--{name} has no effect"):
            resolve_settings(flags | {name: 1}, own_data=True)


def test_stored_settings_without_views_keep_the_online_trainer():
    stored = resolve_settings({"finetune": 2, "views": 0}, own_data=True).to_dict()
    del stored["views"]
    assert restore_settings(stored).to_dict() == stored
    assert (stored["lr"], stored["train_kimg"], stored["schedule"]) == (2e-4, 2, "cosine")


def test_offer_needs_a_low_estimate_labels_and_a_pool():
    settings = resolve_settings({}, own_data=True)

    def estimate_seconds(accuracy=0.7, label_count=20, pool_size=300):
        return estimate_finetuning_offer(settings, [SMALL_TOWER], accuracy, label_count, pool_size)

    assert 0 < estimate_seconds() < estimate_seconds(pool_size=30_000)
    assert {estimate_seconds(0.95), estimate_seconds(0.7, 0), estimate_seconds(0.7, 9, 9)} == {None}


def test_offered_command_fine_tunes_the_run(job, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(finetuning_offer, "_MAX_EXPECTED_ACCURACY", 1)
    output = cli(*format_flags(**job.images | job.pretrained, train_dir=tmp_path / "frozen")).stdout
    assert json.loads((tmp_path / "frozen/result.json").read_text())["finetuning_seconds"] > 0
    assert "It takes about" in output
    (command,) = (line for line in output.splitlines() if "--finetune=1" in line)
    process = cli(*shlex.split(command)[1:], "--train_kimg=0.01", f"--train_dir={tmp_path}/tuned")
    assert "Before fine-tuning" in process.stdout, process.stderr
