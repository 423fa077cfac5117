"""Time and memory as the pool grows tenfold: from scratch on sharded TFRecords, and on features."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from common import LAUNCHER, describe_hardware, measure_command

from libml.distributed.runtime import start_tensorflow

FIT_FEATURES_SCRIPT = """
import sys, numpy as np
from fixmatch_boss import FewLabelClassifier
count, generator = int(sys.argv[1]), np.random.default_rng(0)
features = generator.standard_normal((count, 1152), np.float32)
features.reshape(-1, 10, 1152)[:] += generator.standard_normal((10, 1152), np.float32)
labels = np.arange(count) % 10
model = FewLabelClassifier().fit(features, np.where(np.arange(count) < 10, labels, -1))
assert (model.transduction_ == labels).all()
"""


def write_shards(directory: Path, shard_count: int) -> None:
    from libml.data import records

    pixels = np.random.default_rng(0).integers(0, 256, (50000, 4, 4, 3), np.uint8)
    shard = list(records.encode_records(pixels.repeat(8, 1).repeat(8, 2), np.arange(50000) % 10))
    records.write_records(directory / "cifar10-test.tfrecord", shard[:100])
    records.write_records(directory / "SSL2/cifar10.1@10-label.tfrecord", shard[:10])
    first_path = directory / f"SSL2/cifar10-unlabel.tfrecord-00000-of-{shard_count:05}"
    records.write_records(first_path, shard)
    for shard_index in range(1, shard_count):
        first_path.with_name(first_path.name.replace("00000", f"{shard_index:05}", 1)).hardlink_to(
            first_path
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    start_tensorflow()
    print(describe_hardware())
    for shard_count in (1, 10):
        with tempfile.TemporaryDirectory() as temp_directory:
            write_shards(Path(temp_directory), shard_count)
            directory_flags = (
                f"--{name}_dir={temp_directory}/{name * (name != 'data')}"
                for name in ("data", "cache", "train")
            )
            flags = (
                "--dataset=cifar10.1@10-1",
                "--recipe=fast",
                "--train_kimg=4",
                "--weak_pass=joint",
            )
            seconds, peak_megabytes = measure_command([*LAUNCHER, *flags, *directory_flags])
            lines = (Path(temp_directory) / "train/metrics.jsonl").read_text().splitlines()
            first_entry, last_entry = json.loads(lines[5]), json.loads(lines[-1])
            step_seconds = (last_entry["seconds"] - first_entry["seconds"]) / (
                last_entry["step"] - first_entry["step"]
            )
            print(
                f"{50000 * shard_count:,}: {1e3 * step_seconds:.1f} ms/step,",
                f"{peak_megabytes} MB, {seconds:.0f} s",
            )
            seconds, peak_megabytes = measure_command(
                [LAUNCHER[0], "-c", FIT_FEATURES_SCRIPT, 10000 * shard_count]
            )
            print(
                f"{10000 * shard_count:,} features: {seconds:.0f} s, {peak_megabytes} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
