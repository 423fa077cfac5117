"""Throughput from image files to embeddings, against transformers, OpenVINO and ONNX Runtime."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from common import describe_hardware, run_peer

from fixmatch_boss.few_shot.neighbors import normalize_rows
from fixmatch_boss.pipelines.backbones import Backbones
from libml.backbones.catalog import SPECS
from libml.backbones.embedder import Embedder
from libml.backbones.hub import load_backbone, load_text_tower
from libml.modalities.image.modality import IMAGE_MODALITY

ARCHS = "dinov2-small", "siglip2-base"
TEXTS = ["a photo of a potato leaf with late blight.", "größe 猫"]
DEFAULT_TITLE, FLOAT32_TITLE = "ours, -fast (the default)", "ours, float32"
VARIANTS = {  # a suffix of the backbone's name, and the precision
    FLOAT32_TITLE: ("", "float32"),
    "ours, int8": ("", "int8"),
    DEFAULT_TITLE: ("-fast", "int8"),
}


def compare_runtimes(arch: str, options: argparse.Namespace, temp_directory: Path) -> dict:
    """Print and return each runtime's images per second on `arch`."""
    image_directory, read_clock = temp_directory / "images", getattr(time, options.clock)
    peer_arguments = SPECS[arch].repository, image_directory, temp_directory, options.clock, *TEXTS
    throughputs = run_peer(options.peer_python, "encoders.py", *peer_arguments)
    embeddings = dict(np.load(temp_directory / "images.npz"))
    manifest = IMAGE_MODALITY.list_items(image_directory)
    expected = embeddings["transformers, float32"]
    for title, (suffix, precision) in VARIANTS.items():
        encoders = Backbones.from_arch(arch + suffix, temp_directory, precision).embedder.encoders
        embedder = Embedder(encoders, None)
        embedder(manifest.select(range(8)))
        start = read_clock()
        embeddings[title] = embedder(manifest)[0].array[:, : expected.shape[1]]
        throughputs[title] = len(manifest) / (read_clock() - start)
    print(arch)
    for title, throughput in throughputs.items():
        cosines = np.sum(normalize_rows(embeddings[title]) * normalize_rows(expected), axis=1)
        print(f"  {title:<34}{throughput:6.1f} images/s, cosine {cosines.mean():.4f}")
    max_error = np.abs(embeddings[FLOAT32_TITLE] - expected).max()
    print(f"  Max absolute error in float32: {max_error:.0e}", flush=True)
    if embed_texts := load_text_tower(arch, load_backbone(arch, 224), temp_directory):
        max_error = np.abs(embed_texts(TEXTS) - np.load(temp_directory / "texts.npy")).max()
        print(f"  Max absolute error of the text tower: {max_error:.0e}")
    return throughputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "peer_python", help="an interpreter with transformers, onnx, onnxruntime and openvino"
    )
    parser.add_argument("images", type=Path, help="a directory of class directories")
    parser.add_argument("--count", type=int, default=1500, help="the number of images")
    parser.add_argument(
        "--clock",
        choices=["perf_counter", "process_time"],
        default="perf_counter",
        help="process_time, with the process pinned to one core, suits a busy machine",
    )
    options = parser.parse_args()
    print(describe_hardware())
    paths = sorted(options.images.glob("*/*"))
    with tempfile.TemporaryDirectory() as temp_name:
        (image_directory := Path(temp_name) / "images").mkdir()
        for path in paths[:: max(1, len(paths) // options.count)][: options.count]:
            shutil.copy(path, image_directory / f"{path.parent.name}-{path.name}")
        results = [compare_runtimes(arch, options, Path(temp_name)) for arch in ARCHS]
    print("Both backbones")
    totals = {title: 1 / sum(1 / result[title] for result in results) for title in results[0]}
    for title, throughput in totals.items():
        speedup = totals[DEFAULT_TITLE] / throughput
        print(f"  {title:<34}{throughput:6.1f} images/s; the default is {speedup:.2f}x")


if __name__ == "__main__":
    main()
