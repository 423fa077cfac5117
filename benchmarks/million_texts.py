"""Time and memory on a million short texts: `train` (cold cache) and `predict` (warm cache)."""

import argparse
import resource
import tempfile
from pathlib import Path

from common import LAUNCHER, describe_hardware, measure_command

from libml.data.dataset import open_dataset
from libml.io.tables import write_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="a CSV of text and label, repeated with numeric suffixes")
    parser.add_argument("--rows", type=int, default=10**6)
    options, flags = parser.parse_known_args()
    manifest = open_dataset(options.table, "labeled", modality="text")
    rows = (
        (index, f"{manifest.sources[index % len(manifest)]} {index // len(manifest)}")
        for index in range(options.rows)
    )
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as temp_directory:
        pool_path, labeled_path = (
            Path(temp_directory) / "pool.csv",
            Path(temp_directory) / "labeled.csv",
        )
        write_table(pool_path, [("id", "text"), *rows])
        write_table(
            labeled_path,
            [("label", "text"), *dict(zip(manifest.labels, manifest.sources, strict=True)).items()],
        )
        for arguments in (
            ["train", f"--labeled={labeled_path}", f"--unlabeled={pool_path}", *flags],
            ["predict", f"--out={temp_directory}/again.csv", pool_path],
        ):
            seconds = measure_command(
                [
                    *LAUNCHER,
                    *arguments,
                    f"--train_dir={temp_directory}/run",
                    f"--cache_dir={temp_directory}/c",
                ]
            )[0]
            peak_megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
            print(
                f"{arguments[0]}: {seconds:.0f} s; peak RSS so far {peak_megabytes} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
