"""The papers' trainers on pretrained backbones."""

import json
import tarfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from data_fixtures import format_flags, write_files
from forking import fork_cli
from image_fixtures import CLASS_COLORS, create_image, write_siglip
from interruption import assert_run_resumes_exactly
from text_fixtures import TOPICS, VOCABULARY, create_tickets, write_bert, write_csv

import fixmatch_boss
from fixmatch_boss.config.resolution import resolve_settings
from fixmatch_boss.config.settings import METHODS
from fixmatch_boss.trainers.assembly import build_finetuning_trainer
from libml.backbones.hub import load_backbone
from libml.backbones.trainable import TrainableBackbones
from libml.data.array_datasets import ArrayDataset, LabeledDataset
from libml.data.catalog import parse_split
from libml.modalities.text.benchmark_files import list_benchmark
from libml.modalities.text.views import corrupt_words
from libml.models.cosine_head import CosineHead
from libml.models.optimizers import Adam

SHORT_RUN = {"train_kimg": 0.014, "batch": 3, "uratio": 2}


def build_text_trainer(arch, xla=False, paraphrases=None, **changes):
    settings = resolve_settings(
        {"modality": "text", "arch": str(arch), "finetune": 1} | changes, True
    )
    backbone, generator = load_backbone(str(arch), 16), np.random.default_rng(0)
    head = CosineHead(np.eye(64), np.zeros(64), generator.normal(0, 9, (64, 3)), np.zeros(3))
    blocks = None if settings.finetune == "all" else int(settings.finetune)
    network = TrainableBackbones([backbone], blocks, head, 1, settings.dropout, xla, xla)
    items = ArrayDataset.from_array(
        backbone.tokenizer.encode_padded([text for text, _ in create_tickets(6, 0)])[:, None]
    )
    data = np.ones(3) / 3, LabeledDataset(items.select(slice(3)), np.arange(3)), items, paraphrases
    return build_finetuning_trainer(settings, network, [backbone.tokenizer], *data, xla)


def run_one_step(trainer, step=None):
    state = (step or trainer.step)(
        trainer.create_initial_state(), trainer.batches.get_batch(0), trainer.phase(0)
    )[0]
    return state["weights"].numpy()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_moves_the_last_block_and_nothing_before_it(text_job, method):
    trainer = build_text_trainer(text_job.arch, method=method)
    (before,), first = trainer.network.extract_models(trainer.network.initial_weights)
    (after,), head = trainer.network.extract_models(tf.constant(run_one_step(trainer)))
    old, new = before.read_weights(), after.read_weights()
    assert {name[:2] for name in old if not np.array_equal(old[name], new[name])} == {"1."}
    assert (
        np.array_equal(head.projection_matrix, first.projection_matrix)
        and before.identity != after.identity
    )


def test_meta_t_trains_all_of_bert_under_xla_in_bfloat16(tmp_path):
    arch = write_bert(tmp_path, depth=1)
    trainer = build_text_trainer(arch, True, method="meta_t", finetune="all", meta_hidden=7)
    (after,), _ = trainer.network.extract_models(
        tf.constant(run_one_step(trainer, trainer.compiled_step))
    )
    published = load_backbone(str(arch), 16).read_weights()["positions"]
    assert 0 < np.abs(after.read_weights()["positions"] - published).max() < 1e-3
    assert trainer.create_initial_state()["method"]["network"]["weights"].shape == [7 * 8 + 1]


def test_dropout_follows_the_seed_and_the_step(text_job):
    def compute_logits(step, **changes):
        trainer = build_text_trainer(text_job.arch, **changes)
        view = trainer.views.augment_batch(tf.constant(step), None, trainer.batches.get_batch(0))[0]
        return np.sort(trainer.forward(trainer.create_initial_state(), view)[0].numpy().ravel())

    assert np.array_equal(compute_logits(0), compute_logits(0)) and not np.allclose(
        compute_logits(0), compute_logits(1)
    )
    assert np.array_equal(compute_logits(0, dropout=0), compute_logits(1, dropout=0))


def test_adamw_matches_keras():
    weights, optimizer = keras.Variable([1.0, -2.0]), Adam(1e-12, decay=0.1)
    reference = keras.optimizers.AdamW(0.01, 0.1, epsilon=1e-12)
    state = {"weights": tf.constant([1.0, -2.0])} | optimizer.create_initial_state(weights.value)
    for gradient in tf.constant([[0.5, 3], [-1, 0.2], [0.1, 0.1]]):
        state = optimizer.apply_gradient(state, gradient, 0.01)
        reference.apply([gradient], [weights])
    np.testing.assert_allclose(state["weights"], weights.numpy(), atol=1e-5)


def test_a_strong_view_drops_and_masks_whole_words_or_is_the_paraphrase(text_job):
    tokenizer = load_backbone(str(text_job.arch), 16).tokenizer
    ids, draws = tokenizer.encode_padded(["my parcels is locked refunds"]), np.ones((1, 16), "f")
    draws[0, :2], draws[0, 3], draws[0, 6], draws[0, 7:] = 0, 0, 0.2, 0
    view = corrupt_words(ids, tokenizer, tokenizer.get_word_start_mask(), draws).numpy()[0]
    assert " ".join(VOCABULARY[n] for n in view[:7]) == "[CLS] my is locked [MASK] [MASK] [SEP]"
    assert (view[7:] == -1).all()
    paraphrases = np.repeat(ids[None], 18, axis=0)
    paraphrases[::2] = -1
    trainer = build_text_trainer(text_job.arch, paraphrases=paraphrases)
    strong = trainer.views.augment_batch(
        tf.constant(0), None, batch := trainer.batches.get_batch(0)
    )[2]
    assert ((strong.images.numpy() == ids).all(axis=(1, 2)) == batch.unlabeled.indices % 2).all()


