"""Replays our steps in semilearn and prints the max errors. Arguments: method, recording."""

import json
import math
import sys

import numpy as np
import torch
from semilearn_step import build_algorithm, run_training_step
from torch import nn
from torch.nn import functional

# The convolutions of the network `small`: input channels, output channels, kernel size, stride.
CONVOLUTIONS = (1, 16, 5, 2), (16, 32, 3, 2), (32, 32, 3, 1), (32, 64, 3, 2), (64, 64, 3, 1)


class SmallNetwork(nn.Module):
    """Its parameters have our shapes and order, so that the flat weight vectors match."""

    def __init__(self, flat_weights: np.ndarray, class_count: int) -> None:
        super().__init__()
        shapes = [
            s
            for i, o, kernel_size, _ in CONVOLUTIONS
            for s in ((kernel_size, kernel_size, i, o), (o,), (o,))
        ]
        shapes += [(64, class_count), (class_count,)]
        tensors = torch.tensor(flat_weights).split([math.prod(shape) for shape in shapes])
        self.parts = nn.ParameterList(x.reshape(s) for x, s in zip(tensors, shapes, strict=True))

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        x, parts = pixels.permute(0, 3, 1, 2) * 2 / 255 - 1, iter(self.parts)
        for _, _, kernel_size, stride in CONVOLUTIONS:
            padding = kernel_size - 1 - (x.shape[-1] - 1) % stride  # TensorFlow's `same`
            x = functional.pad(x, (padding // 2, padding - padding // 2) * 2)
            x = functional.conv2d(x, next(parts).permute(3, 2, 0, 1), stride=stride)
            x = functional.batch_norm(
                x, None, None, next(parts), next(parts), True, eps=1e-3
            ).relu()
        features = x.mean((2, 3))
        return {"logits": features @ next(parts) + next(parts), "feat": features}


def compute_errors(method: str, recording: dict[str, np.ndarray]) -> list[float]:
    setting_names = {"lr": "lr", "momentum": "mom", "weight_decay": "wd", "ema_p": "decay"}
    setting_names |= {"ulb_dest_len": "pool", "num_train_iter": "length", "p_cutoff": "confidence"}
    settings = {peer_name: recording[name].item() for peer_name, name in setting_names.items()}
    settings |= {"num_warmup_iter": 0, "ent_loss_ratio": 0.001, "use_quantile": False}
    algorithm = build_algorithm(
        method, lambda num_classes, **_: SmallNetwork(recording["first"], num_classes), settings
    )
    consistency_loss, masks, errors = algorithm.consistency_loss, [], []

    def record_mask(*arguments, mask):
        masks.append(mask.numpy())
        return consistency_loss(*arguments, mask=mask)

    algorithm.consistency_loss = record_mask
    for step_index, weights_before in enumerate([recording["first"], *recording["weights"][:-1]]):
        labeled, weak, strong = (
            torch.tensor(recording[key][step_index]) for key in ("labeled", "weak", "strong")
        )
        labels, indices = (
            torch.tensor(recording[key][step_index]).long() for key in ("labels", "indices")
        )
        # Reset only the weights: rounding errors alone make the runs diverge within a few steps.
        nn.utils.vector_to_parameters(torch.tensor(weights_before), algorithm.model.parameters())
        run_training_step(
            algorithm, labeled, labels, *[indices] * (method == "flexmatch"), weak, strong
        )
        update = recording["weights"][step_index] - weights_before
        mask_error = np.abs(masks[step_index] - recording["masks"][step_index]).max()
        loss_error = abs(algorithm.out_dict["loss"].item() - recording["losses"][step_index])
        update_error = np.linalg.norm(
            _flatten_weights(algorithm) - weights_before - update
        ) / np.linalg.norm(update)
        errors.append((mask_error, loss_error, update_error))
    return [*np.max(errors, axis=0).tolist(), float(np.median(errors, axis=0)[-1])]


def _flatten_weights(algorithm) -> np.ndarray:
    return torch.cat([part.detach().ravel() for part in algorithm.model.parameters()]).numpy()


if __name__ == "__main__":
    print(json.dumps(compute_errors(sys.argv[1], dict(np.load(sys.argv[2])))))
