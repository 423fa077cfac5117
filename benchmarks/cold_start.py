"""Time of `train` with a cold cache against another checkout, then of commands with a warm cache.

The backbones' downloads are not timed.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from common import LAUNCHER, describe_hardware, measure_command

from libml.backbones.catalog import DEFAULT_BACKBONE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout to compare with, run at its defaults")
    parser.add_argument("images", type=Path, help="a directory of class directories")
    parser.add_argument("--archs", nargs="+", default=[DEFAULT_BACKBONE])
    options = parser.parse_args()
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)
        labeled_paths = [
            min(directory.iterdir()) for directory in options.images.iterdir() if directory.is_dir()
        ]
        for path in labeled_paths:
            (temp_directory / "labeled" / path.parent.name).mkdir(parents=True)
            shutil.copy(path, temp_directory / "labeled" / path.parent.name)
        data_flags = f"--labeled={temp_directory}/labeled", f"--unlabeled={options.images}"
        command = [sys.executable, options.other / "fixmatch_boss.py", *data_flags]
        baseline_seconds = measure_command(
            [*command, f"--train_dir={temp_directory}/other", f"--cache_dir={temp_directory}/c"]
        )[0]
        print(f"The other checkout: {baseline_seconds:.1f} s")
        for arch in options.archs:
            run_directory, cache_flag = (
                temp_directory / arch,
                f"--cache_dir={temp_directory}/cache-{arch}",
            )
            cold_seconds = measure_command(
                [
                    *LAUNCHER,
                    *data_flags,
                    f"--arch={arch}",
                    f"--train_dir={run_directory}",
                    cache_flag,
                ]
            )[0]
            megabytes = sum(path.stat().st_size for path in run_directory.rglob("*")) / 1e6
            print(
                f"{arch}: {cold_seconds:.1f} s ({baseline_seconds / cold_seconds:.2f}x),",
                f"a run directory of {megabytes:.0f} MB",
            )
            (new_image := temp_directory / "new.jpg").write_bytes(
                labeled_paths[0].read_bytes() + arch.encode()
            )
            suggest_arguments = (
                "suggest",
                data_flags[1],
                f"--classes={len(labeled_paths)}",
                f"--out={run_directory}-suggestions",
            )
            for title, arguments in {
                "train again": [*data_flags, f"--arch={arch}", f"--train_dir={run_directory}2"],
                "predict, one new image": ["predict", f"--train_dir={run_directory}", new_image],
                "suggest": [*suggest_arguments, f"--arch={arch}"],
            }.items():
                print(
                    f"  {title}: {measure_command([*LAUNCHER, *arguments, cache_flag])[0]:.2f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
