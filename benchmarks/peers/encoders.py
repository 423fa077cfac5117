"""Times a backbone in transformers, OpenVINO and ONNX Runtime, from files to embeddings.

Arguments: repository, image directory, temporary directory, the name of a clock in `time`, then
texts for a text tower. Each runtime is tried at several batch sizes, with one stream on all cores
or one per core, and with decoding on separate threads. The fastest configuration is reported.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import torch
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from transformers import AutoModel, AutoTokenizer

REPOSITORY, IMAGE_PATHS, TEMP_DIRECTORY = (
    sys.argv[1],
    sorted(Path(sys.argv[2]).iterdir()),
    Path(sys.argv[3]),
)
read_clock = getattr(time, sys.argv[4])
CORE_COUNT = len(os.sched_getaffinity(0))
STREAM_COUNTS = tuple({1, CORE_COUNT})
BATCH_SIZES = 1, 8
IS_SIGLIP = "siglip" in REPOSITORY
MEAN, STD = (0.5, 0.5) if IS_SIGLIP else ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
Network = Callable[[np.ndarray], np.ndarray]


class PooledModel(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=pixels).pooler_output


def decode_images(paths: list[Path]) -> np.ndarray:
    pixels = np.stack([Image.open(path).convert("RGB").resize((224, 224)) for path in paths])
    scaled = (pixels / np.float32(255) - np.float32(MEAN)) / np.float32(STD)
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2))


def measure_throughput(
    network: Network, batch_size: int, stream_count: int, image_count: int
) -> tuple[float, np.ndarray]:
    batches = [
        IMAGE_PATHS[offset : offset + batch_size] for offset in range(0, image_count, batch_size)
    ]
    network(decode_images(batches[0]))
    with ThreadPoolExecutor(stream_count) as executor:
        start = read_clock()
        if stream_count > 1:
            outputs = list(executor.map(lambda paths: network(decode_images(paths)), batches))
        else:
            outputs = list(map(network, executor.map(decode_images, batches)))
    embeddings = np.concatenate(outputs)
    return len(embeddings) / (read_clock() - start), embeddings


def measure_best_configuration(
    build_network: Callable[[int], Network], stream_counts: tuple[int, ...]
) -> tuple[float, np.ndarray]:
    networks = {stream_count: build_network(stream_count) for stream_count in stream_counts}
    trials = [
        (network, batch_size, stream_count)
        for stream_count, network in networks.items()
        for batch_size in BATCH_SIZES
    ]
    trial_size = max(BATCH_SIZES) * CORE_COUNT
    best_trial = max(trials, key=lambda trial: measure_throughput(*trial, trial_size)[0])
    return measure_throughput(*best_trial, len(IMAGE_PATHS))


def create_onnx_runtime_builder(path: Path) -> Callable[[int], Network]:
    def build_network(stream_count: int) -> Network:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORE_COUNT // stream_count
        session = onnxruntime.InferenceSession(path, options)
        return lambda pixels: session.run(None, {"pixels": pixels})[0]

    return build_network


def build_openvino_network(stream_count: int) -> Network:
    hint = (
        {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": stream_count} if stream_count > 1 else {}
    )
    compiled = openvino.Core().compile_model(TEMP_DIRECTORY / "float.onnx", "CPU", hint)
    idle_requests = [compiled.create_infer_request() for _ in range(stream_count)]

    def run_network(pixels: np.ndarray) -> np.ndarray:
        request = idle_requests.pop()
        embeddings = request.infer(pixels)[0]
        idle_requests.append(request)
        return embeddings

    return run_network


if __name__ == "__main__":
    model = AutoModel.from_pretrained(REPOSITORY).eval().requires_grad_(False)
    tower = PooledModel(model.vision_model if IS_SIGLIP else model)
    if IS_SIGLIP:
        tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
        tokens = tokenizer(sys.argv[5:], padding="max_length", max_length=64, return_tensors="pt")
        np.save(TEMP_DIRECTORY / "texts.npy", model.text_model(tokens["input_ids"]).pooler_output)
    example, names = (
        (torch.from_numpy(decode_images(IMAGE_PATHS[:2])),),
        {"input_names": ["pixels"]},
    )
    export_options = {"dynamic_axes": {"pixels": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(tower, example, TEMP_DIRECTORY / "float.onnx", **names, **export_options)
    quantize_dynamic(
        TEMP_DIRECTORY / "float.onnx", TEMP_DIRECTORY / "int8.onnx", ["MatMul"], per_channel=True
    )
    results = {
        "transformers, float32": measure_best_configuration(
            lambda _: lambda x: tower(torch.from_numpy(x)).numpy(), (1,)
        ),
        "OpenVINO": measure_best_configuration(build_openvino_network, STREAM_COUNTS),
        "ONNX Runtime, float32": measure_best_configuration(
            create_onnx_runtime_builder(TEMP_DIRECTORY / "float.onnx"), STREAM_COUNTS
        ),
        "ONNX Runtime, 8 bits": measure_best_configuration(
            create_onnx_runtime_builder(TEMP_DIRECTORY / "int8.onnx"), STREAM_COUNTS
        ),
    }
    np.savez(
        TEMP_DIRECTORY / "images.npz", **{name: outputs for name, (_, outputs) in results.items()}
    )
    print(json.dumps({name: throughput for name, (throughput, _) in results.items()}))
