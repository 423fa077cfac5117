import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from data_fixtures import build_tiny_trainer, freeze_views

from fixmatch_boss.trainers.interface import PseudoLabels, Step
from fixmatch_boss.trainers.loop import ExecutionConfig, run_training_loop
from fixmatch_boss.trainers.threshold_network import compute_acceptance, compute_meta_gradient

Q = np.float32([[0.97, 0.02, 0.01], [0.96, 0.03, 0.01], [0.2, 0.7, 0.1], [0.01, 0.01, 0.98]])
P, LABELS = Q.max(axis=1), Q.argmax(axis=1)


def call_weigh(trainer, probabilities=Q, step=0, **state):
    step = Step({"step": tf.constant(step)}, None, trainer.phase(step), None, None, None)
    count = len(probabilities)
    guess = PseudoLabels(tf.constant(probabilities), tf.range(count), tf.ones(count), step)
    return trainer.weigh(guess, trainer.initial_method_state() | state)


def test_flexmatch_thresholds_follow_the_confident_counts():
    latest = tf.constant([3] * 4 + [0] * 24 + [1] * 12 + [3])
    verdict = call_weigh(build_tiny_trainer(method="flexmatch"), latest=latest)
    np.testing.assert_allclose(verdict.thresholds, [0.95, 0.95, 0.95 * 0.5 / 1.5, 0], atol=1e-6)
    assert verdict.state["latest"][:4].numpy().tolist() == [0, 0, 3, 2]


def test_freematch_thresholds_and_fairness():
    trainer = build_tiny_trainer(method="freematch")
    verdict = call_weigh(trainer)
    t, m, h = (0.9 / 3 + 0.1 * x for x in (P.mean(), Q.mean(0), np.bincount(LABELS) / 4))
    np.testing.assert_allclose(verdict.thresholds, (t * m / m.max())[LABELS], atol=1e-6)
    actual, strong = m / h, Q.sum(0) / np.bincount(LABELS)
    expected = 0.001 * np.sum(actual / actual.sum() * np.log(strong / strong.sum()))
    np.testing.assert_allclose(
        trainer.extra_loss(np.log(Q), tf.ones(4), verdict.state), expected, 1e-4
    )
    assert trainer.extra_loss(np.log(Q), tf.zeros(4), verdict.state) == 0


def test_softmatch_weights_fall_off_below_the_mean():
    trainer = build_tiny_trainer(method="softmatch")
    verdict = call_weigh(trainer, step=1, mean=tf.constant(0.9), variance=0.01)
    aligned = Q / (0.9 / 3 + 0.1 * Q.mean(0))
    p = (aligned / aligned.sum(1, keepdims=True)).max(1)
    mean, variance = 0.9 * 0.9 + 0.1 * p.mean(), 0.9 * 0.01 + 0.1 * p.var(ddof=1)
    expected = np.exp(-2 * np.minimum(p - mean, 0) ** 2 / variance)
    np.testing.assert_allclose(verdict.weights, expected, rtol=1e-3)


def test_dash_sharpens_until_its_bound_reaches_the_floor():
    trainer = build_tiny_trainer(
        method="dash", train_kimg=10240, batch=10
    )  # the paper's 2^20 steps
    early = call_weigh(trainer, step=2048 + 10240, rho=tf.constant(1.0))
    assert float(early.state["bound"]) == pytest.approx(1.0001 / 1.27)
    np.testing.assert_allclose(early.targets, Q**2 / (Q**2).sum(1, keepdims=True), atol=1e-6)
    late = call_weigh(trainer, step=10**6, rho=tf.constant(1.0))
    assert early.weights.numpy().all() and late.weights.numpy().tolist() == [1, 1, 0, 1]
    np.testing.assert_array_equal(late.targets, np.eye(3)[LABELS])


