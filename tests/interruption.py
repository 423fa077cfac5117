"""Interrupting a training run in this process, and resuming it."""

import contextlib

import numpy as np
import pytest

from fixmatch_boss.pipelines import monitor


@contextlib.contextmanager
def interrupt_at_step(step):
    """Raise KeyboardInterrupt after `step` is logged, before its checkpoint is saved."""

    def log_progress(self, history, remaining_seconds):
        if history.entries[-1]["step"] == step:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monitor.Monitor, "_log_progress", log_progress)
        yield


def load_checkpoint_state(run_directory):
    with np.load(run_directory / "checkpoints/latest.npz") as file:
        return {name: file[name] for name in file if name.startswith("state/")}


def assert_run_resumes_exactly(cli, arguments, directory):
    """Train `directory`/whole and, with an interruption, `directory`/resumed. Return the output."""
    whole = cli(*arguments, f"--train_dir={directory}/whole")
    with interrupt_at_step(4):
        interrupted = cli(*arguments, f"--train_dir={directory}/resumed")
    assert (whole.returncode, interrupted.returncode) == (0, 130)
    assert "Resuming at step 3" in cli(*interrupted.args).stdout
    np.testing.assert_equal(*(load_checkpoint_state(directory / x) for x in ("whole", "resumed")))
    return whole.stdout
