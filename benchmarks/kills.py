"""Check that ten SIGKILLs at random times do not change the final weights (1 and 2 workers)."""

import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from common import LAUNCHER, describe_hardware


def start_workers(run_directory: Path, worker_count: int) -> list[subprocess.Popen]:
    port = random.randrange(20000, 30000)
    cluster = {"worker": [f"127.0.0.1:{port + index}" for index in range(worker_count)]}
    configs = [
        {"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(worker_count)
    ]
    return [
        subprocess.Popen(
            [*LAUNCHER, f"--train_dir={run_directory}", "--train_kimg=8"],
            env=os.environ | {"TF_CONFIG": json.dumps(config if worker_count > 1 else {})},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for config in configs
    ]


def train_with_kills(
    run_directory: Path, worker_count: int, kill_count: int
) -> tuple[np.ndarray, float]:
    """Kill and resume a run `kill_count` times; return its final EMA weights and accuracy."""
    history_path = run_directory / "metrics.jsonl"
    for _ in range(kill_count):
        start_time, processes = time.time(), start_workers(run_directory, worker_count)
        while not history_path.exists() or history_path.stat().st_mtime < start_time:
            time.sleep(0.05)
        time.sleep(random.uniform(0, 1.5))
        assert all(process.poll() is None for process in processes), (
            "a worker exited before the kill"
        )
        random.choice(processes).kill()
        assert all(process.wait(200) for process in processes)
    assert not any(process.wait() for process in start_workers(run_directory, worker_count))
    with np.load(run_directory / "checkpoints/latest.npz") as state:
        return state["state/average"], json.loads((run_directory / "result.json").read_bytes())[
            "accuracy"
        ]


if __name__ == "__main__":
    print(describe_hardware())
    for worker_count in (1, 2):
        with tempfile.TemporaryDirectory() as temp_directory:
            uninterrupted, interrupted = (
                train_with_kills(Path(temp_directory) / str(kill_count), worker_count, kill_count)
                for kill_count in (0, 10)
            )
        weights_match = np.array_equal(uninterrupted[0], interrupted[0])
        print(
            f"{worker_count} workers: {uninterrupted[1]:.2%};",
            f"the same weights after 10 kills: {weights_match}",
            flush=True,
        )
