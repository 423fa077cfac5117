"""Benchmark utilities: timing, parallelism and subprocesses. Puts the checkout on `sys.path`."""

import dataclasses
import json
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
LAUNCHER = [sys.executable, str(REPOSITORY_ROOT / "fixmatch_boss.py")]
sys.path.insert(0, str(REPOSITORY_ROOT))


def describe_hardware() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, {platform.system()}"


def measure_median_seconds(
    function: Callable[[], object], repeat_count: int, warmup_count: int = 2
) -> float:
    durations = []
    for _ in range(warmup_count + repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[warmup_count:])


def measure_command(command: list[Any], **environment: str) -> tuple[float, int]:
    """Run `command`; return its wall time in seconds and its peak anonymous RSS in MB."""
    start, peak_kilobytes = time.perf_counter(), 0
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)} | environment
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=environment)
    while process.poll() is None:
        rss_matches = re.findall(
            r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()
        )
        peak_kilobytes = max([peak_kilobytes, *map(int, rss_matches)])
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start, peak_kilobytes // 1024


def map_on_cores(function: Callable[..., Any], argument_tuples: list[tuple]) -> Iterator[Any]:
    """Yield `function(*arguments)` in order, from worker processes pinned to one core each."""
    context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    free_cores = context.Queue()
    for core in cores:
        free_cores.put(core)
    with context.Pool(len(cores), _pin_to_core, [free_cores]) as pool:
        yield from (
            job.get()
            for job in [pool.apply_async(function, arguments) for arguments in argument_tuples]
        )


def _pin_to_core(free_cores: Any) -> None:
    os.sched_setaffinity(0, {free_cores.get()})


def run_train_command(run_directory: Path, *flags: object) -> dict[str, Any]:
    """Run `train`; return its result.json, plus the process's wall time in seconds as `wall`."""
    wall_seconds, _ = measure_command([*LAUNCHER, "train", f"--train_dir={run_directory}", *flags])
    return json.loads((run_directory / "result.json").read_bytes()) | {"wall": wall_seconds}


def run_peer(python: str, script_name: str, *arguments: object) -> Any:
    """Run `peers/script_name` under the interpreter `python`; parse its last line as JSON."""
    command = [
        python,
        str(REPOSITORY_ROOT / "benchmarks/peers" / script_name),
        *map(str, arguments),
    ]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT / "benchmarks")}
    process = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment)
    return json.loads(process.stdout.splitlines()[-1])


def build_pipeline(xla: bool = False, **settings: Any) -> tuple:
    """Return the request and the from-scratch pipeline that `train` builds for `settings`."""
    from fixmatch_boss.pipelines.request import build_request
    from libml.distributed.runtime import start_tensorflow

    request = build_request(settings)
    start_tensorflow()
    from fixmatch_boss.pipelines.scratch import ScratchPipeline

    pipeline = ScratchPipeline(request, request.settings)
    pipeline.execution = dataclasses.replace(pipeline.execution, xla=xla)
    return request, pipeline


def build_splits_and_trainer(xla: bool = False, **settings: Any) -> tuple:
    """Return the data splits and the trainer for `settings`, with no pretraining stage."""
    request, pipeline = build_pipeline(xla, **settings)
    splits, teacher = (
        pipeline.splits,
        pipeline.teacher.predictions if request.settings.guide else None,
    )
    return splits, pipeline.create_trainer(request.settings, splits.labeled, teacher)
