"""Image fixtures: synthetic datasets, and tiny DINOv2 and SigLIP models with random weights."""

import csv
import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

# Class names that HTML, a spreadsheet or a parser could misinterpret.
CLASS_COLORS = {"007": (220, 40, 40), "<script>": (40, 200, 60), "=1+1": (50, 60, 220)}
EXTRA_CLASS_COLORS = {"NA": (230, 220, 40), "猫": (40, 220, 220), "café": (200, 50, 210)}


def create_image(color, seed):
    """Return a 32x24 image of `color` with seeded noise."""
    generator = np.random.default_rng(seed)
    patches = np.array(color) + generator.normal(0, 28, (4, 4, 3))
    return Image.fromarray(patches.clip(0, 255).astype(np.uint8)).resize((32, 24))


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_image_dataset(directory, colors=CLASS_COLORS, pool_per_class=40):
    """Write labeled, unlabeled and test images. Return the pool's labels by relative path."""
    true_labels, seeds = {}, iter(range(10**6))
    for class_index, (name, color) in enumerate(colors.items()):
        save_image(create_image(color, next(seeds)), directory / "labeled" / name / "only.png")
        for index in range(8):
            save_image(create_image(color, next(seeds)), directory / "test" / name / f"{index}.png")
        for index in range(pool_per_class):
            path = f"día {index % 2}/写真 {index * len(colors) + class_index}.png"
            save_image(create_image(color, next(seeds)), directory / "unlabeled" / path)
            true_labels[path] = name
    return true_labels


def read_table(path):
    """Return the CSV's rows as dicts, without the apostrophe that escapes a formula."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [{k: v.removeprefix("'") for k, v in row.items()} for row in csv.DictReader(file)]


def write_label_table(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return path


def create_dinov2_weights(width=16, depth=4, patch=7, grid=4):
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, grid**2 + 1, width),
    }
    layers = {"embeddings.patch_embeddings.projection": (width, 3, patch, patch)}
    layers["layernorm"] = (width,)
    for index in range(depth):
        block = {
            f"attention.attention.{part}": (width, width) for part in ("query", "key", "value")
        }
        block |= {"attention.output.dense": (width, width), "norm1": (width,), "norm2": (width,)}
        block |= {"mlp.fc1": (2 * width, width), "mlp.fc2": (width, 2 * width)}
        layers |= {f"encoder.layer.{index}.{name}": shape for name, shape in block.items()}
        shapes |= {f"encoder.layer.{index}.layer_scale{n}.lambda1": (width,) for n in (1, 2)}
    config = {"model_type": "dinov2", "hidden_size": width, "num_hidden_layers": depth}
    config |= {"num_attention_heads": 2, "patch_size": patch, "layer_norm_eps": 1e-6}
    return config, create_random_weights(shapes, layers)


def create_random_weights(shapes, layers):
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator, weights = np.random.RandomState(0), {}
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and not name.endswith("bias")
        std = np.prod(shape[1:]) ** -0.5 if len(shape) in (2, 4) else 0.1
        weights[name] = (is_scale + std * generator.randn(*shape)).astype(np.float32)
    return weights


def write_siglip(directory, width=16, depth=4, patch=7):
    """Write a tiny SigLIP with random weights and a tokenizer with one token per ASCII byte."""
    layers, vision, text = {}, "vision_model.", "text_model."
    for tower in (vision, text):
        for index in range(depth):
            block = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
            block |= {"layer_norm1": (width,), "layer_norm2": (width,)}
            block |= {"mlp.fc1": (2 * width, width), "mlp.fc2": (width, 2 * width)}
            layers |= {f"{tower}encoder.layers.{index}.{n}": shape for n, shape in block.items()}
    head = {"attention.out_proj": (width, width), "layernorm": (width,)}
    head |= {"mlp.fc1": (2 * width, width), "mlp.fc2": (width, 2 * width)}
    layers |= {f"{vision}head.{name}": shape for name, shape in head.items()}
    layers |= {f"{vision}embeddings.patch_embedding": (width, 3, patch, patch)}
    layers |= {f"{vision}post_layernorm": (width,), f"{text}final_layer_norm": (width,)}
    layers |= {f"{text}head": (width, width)}
    shapes = {
        f"{vision}embeddings.position_embedding.weight": (16, width),
        f"{vision}head.probe": (1, 1, width),
        f"{vision}head.attention.in_proj_weight": (3 * width, width),
        f"{vision}head.attention.in_proj_bias": (3 * width,),
        f"{text}embeddings.position_embedding.weight": (32, width),
        f"{text}embeddings.token_embedding.weight": (128, width),
    }
    directory.mkdir(parents=True, exist_ok=True)
    save_file(create_random_weights(shapes, layers), directory / "model.safetensors")
    tower = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": 2}
    config = {"text_config": tower, "vision_config": tower | {"patch_size": patch}}
    (directory / "config.json").write_text(json.dumps(config | {"model_type": "siglip"}))
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": {chr(n): n for n in range(128)}, "merges": []},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    return directory


def write_dinov2(directory):
    """Write a tiny DINOv2 with random weights."""
    config, weights = create_dinov2_weights()
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(weights, directory / "model.safetensors")
    return directory
