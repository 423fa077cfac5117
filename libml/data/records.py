"""TFRecords in FixMatch's schema: `image` is PNG bytes and `label` is an int64."""

import glob
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from libml.errors import UserError
from libml.io.files import write_atomically

Record = tuple[bytes, int]  # a PNG and its label
_FEATURES = {
    "image": tf.io.FixedLenFeature([], tf.string),
    "label": tf.io.FixedLenFeature([], tf.int64),
}
_BATCH_SIZE = 1024


def encode_records(images: np.ndarray, labels: np.ndarray) -> Iterator[Record]:
    """Yield records for uint8 `images` of shape (n, height, width, channels) and `labels` (n,)."""
    for start in range(0, len(images), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        pngs = tf.io.encode_png(images[batch], compression=1).numpy()
        yield from zip(pngs, labels[batch].tolist(), strict=True)


def write_records(path: Path, records: Iterable[Record]) -> None:
    """Write `records` to a TFRecord file atomically."""
    with (
        write_atomically(path) as temporary_path,
        tf.io.TFRecordWriter(str(temporary_path)) as writer,
    ):
        for png, label in records:
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(png)
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def find_shards(path: Path) -> list[Path]:
    """Return [`path`] if it exists, else its shards, such as `path-00000-of-00008`, else []."""
    if path.exists():
        return [path]
    shards = sorted(path.parent.glob(f"{glob.escape(path.name)}-[0-9]*-of-*[0-9]"))
    declared_counts = {shard.name.rpartition("-")[2].lstrip("0") for shard in shards}
    if mismatches := declared_counts - {str(len(shards))}:
        raise UserError(
            f"{path} has {len(shards)} of its {min(mismatches)} shards. Restore the missing ones."
        )
    return shards


def read_records(*paths: Path) -> Iterator[Record]:
    """Yield the records of `paths` in order. Raises `UserError` for a corrupt file."""
    for shard in (shard for path in paths for shard in find_shards(path) or [path]):
        if not shard.stat().st_size:
            raise make_corruption_error(shard, "it is empty")
        try:
            for batch in tf.data.TFRecordDataset(str(shard)).batch(_BATCH_SIZE):
                parsed = tf.io.parse_example(batch, _FEATURES)
                yield from zip(
                    parsed["image"].numpy(), parsed["label"].numpy().tolist(), strict=True
                )
        except tf.errors.DataLossError:
            raise make_corruption_error(shard, "a record is truncated or fails its CRC") from None
        except tf.errors.InvalidArgumentError:
            raise make_corruption_error(shard, "a record lacks its `image` or `label`") from None


def make_corruption_error(path: Path, cause: str) -> UserError:
    """Return the error to raise for the corrupt TFRecord at `path`."""
    return UserError(f"{path} is corrupt: {cause}. Delete it, and it will be rebuilt.")