def test_boss_weighting_combines_with_another_rule():
    verdict = call_weigh(build_tiny_trainer(method="freematch", balance=3))
    np.testing.assert_allclose(verdict.weights, [2 / 3, 2 / 3, 4 / 3, 4 / 3], rtol=1e-5)


def test_balancing_has_no_effect_on_a_batch_that_matches_the_prior():
    trainer = build_tiny_trainer(class_prior="2,1,1", confidence=0.5, align=0)
    verdict = call_weigh(trainer)
    np.testing.assert_allclose([verdict.weights, verdict.thresholds], [[1] * 4, [0.5] * 4], 1e-5)


def test_boss_accumulates_counts_when_classes_outnumber_the_batch():
    probabilities = np.eye(40, dtype="f")[[0, 1]]
    previous_state = {"accepted": tf.constant([0.0] + [9.0] * 39)}
    running, exact = (
        call_weigh(
            build_tiny_trainer(40, align=0, count_window=window), probabilities, **previous_state
        ).weights
        for window in (10, 0)
    )
    assert running[0] > 5 * running[1] and exact[0] == exact[1]


def test_the_meta_gradient_agrees_with_nested_tapes_and_finite_differences():
    generator = np.random.default_rng(0)
    weights, strong, labeled = (tf.constant(generator.normal(size=s)) for s in (45, (8, 4), (6, 4)))
    confidence = tf.constant(generator.uniform(0.7, 0.9, 8))
    thresholds = confidence + generator.normal(0, 0.01, 8)

    def compute_losses(weights, x):
        hidden = x @ tf.reshape(weights[:20], [4, 5])
        hidden = tf.nn.batch_normalization(
            hidden, *tf.nn.moments(hidden, [0]), weights[20:25], weights[25:30], 1e-3
        )
        logs = tf.nn.log_softmax(tf.tanh(hidden) @ tf.reshape(weights[30:], [5, 3]))
        return -tf.gather(logs, np.arange(len(x)) % 3, batch_dims=1) / len(x)

    def compute_lookahead_loss(thresholds):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = tf.reduce_sum(
                compute_acceptance(confidence, thresholds) * compute_losses(weights, strong)
            )
        return tf.reduce_sum(compute_losses(weights - 0.3 * tape.gradient(loss, weights), labeled))

    actual = compute_meta_gradient(
        weights,
        0.3,
        compute_acceptance(confidence, thresholds),
        lambda weights: compute_losses(weights, strong),
        lambda weights: tf.reduce_sum(compute_losses(weights, labeled)),
    )
    with tf.GradientTape() as outer:
        outer.watch(thresholds)
        loss = compute_lookahead_loss(thresholds)
    np.testing.assert_allclose(actual, outer.gradient(loss, thresholds), rtol=1e-9)
    perturbations = 1e-6 * np.eye(8)
    differences = [
        compute_lookahead_loss(thresholds + n) - compute_lookahead_loss(thresholds - n)
        for n in perturbations
    ]
    np.testing.assert_allclose(actual, np.array(differences) / 2e-6, rtol=1e-5)
    assert np.abs(actual).min() > 1e-4


def test_meta_t_learns_every_kth_step_also_under_xla_and_in_calls_of_several_steps():
    trainer = freeze_views(
        build_tiny_trainer(method="meta_t", meta_period=3, train_kimg=0.065, scales=1, xla=True)
    )
    start, engine = trainer.create_initial_state(), ExecutionConfig(xla=True)
    *_, (_, single_step_state, _) = run_training_loop(trainer, start, engine)
    calls = list(
        run_training_loop(trainer, start, dataclasses.replace(engine, steps_per_call=3), period=4)
    )
    assert [process for process, _, _ in calls] == [3, 4, 7]
    tf.nest.map_structure(np.testing.assert_array_equal, calls[-1][1], single_step_state)
    before, after = start["method"]["network"], single_step_state["method"]["network"]
    assert after["updates"] == 3 and np.abs(after["weights"] - before["weights"]).max() > 0
