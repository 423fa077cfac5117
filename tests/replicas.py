"""Takes three steps of every method on a strategy."""

import numpy as np

from libml.distributed.runtime import start_tensorflow

METHODS = {
    "boss": {"confidence": 0.36, "delta": 0.05, "augment": "cta"},
    "fixmatch": {"confidence": 0.36},
    "flexmatch": {"confidence": 0.36},
    "freematch": {},
    "softmatch": {"balance": 3},
    "dash": {},
    "meta_t": {},
    "supervised": dict.fromkeys(("uratio", "augment", "weak_pass")),
}
# Workers differ from local replicas only in the collectives, all of which these two use.
MULTI_WORKER_METHODS = "boss", "meta_t"


def compute_states(strategy_name):
    start_tensorflow(strategy_name)
    from data_fixtures import build_tiny_trainer

    from fixmatch_boss.trainers.checkpoints import flatten_state
    from fixmatch_boss.trainers.loop import ExecutionConfig, run_training_loop
    from fixmatch_boss.trainers.teacher_predictions import TeacherPredictions
    from libml.distributed.cluster import connect_cluster

    arrays, views = {}, None
    for method in MULTI_WORKER_METHODS if strategy_name == "multi_worker" else METHODS:
        # 5 + 15 images do not divide by two, so the replicas pad.
        settings = {"batch": 5, "uratio": 3, "train_kimg": 0.014, "scales": 1}
        settings |= {"augment": "gentle", "weak_pass": "joint"}
        trainer = build_tiny_trainer(method=method, **settings | METHODS[method])
        if method not in ("boss", "supervised"):  # traced once, to save time
            trainer.views = views = views or trainer.views
        if method == "boss":
            trainer.teacher = TeacherPredictions(
                np.arange(40) % 3, np.full(40, 0.6), np.array([0.5, 0.3, 0.2])
            )
        trainer.forward = freeze_batch_norm(trainer.network)
        *_, (_, state, metrics) = run_training_loop(
            trainer, trainer.create_initial_state(), ExecutionConfig(connect_cluster(strategy_name))
        )
        arrays |= flatten_state({method: state | metrics})
    return arrays | flatten_state({"simclr": compute_pretraining_state(strategy_name)})


def compute_pretraining_state(strategy_name):
    """Take three steps of 15 images, with the data on the device, and a linear optimizer."""
    from data_fixtures import TINY_SETTINGS, make_random_images

    from fixmatch_boss.config.resolution import resolve_settings
    from fixmatch_boss.trainers.assembly import build_pretraining_trainer
    from fixmatch_boss.trainers.loop import ExecutionConfig, run_training_loop
    from libml.data.array_datasets import ArrayDataset
    from libml.distributed.cluster import connect_cluster
    from libml.models.optimizers import Nesterov

    overrides = {"pretrain_epochs": 1, "pretrain_batch": 15, "scales": 1}
    pool = ArrayDataset.from_array(make_random_images(40, 8, 3)[0])
    trainer = build_pretraining_trainer(resolve_settings(TINY_SETTINGS | overrides), pool)
    trainer.forward = freeze_batch_norm(trainer.network)
    trainer.optimizer = Nesterov(0.9, 0.0)  # Muon would hide an error in the gradient's scale
    execution = ExecutionConfig(connect_cluster(strategy_name), data_on_device=True)
    *_, (_, state, metrics) = run_training_loop(trainer, trainer.create_initial_state(), execution)
    return state | metrics


def freeze_batch_norm(network):
    statistics = network.initial_statistics
    return lambda state, view: (
        network.forward_inference(state["weights"], statistics, view.images),
        statistics + 0,
    )


def save_states(strategy_name, path):
    np.savez(path, **compute_states(strategy_name))
