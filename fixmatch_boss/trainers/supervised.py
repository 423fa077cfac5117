"""The supervised baseline, which ignores the unlabeled pool."""

import tensorflow as tf

from fixmatch_boss.trainers.base import StepLoss, Trainer
from fixmatch_boss.trainers.interface import Step


class Supervised(Trainer):
    """Cross-entropy on weak views of the labeled batch."""

    def compute_loss(self, step: Step, tape: tf.GradientTape) -> StepLoss:
        logits, statistics = self.forward(step.state, step.labeled)
        return StepLoss(self.compute_labeled_loss(logits, step.batch), statistics, {}, {})
