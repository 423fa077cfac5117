"""Self-supervised pretraining: its loss, views and optimizer, and its stage in a run."""

import logging

import numpy as np
import pytest
import tensorflow as tf
from data_fixtures import TINY_SETTINGS, build_tiny_trainer, freeze_views, make_random_images
from interruption import interrupt_at_step, load_checkpoint_state
from scipy.special import logsumexp

import fixmatch_boss
from fixmatch_boss import UserError
from fixmatch_boss.config.resolution import resolve_settings, restore_settings
from fixmatch_boss.pipelines import monitor
from fixmatch_boss.runs.directory import read_history
from fixmatch_boss.trainers import simclr
from fixmatch_boss.trainers.assembly import build_pretraining_trainer
from fixmatch_boss.trainers.interface import PseudoLabels, Step
from fixmatch_boss.trainers.loop import ExecutionConfig, run_training_loop
from fixmatch_boss.trainers.teacher_predictions import TeacherPredictions
from libml.augment import contrastive
from libml.data.array_datasets import ArrayDataset
from libml.models.optimizers import Adam, Muon

SETTINGS = TINY_SETTINGS | {"pretrain_epochs": 3, "pretrain_batch": 16, "train_kimg": 0.03}
SETTINGS |= {"augment": "gentle"}  # the policy that is quickest to trace
IMAGES = make_random_images(40, 8, 3)[0]


def build_simclr_trainer(xla=False, images=IMAGES, **overrides):
    settings = resolve_settings(SETTINGS | overrides)
    return build_pretraining_trainer(settings, ArrayDataset.from_array(images), xla)


def train_run(directory, labeled_rows=(0, 1, 2), **overrides):
    labeled = list(IMAGES[list(labeled_rows)]), list("abc")
    paths = {"train_dir": directory / "run", "cache_dir": directory / "cache"}
    data = {"labeled": labeled, "unlabeled": list(IMAGES), "test": labeled}
    return fixmatch_boss.train(**SETTINGS | paths | data | overrides)


def test_the_loss_matches_the_formula():
    pairs = np.random.default_rng(0).normal(size=(5, 2, 4))
    pairs /= np.linalg.norm(pairs, axis=2, keepdims=True)
    views = pairs.reshape(10, 4)
    logits = views @ views.T / simclr.TEMPERATURE
    losses = [logsumexp(np.delete(row, i)) - row[i ^ 1] for i, row in enumerate(logits)]
    assert float(simclr.compute_contrastive_loss(tf.constant(pairs))) == pytest.approx(
        np.mean(losses)
    )


def test_crops_match_tensorflow_and_a_negative_width_flips():
    def crop_images(*box):
        return contrastive.crop_and_resize(IMAGES[:2], *(tf.fill([2], x) for x in box), 4).numpy()

    np.testing.assert_allclose(crop_images(0.0, 0.0, 1.0, 1.0), tf.image.resize(IMAGES[:2], (4, 4)))
    np.testing.assert_allclose(crop_images(0.25, 1.0, 0.5, -0.5), IMAGES[:2, 2:6, :3:-1])


def test_a_third_of_a_turn_of_hue_permutes_the_channels():
    images = IMAGES[:2].astype(np.float32)
    shifted = contrastive.shift_hue(tf.constant(images), tf.constant(1 / 3))
    np.testing.assert_allclose(shifted, np.roll(images, 1, axis=-1), atol=1e-3)


@pytest.mark.parametrize("shape", [(3, 3, 2, 4), (3, 12)])
def test_muon_moves_a_kernel_along_its_polar_factor_and_the_head_by_adam(shape):
    size = np.prod(shape)
    gradient = tf.constant(np.random.default_rng(0).normal(size=size + 10), tf.float32)
    optimizer, weights = Muon([shape, (4, 2), (2,)], 0.0, 0.15), tf.zeros_like(gradient)
    state = {"weights": weights} | optimizer.create_initial_state(weights)
    update = -optimizer.apply_gradient(state, gradient, 1.0)["weights"].numpy()
    left, _, right = np.linalg.svd(np.reshape(gradient[:size], (-1, shape[-1])), False)
    rotated = left.T @ update[:size].reshape(-1, shape[-1]) @ right.T
    np.testing.assert_allclose(rotated, np.diag(np.diag(rotated)), atol=1e-4)
    np.testing.assert_allclose(np.diag(rotated), 1, atol=0.35)
    expected = -Adam(scale=0.15).apply_gradient(state, gradient, 1.0)["weights"]
    np.testing.assert_allclose(update[size:], expected[size:])


def test_pretraining_lowers_the_loss_with_the_data_on_the_host_or_the_device():
    flat_colors = np.broadcast_to(IMAGES[:, :1, :1], IMAGES.shape)  # crops of noise share nothing
    trainer = build_simclr_trainer(images=flat_colors, pretrain_epochs=20)
    host, device = (
        [
            float(metrics["loss"])
            for _, _, metrics in run_training_loop(
                trainer, trainer.create_initial_state(), execution
            )
        ]
        for execution in (ExecutionConfig(), ExecutionConfig(data_on_device=True))
    )
    assert host == device and len(host) == 20 * 40 / 16
    assert np.mean(host[-10:]) < np.mean(host[:5]) - 0.2


