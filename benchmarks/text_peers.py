"""Texts against sentence-transformers (speed), transformers (outputs, gradients) and SetFit."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from common import describe_hardware, run_peer, run_train_command
from sets import EmbeddedDataset, write_dataset_files

from fixmatch_boss.few_shot.neighbors import normalize_rows
from fixmatch_boss.pipelines.backbones import Backbones
from libml.backbones.catalog import DEFAULT_TEXT_BACKBONE, get_spec
from libml.backbones.embedder import Embedder
from libml.backbones.hub import load_backbone
from libml.data.dataset import open_dataset
from libml.distributed.runtime import start_tensorflow
from libml.io.tables import write_table
from libml.modalities.text.modality import TextModality

ARCHS = "e5-small minilm mpnet minilm-multilingual bert-base FacebookAI/roberta-base".split()
ARCHS += ["distilbert/distilbert-base-uncased"]
TIMED_CHARACTER_COUNT = 100_000  # per dataset
MAX_TOKENS = 256  # the peer truncates, and reads no chunks


def compare_embeddings(
    options: argparse.Namespace, arch: str, texts: list[str], precision: str
) -> str:
    table_path, output_path, spec = (
        options.temp_directory / "texts.csv",
        options.temp_directory / "out.npy",
        get_spec(arch),
    )
    texts = [" ".join(text.split()).lstrip("=+-@'") for text in texts]
    write_table(table_path, [["text"], *zip(texts, strict=True)])
    flags = spec.repository, spec.prefix, table_path, MAX_TOKENS, output_path
    peer_result, expected = (
        run_peer(options.peer_python, "texts.py", "encode", *flags),
        normalize_rows(np.load(output_path)),
    )
    backbones = Backbones.from_arch(
        arch, options.temp_directory, precision, modality="text", max_tokens=MAX_TOKENS
    )
    embedder, manifest = (
        Embedder(backbones.embedder.encoders, None),
        TextModality().list_items(texts),
    )
    embedder(manifest.select(range(min(32, len(texts)))))
    start = time.perf_counter()
    actual = embedder(manifest)[0].array[:, : expected.shape[1]]
    our_result, cosines = (
        len(texts) / (time.perf_counter() - start),
        np.sum(actual * expected, axis=1),
    )
    summary = (
        f"{our_result:.0f} against {peer_result:.0f} texts/s ({our_result / peer_result:.2f}x), "
    )
    return summary + f"cosine {cosines.mean():.4f}, max error {np.abs(actual - expected).max():.0e}"


def compare_speed(options: argparse.Namespace) -> None:
    for path in options.sets:
        texts = open_dataset(path, "labeled", modality="text").sources
        texts = texts[
            : max(300, np.searchsorted(np.cumsum(list(map(len, texts))), TIMED_CHARACTER_COUNT))
        ]
        print(path.stem, compare_embeddings(options, options.arch, texts, "int8"), flush=True)


def compare_outputs(options: argparse.Namespace) -> None:
    texts = [
        text
        for path in options.sets
        for text in open_dataset(path, "labeled", modality="text").sources[:3]
    ]
    for arch in ARCHS:
        print(arch, compare_embeddings(options, arch, [*texts, "Größe 猫?"], "float32"), flush=True)


def compare_gradients(options: argparse.Namespace) -> None:
    start_tensorflow()
    import tensorflow as tf

    from libml.backbones.trainable import TrainableBackbones
    from libml.models.cosine_head import CosineHead

    backbone, labels = load_backbone("bert-base", 64), np.arange(8) % 4
    token_ids = backbone.tokenizer.encode_padded(
        open_dataset(options.sets[0], "labeled", modality="text").sources[:8]
    )
    kernel = np.random.default_rng(0).normal(0, 9, (768, 4)).astype("f")
    input_path, output_path = (
        options.temp_directory / "batch.npz",
        options.temp_directory / "gradients.npz",
    )
    np.savez(input_path, token_ids, kernel, labels)
    expected = run_peer(
        options.peer_python,
        "texts.py",
        "gradients",
        get_spec("bert-base").repository,
        input_path,
        output_path,
    )
    head = CosineHead(np.eye(2 * 768, 768), np.zeros(768), kernel, np.zeros(4))
    network = TrainableBackbones([backbone], None, head, 1)
    with tf.GradientTape() as tape:
        tape.watch(weights := network.initial_weights)
        logits = network.forward_train(weights, tf.constant(token_ids[:, None]), tf.zeros([8, 0]))[
            0
        ]
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    our_gradients, peer_gradients = (
        network._unflatten_weights(tape.gradient(loss, weights))[0],
        np.load(output_path),
    )
    pairs = [
        (our_gradients["token_embed.kernel"], peer_gradients["embeddings.word_embeddings.weight"].T)
    ]
    for layer_index in range(12):
        for part, name, scale in (
            (
                "query.kernel",
                "attention.self.query",
                1 / 8,
            ),  # our kernel includes 1/sqrt(head size)
            ("key.kernel", "attention.self.key", 1),
            ("value.kernel", "attention.self.value", 1),
            ("out_proj.kernel", "attention.output.dense", 1),
            ("fc1.kernel", "intermediate.dense", 1),
            ("fc2.kernel", "output.dense", 1),
            ("norm1.scale", "attention.output.LayerNorm", 1),
            ("norm2.scale", "output.LayerNorm", 1),
        ):
            pairs.append(
                (
                    scale * our_gradients[f"{layer_index}.{part}"],
                    peer_gradients[f"encoder.layer.{layer_index}.{name}.weight"].T,
                )
            )
    max_error = max(
        np.linalg.norm(actual - reference) / np.linalg.norm(reference)
        for actual, reference in pairs
    )
    print(f"Loss {loss:.6f} against {expected:.6f}; max relative gradient error {max_error:.0e}")


def compare_setfit(options: argparse.Namespace) -> None:
    """Time both from process start to pool predictions: cold cache, 8 labels per class."""
    spec = get_spec(options.arch)
    for path in options.sets:
        for seed in options.seeds:
            directory = options.temp_directory / f"{path.stem}-{seed}"
            flags = write_dataset_files(EmbeddedDataset.load(path, options), 8, seed, directory)
            our_result = run_train_command(
                directory / "run", *flags, f"--arch={options.arch}", f"--cache_dir={directory}/c"
            )
            start = time.perf_counter()
            peer_result = run_peer(
                options.peer_python,
                "texts.py",
                "setfit",
                spec.repository,
                spec.prefix,
                directory,
                seed,
            )
            seconds = time.perf_counter() - start
            print(
                f"{path.stem}, seed {seed}:",
                f"ours {our_result['accuracy']:.1%} in {our_result['wall']:.1f} s,",
                end=" ",
            )
            print(
                f"SetFit {peer_result:.1%} in {seconds:.0f} s",
                f"({seconds / our_result['wall']:.1f}x)",
                flush=True,
            )


def main() -> None:
    parts = {
        "speed": compare_speed,
        "outputs": compare_outputs,
        "gradients": compare_gradients,
        "setfit": compare_setfit,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="an interpreter with sentence-transformers and setfit")
    parser.add_argument("part", choices=parts)
    EmbeddedDataset.add_arguments(parser)
    parser.set_defaults(arch=DEFAULT_TEXT_BACKBONE)
    options = parser.parse_args()
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as temp_directory:
        options.temp_directory = Path(temp_directory)
        parts[options.part](options)


if __name__ == "__main__":
    main()
