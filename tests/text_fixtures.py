"""Text fixtures: synthetic support tickets, and a tiny BERT that separates their topics."""

import csv
import json

import numpy as np
from image_fixtures import create_random_weights
from safetensors.numpy import save_file

TOPICS = {
    "billing": "invoice refund charge billing payment",
    "<script>": "parcel courier late address script",
    "=login": "password locked login account reset",
}
STOP_WORDS = "my the please help is".split()
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*SPECIAL_TOKENS, *" ".join(TOPICS.values()).split(), *STOP_WORDS, "##s", "##ed", "猫"]


def create_ticket(topic, seed):
    generator = np.random.default_rng(seed)
    words = [*generator.choice(TOPICS[topic].split(), 6), *generator.choice(STOP_WORDS, seed % 3)]
    return " ".join(generator.permutation(words))


def create_tickets(count_per_topic, first_seed):
    topics = list(TOPICS) * count_per_topic
    return [(create_ticket(topic, first_seed + n), topic) for n, topic in enumerate(topics)]


def write_csv(path, *rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_text_dataset(directory, pool_per_class=20):
    """Write three CSV files. Return their paths by setting, and the pool's labels by text."""
    pool = create_tickets(pool_per_class, 100)
    rows = [(f"T-{n}", text, -n) for n, (text, _) in enumerate(pool)]
    return {
        "labeled": write_csv(directory / "labeled.csv", ("text", "label"), *create_tickets(1, 0)),
        "unlabeled": write_csv(directory / "tickets.csv", ("id", "text", "label"), *rows),
        "test": write_csv(directory / "test.csv", ("text", "label"), *create_tickets(8, 1000)),
    }, dict(pool)


def write_bert(directory, width=32, depth=2):
    layers = {"bert.embeddings.LayerNorm": (width,)}
    block = {f"attention.self.{part}": (width, width) for part in ("query", "key", "value")}
    block |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    block |= {"intermediate.dense": (2 * width, width), "output.dense": (width, 2 * width)}
    block |= {"output.LayerNorm": (width,)}
    for index in range(depth):
        layers |= {f"bert.encoder.layer.{index}.{name}": shape for name, shape in block.items()}
    sizes = {"word": len(VOCABULARY), "position": 24, "token_type": 2}
    shapes = {f"bert.embeddings.{k}_embeddings.weight": (n, width) for k, n in sizes.items()}
    weights = create_random_weights(shapes, layers)
    words = weights["bert.embeddings.word_embeddings.weight"]
    for first in range(
        len(SPECIAL_TOKENS), len(SPECIAL_TOKENS) + 15, 5
    ):  # a topic's words get similar embeddings
        words[first : first + 5] += 3 * words[first]
    directory.mkdir(parents=True, exist_ok=True)
    save_file(weights, directory / "model.safetensors")
    config = {"model_type": "bert", "hidden_size": width, "num_hidden_layers": depth}
    config |= {"num_attention_heads": 2, "max_position_embeddings": 24}
    (directory / "config.json").write_text(json.dumps(config))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100, "vocab": {x: n for n, x in enumerate(VOCABULARY)}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": x, "special": True} | flags for n, x in enumerate(SPECIAL_TOKENS)
        ],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "model": model,
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    return directory
