"""The fraction of a default run's time spent on evaluation, history and checkpoints."""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

from common import describe_hardware

import fixmatch_boss
from libml.distributed.runtime import start_tensorflow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    options = parser.parse_args()
    start_tensorflow()
    from fixmatch_boss.pipelines import monitor
    from fixmatch_boss.runs import history

    durations: list[float] = []

    def wrap_with_timer(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            durations.append(time.perf_counter() - start)
            return result

        return call_timed

    for target, name in (
        (monitor.Monitor, "_build_entry"),
        (monitor, "is_finite"),
        (monitor, "save_checkpoint"),
        (history.History, "add_entry"),
    ):
        setattr(target, name, wrap_with_timer(getattr(target, name)))
    print(describe_hardware())
    for dataset in options.datasets:
        durations.clear()
        with tempfile.TemporaryDirectory() as run_directory:
            result = fixmatch_boss.train(train_dir=run_directory, dataset=dataset).result
        seconds, accuracy = result["seconds"], result["accuracy"]
        print(
            f"{dataset}: {sum(durations) / seconds:.1%} of {seconds:.0f} s; accuracy {accuracy:.2%}"
        )


if __name__ == "__main__":
    main()
