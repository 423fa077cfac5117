import errno
import functools
import json
import os
import signal
import socket
import time

import numpy as np
import pytest
import replicas
from data_fixtures import TINY_SETTINGS, build_tiny_trainer, format_flags, freeze_views
from forking import ForkedProcess, fork_cli
from interruption import load_checkpoint_state

import fixmatch_boss
from fixmatch_boss.config.resolution import resolve_settings
from fixmatch_boss.runs.directory import read_history
from fixmatch_boss.trainers import loop
from libml.data import records
from libml.distributed.cluster import Cluster


def create_worker_environments():
    """Return each worker's environment, on free loopback ports."""
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (one, two)]}
    tasks = ({"type": "worker", "index": index} for index in (0, 1))
    return [{"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})} for task in tasks]


def create_slurm_environments():
    step = {"SLURM_STEP_NODELIST": "localhost", "SLURM_JOB_ID": str(os.getpid())}
    step |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    return [step | {"SLURM_PROCID": rank} for rank in "01"]


def wait_for_entries(run_directory, count, processes):
    while len(read_history(run_directory)) < count:
        assert all(process.poll() is None for process in processes), processes[0].communicate()
        time.sleep(0.05)


@functools.cache
def compute_single_device_states():
    return replicas.compute_states("auto")


@pytest.mark.usefixtures("run_eagerly")
@pytest.mark.parametrize("kind", ["mirrored", "multi_worker"])
def test_every_method_takes_the_same_steps_as_on_one_device(kind, tmp_path):
    environments = create_worker_environments() if kind == "multi_worker" else [{}]
    processes = [
        ForkedProcess(replicas.save_states, kind, tmp_path / f"{index}.npz", **environment)
        for index, environment in enumerate(environments)
    ]
    expected = compute_single_device_states()
    for index, process in enumerate(processes):
        assert process.wait(300) == 0, process.communicate()
        with np.load(tmp_path / f"{index}.npz") as actual:
            assert "meta_t/weights" in actual
            for name, value in actual.items():
                np.testing.assert_allclose(value, expected[name], 1e-3, 2e-5, err_msg=name)
    assert all(np.sum(expected[f"{name}/accepted"]) for name in ("boss", "meta_t", "softmatch"))


def test_two_workers_survive_sigterm_and_sigkill_and_only_the_chief_writes(tmp_path):
    settings = TINY_SETTINGS | {"train_kimg": 0.4, "self_train": 2, "confidence": 0.3, "delta": 0.1}
    settings |= {"scales": 1, "augment": "gentle"}  # the quickest to trace

    def start_workers(name):
        run_directories = tmp_path / name, tmp_path / "of the other worker"
        pairs = zip(run_directories, create_worker_environments(), strict=True)
        return [
            fork_cli(*format_flags(train_dir=run_directory, **settings), **env)
            for run_directory, env in pairs
        ]

    for stop, entries, statuses in ((signal.SIGTERM, 2, {143}), (signal.SIGKILL, 10, None)):
        workers = start_workers("broken")
        wait_for_entries(tmp_path / "broken/first_round", entries, workers)
        workers[1].send_signal(stop)
        exit_statuses = {worker.wait(120) for worker in workers}
        assert exit_statuses == statuses if statuses else 0 not in exit_statuses
    for name in ("broken", "unbroken"):
        for worker in start_workers(name):
            assert (worker.communicate()[1], worker.returncode) == ("", 0)
    np.testing.assert_equal(
        load_checkpoint_state(tmp_path / "broken"), load_checkpoint_state(tmp_path / "unbroken")
    )
    assert not (tmp_path / "of the other worker").exists()


def test_slurm_tasks_share_the_feature_extraction(job, get_run, tmp_path):
    command = format_flags(train_dir=tmp_path / "run", **job.pretrained | job.images)
    caches = (f"--cache_dir={tmp_path / name}" for name in "ab")
    workers = [
        fork_cli(*command, c, **env)
        for c, env in zip(caches, create_slurm_environments(), strict=True)
    ]
    assert [worker.communicate()[1] for worker in workers] == ["", ""]
    actual, expected = (
        run.predictions for run in (fixmatch_boss.load(tmp_path / "run"), get_run("pretrained"))
    )
    assert actual.labels == expected.labels
    assert all(list((tmp_path / name).glob("features/*")) for name in "ab")


@pytest.mark.parametrize("replicas", [4, 8])
def test_the_papers_batch_pads_to_any_number_of_replicas(replicas):
    batches = build_tiny_trainer(batch=30, uratio=9).batches
    parts = [batches.get_batch(0, replica, replicas) for replica in range(replicas)]
    assert len({(len(part.labels), len(part.unlabeled.mask)) for part in parts}) == 1
    assert sum(part.labeled.mask.sum() for part in parts) == 30
    assert sum(part.unlabeled.mask.sum() for part in parts) == 270


@pytest.mark.usefixtures("run_eagerly")
def test_a_full_disk_leaves_the_last_checkpoint_usable(tmp_path, cli, monkeypatch):
    def fail_when_full(descriptor, sync=os.fsync):
        if len(read_history(tmp_path)) > 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_when_full)
        process = cli(*format_flags(train_dir=tmp_path, **TINY_SETTINGS | {"train_kimg": 0.07}))
    assert process.returncode == 2 and "No space left" in process.stderr
    assert (
        "Resuming at step 5 " in cli(*process.args).stdout and (tmp_path / "result.json").exists()
    )


def test_bfloat16_changes_the_loss_only_by_rounding():
    losses, views = [], freeze_views(build_tiny_trainer(arch="shake")).views
    for xla, bfloat16 in ((False, False), (False, True), (True, True)):
        trainer = build_tiny_trainer(xla=xla, bfloat16=bfloat16, arch="shake")
        trainer.views = views
        state, metrics = trainer.compiled_step(
            trainer.create_initial_state(), trainer.batches.get_batch(0)
        )
        assert state["weights"].dtype == state["statistics"].dtype == "float32"
        losses.append(float(metrics["loss"]))
    assert losses[0] not in losses[1:] and losses[1:] == pytest.approx([losses[0]] * 2, rel=0.05)


def test_bfloat16_trains_a_network_that_is_deeper_than_its_images_are_wide(tmp_path, launch_cli):
    command = format_flags(
        train_dir=tmp_path, **TINY_SETTINGS | {"scales": 5, "precision": "bfloat16"}
    )
    # MALLOC_PERTURB_ makes glibc fill uninitialized memory with large floats.
    process = launch_cli(*command, MALLOC_PERTURB_="133")
    assert process.communicate()[1] == ""
    assert np.abs(load_checkpoint_state(tmp_path)["state/weights"]).max() < 100


@pytest.mark.parametrize(
    "settings, native, expected",
    [
        ({"arch": "resnet"}, True, True),
        ({"arch": "resnet"}, False, False),
        ({"arch": "resnet", "precision": "float32"}, True, False),
        ({"arch": "small"}, True, False),
        ({"arch": "small", "precision": "bfloat16"}, False, True),
    ],
)
def test_a_cpu_uses_bfloat16_where_it_is_faster(monkeypatch, settings, native, expected):
    monkeypatch.setattr(loop, "has_bfloat16", lambda: native)
    monkeypatch.setattr(loop.tf.config, "list_physical_devices", lambda _: [])
    filters, precision = (
        resolve_settings({"arch": settings["arch"]}).filters,
        settings.get("precision", "auto"),
    )
    assert (
        loop.ExecutionConfig.from_hardware(Cluster(), filters, precision, None).bfloat16 == expected
    )


def test_shards_read_as_one_file_and_a_missing_one_is_noticed(tmp_path):
    all_records = [(bytes([index]), index) for index in range(9)]
    for shard in range(3):
        path = tmp_path / f"pool.tfrecord-{shard:05}-of-00003"
        records.write_records(path, all_records[3 * shard : 3 * shard + 3])
    assert list(records.read_records(tmp_path / "pool.tfrecord")) == all_records
    path.unlink()
    with pytest.raises(fixmatch_boss.UserError, match="2 of its 3 shards"):
        list(records.read_records(tmp_path / "pool.tfrecord"))
