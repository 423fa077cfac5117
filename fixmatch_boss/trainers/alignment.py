"""Distribution alignment: a per-class logit bias that moves the predictions toward the prior."""

import dataclasses

import tensorflow as tf

from fixmatch_boss.config.settings import TrainerSettings
from fixmatch_boss.trainers.interface import PseudoLabels, State


def align_distribution(
    guess: PseudoLabels, state: State, prior: tf.Tensor, settings: TrainerSettings
) -> tuple[PseudoLabels, State]:
    """Apply `state["bias"]` to the predictions, then update it.

    The update is bias += align·C·(prior − mean q), centered and clipped to ±`align_limit`.
    `prior` and the bias have shape (C,).
    """
    bias = state["bias"]
    probabilities = reweight_probabilities(guess.probabilities, tf.exp(bias))
    guess = dataclasses.replace(guess, probabilities=probabilities)
    bias += settings.align * bias.shape[0] * (prior - guess.mean(probabilities))
    limit = settings.align_limit
    return guess, state | {"bias": tf.clip_by_value(bias - tf.reduce_mean(bias), -limit, limit)}


def reweight_probabilities(probabilities: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Multiply `probabilities` (N, C) by `factors`, (C,) or (N, C), and renormalize each row."""
    scaled = probabilities * factors
    return scaled / tf.reduce_sum(scaled, axis=1, keepdims=True)
