"""Times a plain PyTorch FixMatch step on WRN-28-2, with no augmentation. Arguments: B and μ."""

import json
import sys

import torch
from common import measure_median_seconds
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


def build_activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(0.1, inplace=True))


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            build_activation(in_channels),
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            build_activation(out_channels),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
        )
        projection = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
        self.shortcut = nn.Identity() if in_channels == out_channels else projection

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.shortcut(x) + self.branch(x)


def measure_step_seconds(labeled_count: int, unlabeled_count: int, mode: str) -> float:
    on_gpu = torch.cuda.is_available()
    device, torch.backends.cudnn.benchmark = "cuda" if on_gpu else "cpu", True
    widths = [16, *[32] * 4, *[64] * 4, *[128] * 4]
    blocks = (
        ResidualBlock(a, b, 1 + (16 < a < b)) for a, b in zip(widths, widths[1:], strict=False)
    )
    head = build_activation(128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1, bias=False), *blocks, *head)
    model = model.to(device, memory_format=torch.channels_last)
    ema_model = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    optimizer = torch.optim.SGD(model.parameters(), 0.03, 0.9, weight_decay=5e-4, nesterov=True)
    images = torch.randn(labeled_count + 2 * unlabeled_count, 3, 32, 32)
    images = images.to(device, memory_format=torch.channels_last)
    labels, repeat_count = torch.arange(labeled_count, device=device) % 10, 20 if on_gpu else 1

    def compute_loss(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            labeled_logits, weak_logits, strong_logits = model(images).split(
                [labeled_count, unlabeled_count, unlabeled_count]
            )
            confidence, pseudo_labels = weak_logits.detach().softmax(1).max(1)
            losses = functional.cross_entropy(strong_logits, pseudo_labels, reduction="none")
            return (
                functional.cross_entropy(labeled_logits, labels)
                + (losses * (confidence >= 0.95)).mean()
            )

    forward = compute_loss if mode == "eager" else torch.compile(compute_loss, mode=mode)

    def run_steps() -> None:
        for _ in range(repeat_count):
            optimizer.zero_grad()
            loss = forward(images)
            loss.backward()
            optimizer.step()
            ema_model.update_parameters(model)
        loss.item()

    return measure_median_seconds(run_steps, 5) / repeat_count


if __name__ == "__main__":
    sizes = list(map(int, sys.argv[1:]))
    print(
        json.dumps(
            {mode: measure_step_seconds(*sizes, mode) for mode in ("eager", "reduce-overhead")}
        )
    )
