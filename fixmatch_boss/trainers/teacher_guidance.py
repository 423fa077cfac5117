"""Mixing a teacher's predictions into the pseudo-labels during the first `--guide` of a run."""

import dataclasses

import tensorflow as tf

from fixmatch_boss.config.settings import TrainerSettings
from fixmatch_boss.trainers.alignment import reweight_probabilities
from fixmatch_boss.trainers.interface import PseudoLabels, State

_TEACHER_SMOOTHING = 0.01  # added to its probabilities, so a confident network can override it
_PRIOR_TIME_CONSTANTS = 10  # of the estimated prior's moving average, per run
_PRIOR_SMOOTHING = 0.02  # the uniform fraction of the estimated prior, so no class reaches 0


def apply_teacher(
    guess: PseudoLabels, state: State, settings: TrainerSettings
) -> tuple[PseudoLabels, State]:
    """Return q ∝ network · teacher^exponent, and the next state.

    The exponent decays linearly from 1 to 0 over the fraction `settings.guide` of the run. After
    that, a prior estimated by the teacher tracks the network's pseudo-label proportions.

    After pretraining, the network's own exponent is 1 minus the teacher's. Its features are the
    teacher's, so a plain product would count them twice, and the new head's errors would persist.
    """
    class_count, steps = guess.probabilities.shape[1], settings.steps
    progress = tf.cast(guess.step.state["step"], tf.float32) / steps
    exponent = tf.maximum(1 - progress / settings.guide, 0)

    uniform_part = _PRIOR_SMOOTHING / class_count
    proportions = (1 - _PRIOR_SMOOTHING) * guess.mean(guess.one_hot) + uniform_part
    update_rate = min(1, _PRIOR_TIME_CONSTANTS / steps) * state["prior_is_estimate"]
    update_rate = tf.where(exponent > 0, 0.0, update_rate)
    state = state | {"prior": state["prior"] + update_rate * (proportions - state["prior"])}

    one_hot = tf.one_hot(tf.gather(state["guide_labels"], guess.indices), class_count)
    confidence = tf.gather(state["guide_confidence"], guess.indices)[:, None]
    teacher = one_hot * confidence + (1 - one_hot) * (1 - confidence) / (class_count - 1)
    factors = (teacher + _TEACHER_SMOOTHING) ** exponent
    probabilities = guess.probabilities
    if settings.pretrain_epochs:
        probabilities **= 1 - exponent
    probabilities = reweight_probabilities(probabilities, factors)
    return dataclasses.replace(guess, probabilities=probabilities), state