def test_the_step_is_the_same_under_xla():
    results = []
    for xla in (True, False):
        trainer = freeze_views(build_simclr_trainer(xla, arch="resnet10", scales=1))
        state, metrics = trainer.compiled_step(
            trainer.create_initial_state(), trainer.batches.get_batch(0)
        )
        results.append([metrics["loss"], state["mean"], state["statistics"]])
    for compiled, uncompiled in zip(*results, strict=True):
        np.testing.assert_allclose(compiled, uncompiled, atol=2e-3)


def test_the_pseudo_labels_pass_from_the_teacher_to_the_network():
    trainer = build_tiny_trainer(pretrain_epochs=1, guide=1)
    trainer.teacher = TeacherPredictions(np.full(40, 2), np.full(40, 0.9))
    probabilities, state = tf.constant([[0.9999, 5e-5, 5e-5]]), trainer.initial_method_state()
    labels = [
        np.argmax(
            trainer.weigh(PseudoLabels(probabilities, tf.range(1), tf.ones(1), step), state).targets
        )
        for step in (
            Step({"step": index}, *[None] * 5) for index in (0, trainer.settings.steps - 1)
        )
    ]
    assert labels == [2, 0]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("reference"))


def test_an_interrupted_pretraining_resumes_exactly(reference_run, tmp_path):
    with interrupt_at_step(3), pytest.raises(KeyboardInterrupt):
        train_run(tmp_path)
    assert load_checkpoint_state(tmp_path / "run/pretraining")["state/step"] == 2
    run = train_run(tmp_path)
    for stage in ("pretraining", ""):
        states = (load_checkpoint_state(r.directory / stage) for r in (run, reference_run))
        np.testing.assert_equal(*states)
    assert run.result["teacher_accuracy"] == reference_run.result["teacher_accuracy"]


def test_the_classifier_starts_from_weights_that_no_label_affects(reference_run, tmp_path):
    run = train_run(tmp_path, labeled_rows=(5, 9, 7), lr=1e-9)
    pretrained = load_checkpoint_state(run.directory / "pretraining")
    np.testing.assert_equal(
        pretrained, load_checkpoint_state(reference_run.directory / "pretraining")
    )
    assert read_history(run.directory / "pretraining")  # trained, not taken from a cache
    features = load_checkpoint_state(run.directory)["state/weights"][: -(512 * 3 + 3)]
    np.testing.assert_allclose(features, pretrained["state/average"][: len(features)], atol=1e-6)


@pytest.mark.usefixtures("run_eagerly")
def test_runs_on_one_pool_share_the_pretraining(reference_run, tmp_path):
    cache_dir = reference_run.directory.parent / "cache"
    run = train_run(tmp_path, labeled_rows=(5, 9, 7), cache_dir=cache_dir, self_train=1)
    for directory in (run.directory, run.directory / "first_round"):
        assert not read_history(directory / "pretraining")
        states = (
            load_checkpoint_state(d / "pretraining") for d in (directory, reference_run.directory)
        )
        np.testing.assert_equal(*states)


def test_flags_that_disable_pretraining_and_muon_keep_the_identity_of_a_run():
    settings = resolve_settings({}).to_dict()
    assert not settings.keys() & {"pretrain_epochs", "pretrain_batch", "optimizer"}
    assert resolve_settings({"pretrain_epochs": 0, "optimizer": "nesterov"}).to_dict() == settings
    assert restore_settings(settings).to_dict() == settings


@pytest.mark.parametrize(
    "overrides",
    [
        {"pretrain_batch": 8},
        {"optimizer": "muon", "mom": 0.5},
        {"method": "supervised", "pretrain_epochs": 1},
    ],
)
def test_a_flag_without_effect_is_refused(overrides):
    with pytest.raises(UserError, match=f"--{list(overrides)[-1]} has no effect"):
        resolve_settings(overrides)


def test_recipes_with_pretraining():
    cifar = {"dataset": "cifar10p.3@10-1"}
    assert resolve_settings(cifar).recipe == "boss_paper"
    assert resolve_settings(cifar | {"pretrain_epochs": 1}).recipe == "fast"
    for overrides, own_data in ((cifar, False), ({}, True)):
        settings = resolve_settings(overrides | {"recipe": "fast_gpu"}, own_data)
        assert (settings.arch, settings.filters, settings.optimizer) == ("resnet10", 64, "muon")
        assert settings.pretrain_epochs and settings.guide


def test_a_gpu_recipe_on_a_cpu_says_once_what_to_use_instead(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(monitor, "_SLOW_RUN_SECONDS", 0)
    monkeypatch.setattr(monitor, "log", logging.getLogger(__name__))
    trainer = build_simclr_trainer(recipe="fast_gpu", scales=1)
    monitor.Monitor(trainer, ExecutionConfig(), [], {}, tmp_path).run_training()
    (message,) = (message for message in caplog.messages if "sized for a GPU" in message)
    assert "needs about" in message and "--recipe=fast " in message
