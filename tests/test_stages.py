"""A run of several stages."""

import numpy as np
from data_fixtures import build_tiny_trainer

from fixmatch_boss.pipelines.stages import Stage, run_stages
from fixmatch_boss.trainers.loop import ExecutionConfig


def test_a_stage_starts_from_the_previous_features_and_resumes_from_its_own_checkpoint(tmp_path):
    settings = {"method": "supervised", "uratio": None, "train_kimg": 0.02}
    first_trainer, second_trainer = (build_tiny_trainer(count, **settings) for count in (5, 3))
    head_size = 8 * 3 + 3
    fresh_head, previous_results = second_trainer.network.initial_weights[-head_size:], []

    def build_second_trainer(previous):
        previous_results.append(previous)
        return second_trainer

    stages = [
        Stage(lambda _: first_trainer, {}, "first"),
        Stage(build_second_trainer, {}, warm_start=True),
    ]
    result = run_stages(stages, ExecutionConfig(), list("abc"), tmp_path)
    first_state, start = previous_results[0].state, second_trainer.create_initial_state()
    feature_size = len(start["weights"]) - head_size
    expected = np.concatenate([first_state["average"][:feature_size], fresh_head])
    np.testing.assert_array_equal(start["weights"], expected)
    np.testing.assert_array_equal(start["statistics"], first_state["statistics"])
    assert np.any(result.state["weights"] != start["weights"])

    (tmp_path / "checkpoints/latest.npz").unlink()
    resumed = run_stages(stages, ExecutionConfig(), list("abc"), tmp_path)
    assert previous_results[1].seconds == previous_results[0].seconds
    np.testing.assert_array_equal(resumed.state["weights"], result.state["weights"])
