import math

import numpy as np
import pytest
import tensorflow as tf
from data_fixtures import build_tiny_trainer, freeze_views


@pytest.mark.usefixtures("enable_compilation")  # XLA draws other random numbers than TensorFlow
@pytest.mark.parametrize(
    "settings",
    [
        {"arch": "resnet", "augment": "cta", "weak_pass": "joint", "scales": 1},
        {"arch": "shake", "augment": "rand", "weak_pass": "separate"},
    ],
)
def test_the_step_gives_the_same_result_with_and_without_xla(settings):
    results, first_trainer = [], build_tiny_trainer(**settings)
    views = (first_trainer if settings["augment"] == "cta" else freeze_views(first_trainer)).views
    for xla in (True, False):
        trainer = build_tiny_trainer(xla=xla, confidence=0.3, **settings)
        trainer.views = views
        state, batch = trainer.create_initial_state(), trainer.batches.get_batch(0)
        results.append(trainer.compiled_step(state, batch))
        if xla:
            inputs = state, tf.nest.map_structure(tf.constant, batch), None
            program = trainer.compiled_step.experimental_get_compiler_ir(*inputs)("stablehlo")
            assert "stablehlo.convolution" in program
    for compiled, uncompiled in zip(*map(tf.nest.flatten, results), strict=True):
        np.testing.assert_allclose(compiled, uncompiled, atol=2e-3)


def test_the_update_is_nesterov_with_l2_on_kernels_and_a_cosine_rate():
    trainer = build_tiny_trainer(method="supervised", uratio=None, lr=0.1, wd=0.01, mom=0.9)
    state = trainer.create_initial_state() | {"step": tf.constant(7)}
    state["momentum"] += 0.5
    batch, weights = trainer.batches.get_batch(7), state["weights"]
    view = trainer.views.augment_batch(state["step"], state["rates"], batch)[0]
    with tf.GradientTape() as tape:
        tape.watch(weights)
        logits = trainer.network.forward_train(weights, *view)[0]
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch.labels, logits))
    is_kernel = trainer.network.is_kernel
    assert len(weights) - tf.reduce_sum(is_kernel) == 2 * 4 + 2 * 8 + 3  # two norms and the bias
    gradient = tape.gradient(loss, weights) + 0.01 * is_kernel * weights
    rate = 0.1 * math.cos(7 * math.pi / 16 * 7 / trainer.settings.steps)
    expected = weights - rate * (gradient + 0.9 * (0.9 * 0.5 + gradient))
    np.testing.assert_allclose(
        trainer.compiled_step(state, batch)[0]["weights"], expected, atol=1e-6
    )


def test_the_averages_warm_up_in_a_long_run_and_include_the_statistics():
    trainer = build_tiny_trainer(method="supervised", uratio=None, train_kimg=32768)
    state = start = trainer.create_initial_state()
    for step in range(30):
        state, _ = trainer.compiled_step(state, trainer.batches.get_batch(step))
    distance = tf.norm(state["weights"] - start["weights"])
    assert tf.norm(state["average"] - state["weights"]) < 0.3 * distance
    view = trainer.views.augment_batch(
        state["step"], state["rates"], trainer.batches.get_batch(30)
    )[0]
    latest = trainer.forward(state, view)[1]
    assert tf.norm(state["statistics"] - latest) < 0.3 * tf.norm(start["statistics"] - latest)


@pytest.mark.usefixtures("run_eagerly")
def test_the_separate_pass_takes_its_statistics_from_the_weak_views():
    trainer = build_tiny_trainer(weak_pass="separate")
    state, batch = trainer.create_initial_state(), trainer.batches.get_batch(0)
    weak = trainer.views.augment_batch(state["step"], state["rates"], batch)[1]
    after = trainer.compiled_step(state, batch)[0]
    np.testing.assert_allclose(after["statistics"], trainer.forward(state, weak)[1], atol=1e-5)
    np.testing.assert_allclose(after["average"], after["weights"], atol=1e-6)  # fully warmed up


def test_dropping_rejected_views_keeps_every_accepted_one():
    trainer = build_tiny_trainer()
    for accepted in (0, 1, 7, 19, 20):
        weights = np.random.default_rng(0).permutation(np.arange(20) < accepted).astype("f")
        rows = trainer._select_accepted_rows(tf.constant(weights)).numpy()
        assert weights[rows].sum() == accepted and len(rows) <= accepted + 3


@pytest.mark.usefixtures("run_eagerly")
def test_augmentation_is_independent_of_the_replica():
    trainer = build_tiny_trainer(augment="cta")
    state = trainer.create_initial_state()

    def create_views(*replica_arguments):
        return trainer.views.augment_batch(
            tf.constant(3), state["rates"], trainer.batches.get_batch(3, *replica_arguments)
        )

    for global_view, first, second in zip(
        create_views(), create_views(0, 2), create_views(1, 2), strict=True
    ):
        np.testing.assert_array_equal(
            global_view.images, tf.concat([first.images, second.images], 0)
        )


def test_only_ctaugment_probes_without_the_final_cutout():
    trainer = build_tiny_trainer(augment="cta", cutout=1)
    state, batch = trainer.create_initial_state(), trainer.batches.get_batch(0)
    augment_probe, gray_fractions = trainer.views.augment_probe.python_function, []

    def record_probe(*arguments, **options):
        probe = augment_probe(*arguments, **options)
        gray_fractions.append(np.mean(probe[0].images == 127))
        return probe

    trainer.views.augment_probe = record_probe
    trainer._update_bin_weights(state, batch)
    record_probe(state["step"], batch.labeled)  # as Dash calls it
    assert gray_fractions[0] < 0.1 and gray_fractions[1] > 0.25


def test_the_linear_schedule_warms_up_and_decays_to_zero():
    trainer = build_tiny_trainer(schedule="linear", lr=1, batch=1, train_kimg=200 / 1024)
    rates = [float(trainer.compute_learning_rate(step)) for step in (0, 9, 105, 199)]
    np.testing.assert_allclose(rates, [0.1, 1, 0.5, 1 / 190], 1e-4)
