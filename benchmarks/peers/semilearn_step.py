"""Times semilearn's FixMatch step on WRN-28-2. Arguments: batch, uratio, repeats, bfloat16."""

import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import measure_median_seconds
from PIL import Image
from semilearn import get_algorithm, get_config, get_net_builder
from semilearn.core.utils import EMA
from semilearn.datasets.augmentation import RandAugment
from torchvision import transforms


def build_algorithm(method: str, build_network: Callable, settings: dict) -> Any:
    """Build semilearn's algorithm `method` on the CPU, without a dataset."""
    settings = settings | {"algorithm": method, "dataset": "none", "num_classes": 10}
    settings |= {"net": "wrn_28_2", "optim": "SGD", "layer_decay": 1.0, "use_pretrain": False}
    config = get_config(settings | {"use_cat": True, "amp": False})
    config.distributed, config.gpu, config.rank, config.world_size = False, None, 0, 1
    return get_algorithm(config, build_network, None, None)


def run_training_step(algorithm: Any, *batch: torch.Tensor, bfloat16: bool = False) -> None:
    """Run the body of semilearn's training loop, without the copies to a GPU."""
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        algorithm.out_dict, _ = algorithm.train_step(*batch)
    algorithm.hooks_dict["ParamUpdateHook"].after_train_step(algorithm)


def measure_step_seconds(
    batch: int, uratio: int, repeat_count: int, memory_format: torch.memory_format, bfloat16: bool
) -> float:
    sizes = {"batch_size": batch, "uratio": uratio}
    algorithm = build_algorithm("fixmatch", get_net_builder("wrn_28_2", False), sizes)
    model = algorithm.model.to(memory_format=memory_format).train()
    ema = EMA(model, algorithm.ema_m)
    ema.register()
    labels = torch.arange(batch) % 10
    labeled, weak, strong = (
        torch.randn(count, 3, 32, 32).contiguous(memory_format=memory_format)
        for count in (batch, batch * uratio, batch * uratio)
    )

    def run_step() -> None:
        run_training_step(algorithm, labeled, labels, weak, strong, bfloat16=bfloat16)
        ema.update()

    return measure_median_seconds(run_step, repeat_count, warmup_count=1)


def measure_augmentation_seconds(batch: int, uratio: int) -> float:
    """Time one batch's augmentation on one core, with semilearn's CIFAR transforms."""
    crop = transforms.RandomCrop(32, padding=4, padding_mode="reflect")
    geometric = [transforms.Resize(32), crop, transforms.RandomHorizontalFlip()]
    normalization = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    weak, strong = (
        transforms.Compose(geometric + extra + normalization) for extra in ([], [RandAugment(3, 5)])
    )
    strong.transforms[3].n = 2  # as many operations as ours
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    views = [weak] * (batch + batch * uratio) + [strong] * (batch * uratio)
    torch.set_num_threads(1)
    return measure_median_seconds(lambda: [view(Image.fromarray(pixels)) for view in views], 7)


if __name__ == "__main__":
    *arguments, has_bfloat16 = map(int, sys.argv[1:])
    configurations = {
        "as shipped": (torch.contiguous_format, False),
        "channels-last": (torch.channels_last, False),
    }
    if has_bfloat16:
        configurations["channels-last and bfloat16"] = torch.channels_last, True
    seconds = {
        name: measure_step_seconds(*arguments, *configuration)
        for name, configuration in configurations.items()
    }
    print(json.dumps(seconds | {"augmentation": measure_augmentation_seconds(*arguments[:2])}))