@pytest.mark.parametrize("kind", ["texts", "images", "cached images"])
@pytest.mark.usefixtures("run_eagerly")
def test_fine_tuning_starts_from_the_frozen_head(kind, job, text_job, tmp_path):
    settings, new = text_job.flags, [text for text, _ in create_tickets(2, 50)]
    if kind != "texts":
        arch = f"{job.pretrained['arch']}+{write_siglip(tmp_path / 'siglip')}"
        settings = job.images | job.pretrained | {"arch": arch}
        new = [create_image(colour, 999) for colour in CLASS_COLORS.values()]
    settings = settings | {"precision": "float32"}
    frozen = fixmatch_boss.train(**settings, train_dir=tmp_path / "frozen")
    unchanged = fixmatch_boss.train(
        **settings | SHORT_RUN | ({"views": 0} if kind == "images" else {}),
        finetune=2,
        lr=0.01,
        blend=0,
        train_dir=tmp_path / "run",
    )
    assert unchanged.result["frozen_accuracy"] == frozen.accuracy and "doubtful" in unchanged.result
    np.testing.assert_allclose(
        *(run.predict(new).probabilities for run in (unchanged, frozen)), atol=0.04
    )


@pytest.mark.usefixtures("run_eagerly")
def test_resumed_run_equals_uninterrupted_run(text_job, tmp_path, cli):
    rows = [(text, f"please {text}") for text in text_job.truth]
    pool = write_csv(tmp_path / "pool.csv", ("text", "paraphrase"), *rows)
    arguments = format_flags(
        **text_job.flags | SHORT_RUN | {"unlabeled": pool}, finetune="all", lr=1e-3
    )
    assert "60 texts have a paraphrase" in assert_run_resumes_exactly(cli, arguments, tmp_path)
    assert fixmatch_boss.load(tmp_path / "resumed").accuracy == 1


def test_two_replicas_fine_tune(text_job, tmp_path):
    arguments = format_flags(
        **text_job.flags | SHORT_RUN, finetune=1, strategy="mirrored", train_dir=tmp_path
    )
    output, errors = fork_cli(*arguments).communicate()
    assert "2 replicas" in output and "Test accuracy: 100" in output, errors


def build_published_files(name):
    rows = [(text, list(TOPICS).index(topic)) for text, topic in create_tickets(20, 0)]
    if name == "imdb":
        paths = (f"{('neg', 'pos')[n % 2]}/{n}_3.txt" for n in range(len(rows)))
        files = {path: f"{text}<br />" for path, (text, _) in zip(paths, rows, strict=True)}
        parts = "train", "test"
        return {f"aclImdb/{p}/{k}": x.encode() for p in parts for k, x in files.items()}
    title = '"A ""title""",' * (name == "amazon5")
    lines = "".join(f'"{n % 5 + 1}",{title}"{text}\\nhelp"\n' for n, (text, _) in enumerate(rows))
    return {f"{name[:-1]}_review_full_csv/{part}.csv": lines.encode() for part in ("train", "test")}


@pytest.mark.parametrize("name", ["imdb", "amazon5", "yelp5"])
def test_published_texts_are_read_from_archive_or_directory(name, tmp_path):
    write_files(tmp_path / "loose", build_published_files(name))
    (directory,) = (tmp_path / "loose").iterdir()
    with tarfile.open(
        tmp_path / f"{directory.name}{'_v1' * (name == 'imdb')}.tar.gz", "w:gz"
    ) as packed:
        packed.add(directory, directory.name)
    split = parse_split(f"{name}.1@10-2")
    from_archive, from_directory = (
        list_benchmark(split, x, tmp_path / "cache") for x in (tmp_path, directory.parent)
    )
    assert from_archive == from_directory and from_archive.pool.labels is None
    assert (len(from_archive.labeled), len(from_archive.pool), len(from_archive.test)) == (
        10,
        58,
        60,
    )
    assert len(set(from_archive.labeled.labels)) == len(from_archive.classes)
    assert not [text for text in from_archive.pool.sources if "<br" in text or "\\" in text]


@pytest.mark.usefixtures("run_eagerly")
def test_the_table_of_texts_runs(text_job, tmp_path, cli):
    files = build_published_files("imdb")
    write_files(
        tmp_path,
        files
        | {k.replace("_3", "000_3"): x + k.encode() for k, x in files.items() if "/0_" not in k},
    )
    settings = format_flags(
        **SHORT_RUN, arch=text_job.arch, data_dir=tmp_path, out=tmp_path / "out"
    )
    process = cli(
        "table", "meta_t_text", "--only=imdb, error, 100 labels, meta_t", "--runs=1", *settings
    )
    assert "(1 of 5 runs) [7.20]" in process.stdout, process.stderr
    config = json.loads(next(tmp_path.glob("out/*/config.json")).read_text())["settings"]
    assert (config["lr"], config["meta_hidden"], config["start"]) == (1e-5, 1000, "fresh")
