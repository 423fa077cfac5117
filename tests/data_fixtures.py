"""Small synthetic datasets in the benchmarks' published formats, and tiny trainers."""

import gzip
import io
import struct
import tarfile

import numpy as np
from scipy.io import savemat

from fixmatch_boss.config.prior import compute_class_prior
from fixmatch_boss.config.resolution import resolve_settings
from libml.data.array_datasets import ArrayDataset, LabeledDataset

TINY_SETTINGS = {
    "filters": 4,
    "repeat": 1,
    "scales": 2,
    "image_size": 8,
    "uratio": 2,
    "train_kimg": 0.2,
}


def format_flags(**settings):
    """Return `settings` as command-line arguments."""
    return [f"--{name}={value}" for name, value in settings.items()]


def make_random_images(image_count, size, channel_count, class_count=10, seed=0):
    """Return uint8 noise images, and labels that cycle through the classes."""
    shape = image_count, size, size, channel_count
    images = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    return images, (np.arange(image_count) % class_count).astype(np.uint8)


def build_tiny_trainer(class_count=3, xla=False, bfloat16=False, **overrides):
    """Return a trainer on 40 random images. An override of None restores the default."""
    from fixmatch_boss.trainers.assembly import build_trainer  # imports TensorFlow

    settings = resolve_settings(
        {k: v for k, v in (TINY_SETTINGS | overrides).items() if v is not None}
    )
    images, labels = make_random_images(40, settings.image_size, 3, class_count)
    labeled = LabeledDataset(ArrayDataset.from_array(images[:class_count]), labels[:class_count])
    prior = compute_class_prior(settings, list(map(str, range(class_count))), labeled.labels)
    return build_trainer(settings, prior, labeled, ArrayDataset.from_array(images), xla, bfloat16)


def freeze_views(trainer):
    """Give every step the first step's views, so that augmentation is not traced or compiled."""
    state, batch = trainer.create_initial_state(), trainer.batches.get_batch(0)
    views = trainer.views.augment_batch.python_function(state["step"], state["rates"], batch)
    trainer.views.augment_batch = lambda *_: views
    return trainer


def make_published_files(source_name, image_count=30):
    """Return a benchmark's file contents by name, and the (images, labels) of each part."""
    size, channel_count = {"mnist": (28, 1), "fashion_mnist": (28, 1), "stl10": (96, 3)}.get(
        source_name, (32, 3)
    )
    class_count = 100 if source_name == "cifar100" else 10
    extra_parts = {"svhn": ["extra"], "stl10": ["unlabeled"]}.get(source_name, [])
    parts = {
        part: make_random_images(
            max(image_count, 2 * class_count), size, channel_count, class_count, seed
        )
        for seed, part in enumerate(["train", "test", *extra_parts])
    }
    files = {}
    for part, (images, labels) in parts.items():
        channels_first = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        if source_name.endswith("mnist"):
            prefix = "t10k" if part == "test" else "train"
            header = struct.pack(">4i", 2051, len(images), 28, 28)
            files[f"{prefix}-images-idx3-ubyte"] = header + images.tobytes()
            header = struct.pack(">2i", 2049, len(images))
            files[f"{prefix}-labels-idx1-ubyte"] = header + labels.tobytes()
        elif source_name == "cifar10":
            names = ["test_batch"] if part == "test" else [f"data_batch_{n}" for n in range(1, 6)]
            batches = np.array_split(np.column_stack([labels, channels_first]), len(names))
            for name, rows in zip(names, batches, strict=True):
                files[f"cifar-10-batches-bin/{name}.bin"] = rows.tobytes()
        elif source_name == "cifar100":
            rows = np.column_stack([labels // 5, labels, channels_first])
            files[f"cifar-100-binary/{part}.bin"] = rows.tobytes()
        elif source_name == "svhn":
            content = io.BytesIO()
            savemat(content, {"X": images.transpose(1, 2, 3, 0), "y": labels[:, None] + 1})
            files[f"{part}_32x32.mat"] = content.getvalue()
        else:
            files[f"stl10_binary/{part}_X.bin"] = images.transpose(0, 3, 2, 1).tobytes()
            if part != "unlabeled":
                files[f"stl10_binary/{part}_y.bin"] = (labels + 1).tobytes()
            folds = (" ".join(map(str, range(fold, fold + 10))) + " \n" for fold in range(10))
            files["stl10_binary/fold_indices.txt"] = "".join(folds).encode()
    return files, parts


def archive_files(source_name, files):
    """Compress or archive `files` as the benchmark's publisher does."""
    if source_name == "svhn":
        return files
    if source_name.endswith("mnist"):
        return {f"{name}.gz": gzip.compress(content) for name, content in files.items()}
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz", compresslevel=1) as archive:
        for name, member in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(member)
            archive.addfile(entry, io.BytesIO(member))
    names = {"cifar10": "cifar-10-binary", "cifar100": "cifar-100-binary", "stl10": "stl10_binary"}
    return {f"{names[source_name]}.tar.gz": content.getvalue()}


def write_files(directory, files):
    """Write `files`, a mapping of relative paths to bytes."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def read_all_files(directory):
    """Return the content of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
