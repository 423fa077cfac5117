"""The GPU and cluster failure modes that a CPU can reproduce."""

import errno
import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from conftest import ROOT
from data_fixtures import TINY_SETTINGS, build_tiny_trainer, format_flags, freeze_views
from tensorflow.python.framework import config as tf_config

from fixmatch_boss import UserError
from fixmatch_boss.pipelines.monitor import Monitor
from fixmatch_boss.trainers.loop import ExecutionConfig
from libml.distributed import runtime
from libml.distributed.cluster import _create_resolver
from libml.distributed.workers import Workers
from libml.io import files
from libml.models import architectures

LOCK_HOLDER_SCRIPT = """
import errno, fcntl, socket, sys, time
from pathlib import Path
def flock(*_): raise OSError(errno.ENOSYS, "no flock")
fcntl.flock, socket.gethostname = flock, lambda: "another-node"
from libml.io import files
files.LEASE_SECONDS = 1.0
with files.hold_lock(Path(sys.argv[1])):
    print(flush=True)
    time.sleep(60)
"""


def test_meta_t_steps_resnet_50_under_xla_in_bfloat16(monkeypatch):
    monkeypatch.setattr(architectures, "RESNET50_BLOCKS", (2,))  # every kind of layer, once
    shape = {"arch": "resnet50", "filters": 2, "scales": None, "repeat": None}
    trainer = freeze_views(build_tiny_trainer(xla=True, bfloat16=True, method="meta_t", **shape))
    state, _ = trainer.compiled_step(
        trainer.create_initial_state(), trainer.batches.get_batch(0), True
    )
    assert state["method"]["network"]["updates"] == 1 and np.isfinite(state["weights"]).all()


@pytest.mark.usefixtures("run_eagerly")
def test_the_meta_t_lookahead_rate_is_wu_times_lr():
    def compute_first_moment(**changes):
        trainer = build_tiny_trainer(method="meta_t", **changes)
        state, _ = trainer.step(trainer.create_initial_state(), trainer.batches.get_batch(0), True)
        return state["method"]["network"]["mean"].numpy()

    np.testing.assert_allclose(
        doubled := compute_first_moment(wu=2, lr=0.03), compute_first_moment(lr=0.06), rtol=1e-3
    )
    assert doubled.any()


def test_slurm_ranks_follow_the_list_of_nodes(monkeypatch):
    step = {"STEP_NODELIST": "gpu[8-11]", "STEP_TASKS_PER_NODE": "2,1(x3)", "STEP_NUM_TASKS": "5"}
    for name, value in (step | {"PROCID": "3", "JOB_ID": "0"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    resolver = _create_resolver()
    expected = "gpu8:20000 gpu8:20001 gpu9:20000 gpu10:20000 gpu11:20000".split()
    assert (resolver.cluster_spec().job_tasks("worker"), resolver.task_id) == (expected, 3)


@pytest.mark.skipif(os.name == "nt", reason="flock is Unix's")
def test_without_flock_a_lease_blocks_until_it_expires(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.0)
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path / ".lock"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as holder:
        holder.stdout.readline()
        with pytest.raises(UserError, match="busy"), files.hold_lock(tmp_path / ".lock", "busy"):
            pass
        holder.kill()
    with files.hold_lock(tmp_path / ".lock", "busy"):
        assert (tmp_path / ".lock.lease").exists()


@pytest.mark.skipif(os.name == "nt", reason="the fake driver is a shell script")
def test_a_run_logs_its_devices_and_an_unusable_gpu(job, tmp_path, cli, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA A100\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    output = cli(*format_flags(**job.images | job.pretrained, train_dir=tmp_path / "run")).stdout
    assert "CPU cores, in 8-bit weights" in output and "NVIDIA A100 is not in use" in output


def test_running_out_of_memory_is_explained(tmp_path, cli, monkeypatch):
    def raise_out_of_memory(_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    monkeypatch.setattr(Monitor, "run_training", raise_out_of_memory)
    process = cli(*format_flags(**TINY_SETTINGS, train_dir=tmp_path))
    assert (
        process.returncode == 2
        and "lower --batch" in process.stderr
        and "in float32" in process.stdout
    )


@pytest.mark.usefixtures("run_eagerly")
def test_deterministic_enables_op_determinism_and_tf32_is_off(tmp_path, cli, monkeypatch):
    calls = []
    monkeypatch.setattr(tf.config.experimental, "enable_op_determinism", lambda: calls.append(1))
    assert (
        cli(
            *format_flags(**TINY_SETTINGS | {"train_kimg": 0.01}, train_dir=tmp_path),
            "--deterministic",
        ).returncode
        == 0
    )
    assert calls and not tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.fixture
def fake_gpu(monkeypatch):
    """Report one GPU of compute capability 12.0, on Linux."""
    details = {"device_name": "a new card", "compute_capability": (12, 0)}
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: ["GPU:0"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: details)
    monkeypatch.setattr(runtime, "sys", SimpleNamespace(platform="linux", modules=sys.modules))


@pytest.mark.parametrize("newest_target, warns", [("compute_90", True), ("sm_120", False)])
def test_a_gpu_newer_than_tensorflow_is_reported(
    newest_target, warns, fake_gpu, monkeypatch, caplog
):
    build_info = {"cuda_compute_capabilities": ["sm_80", newest_target]}
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: build_info)
    monkeypatch.setattr(runtime, "log", logging.getLogger(__name__))
    runtime.warn_of_missing_kernels()
    assert ("compute capability 12.0" in caplog.text) == warns


@pytest.mark.parametrize("cause", [None, "metal", "determinism", "replicas"])
@pytest.mark.usefixtures("enable_compilation")
def test_a_gpu_uses_xla_except_where_keras_disables_it(cause, fake_gpu, monkeypatch):
    cluster = Workers()
    cluster.replica_count = 2 if cause == "replicas" else 1
    runtime.sys.platform = "darwin" if cause == "metal" else "linux"
    monkeypatch.setattr(tf_config, "is_op_determinism_enabled", lambda: cause == "determinism")
    execution = ExecutionConfig.from_hardware(cluster, 32, "auto", None)
    assert execution.xla == (cause is None) and execution.data_on_device
