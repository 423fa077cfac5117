"""Every flag of `train` has an effect, or is rejected where it has none."""

import functools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from data_fixtures import TINY_SETTINGS, build_tiny_trainer, format_flags, make_random_images
from image_fixtures import CLASS_COLORS, create_image, write_siglip
from interruption import load_checkpoint_state
from text_fixtures import TOPICS, write_csv

import fixmatch_boss
from fixmatch_boss import UserError
from fixmatch_boss.config.resolution import resolve_settings
from fixmatch_boss.config.settings import TRAIN_FLAGS
from fixmatch_boss.pipelines.monitor import Monitor
from fixmatch_boss.trainers.loop import ExecutionConfig
from libml.data.array_datasets import ArrayDataset, LabeledDataset

BASE_SETTINGS = {
    "confidence": 0.45,
    "delta": 0.01,
    "augment": "cta",
    "scales": 1,
    "count_window": 0,
}
BASE_SETTINGS |= {"align": 0.3}
STEP_FLAGS = {
    "method": "flexmatch",
    "recipe": "boss_paper",
    "seed": 2,
    "balance": 1,
    "delta": 0.3,
    "align": 0.1,
    "align_limit": 1e-4,
    "class_prior": "9,1,1",
    "count_window": 100,
    "confidence": 0.9,
    "wu": 2,
    "batch": 3,
    "uratio": 1,
    "train_kimg": 0.05,
    "lr": 0.1,
    "schedule": "steps",
    "wd": 0.1,
    "mom": 0.5,
    "optimizer": "muon",
    "augment": "rand",
    "cta_translation": "pixels",
    "cutout": 0.8,
    "mirror": True,
    "weak_pass": "joint",
    "arch": "resnet50",
    "filters": 2,
    "repeat": 2,
    "scales": 2,
    "image_size": 12,
}
AUGMENTATION_FLAGS = (
    "seed batch uratio augment cta_translation cutout mirror image_size recipe".split()
)
# These have dedicated tests, below or beside their features.
OTHER_FLAGS = """dataset imbalance head_labeled head_unlabeled ignore_class use_names class_names
modality max_tokens text_column finetune start views blend dropout paraphrase_column meta_hidden
self_train pretrain_epochs pretrain_batch meta_period guide labeled unlabeled test
path_column label_column replace_labels
train_dir from_run data_dir cache_dir strategy precision steps_per_call deterministic"""


@functools.cache
def get_base_trainer():
    return build_tiny_trainer(**BASE_SETTINGS)


def train_weights(flag_name, **overrides):
    """Return the weights after four steps, with the setup for a test of `flag_name`."""
    trainer = build_tiny_trainer(**BASE_SETTINGS | overrides)
    if flag_name in AUGMENTATION_FLAGS:  # eager augmentation is faster than compiling each variant
        views = trainer.views
        views.augment_batch, views.augment_probe = (
            views.augment_batch.python_function,
            views.augment_probe.python_function,
        )
    else:
        trainer.views = get_base_trainer().views
    state = trainer.create_initial_state()
    for step in range(4):
        state, _ = trainer.step(state, trainer.batches.get_batch(step))
    return state["weights"].numpy()


@functools.cache
def get_base_weights(is_eager):
    """Eager and compiled augmentation round differently, so each has its own reference."""
    return train_weights("augment" if is_eager else "lr")


def test_every_flag_has_a_test():
    assert {*STEP_FLAGS, *OTHER_FLAGS.split()} == set(TRAIN_FLAGS)
    sources = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("*.py"))
    for name in OTHER_FLAGS.split():
        assert re.search(rf'--{name}\b|\b{name}=|"{name}"', sources), f"no test passes --{name}"


@pytest.mark.parametrize("name", ["cutout", "wd"])
def test_the_same_flags_give_the_same_weights(name):
    """The control of the next test, which would otherwise pass on any nondeterminism."""
    expected = get_base_weights(name in AUGMENTATION_FLAGS)
    np.testing.assert_allclose(train_weights(name), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", STEP_FLAGS)
def test_a_flag_changes_the_weights(name):
    changes = {name: STEP_FLAGS[name]} | {
        "method": {"balance": 4},
        "arch": {"scales": None, "repeat": None, "filters": 2},
        "repeat": {"arch": "resnet"},
    }.get(name, {})
    if name in ("balance", "count_window"):  # these show only once several classes are accepted
        shared = {"confidence": 0.1, "align": 1}
        before, after = train_weights(name, **shared), train_weights(name, **shared | changes)
    else:
        before, after = get_base_weights(name in AUGMENTATION_FLAGS), train_weights(name, **changes)
    assert before.shape != after.shape or np.abs(before - after).max() > 1e-6


def test_a_pretrained_run_refuses_what_only_training_from_scratch_uses():
    usable = {"method", "recipe", "seed", "balance", "class_prior", "arch", "image_size"}
    for name in STEP_FLAGS.keys() - usable:
        with pytest.raises(UserError, match=f"--{name} has no effect"):
            resolve_settings({name: STEP_FLAGS[name]}, own_data=True)
    assert resolve_settings({}, own_data=True).to_dict().keys() <= usable | {
        "ignore_class",
        "use_names",
        "modality",
    }


def test_evaluating_between_steps_does_not_change_training(tmp_path_factory):
    images, labels = make_random_images(3, 8, 3, 3)
    test_sets = {"test": LabeledDataset(ArrayDataset.from_array(images), labels)}
    (evaluated, history), (unevaluated, _) = (
        Monitor(
            get_base_trainer(),
            ExecutionConfig(),
            list("abc"),
            held_out,
            tmp_path_factory.mktemp(name),
        ).run_training()
        for name, held_out in (("evaluated", test_sets), ("unevaluated", {}))
    )
    assert sum("accuracy" in entry for entry in history[:-1]) > 1
    for name in ("weights", "average", "statistics", "rates"):
        np.testing.assert_array_equal(evaluated.state[name], unevaluated.state[name])


@pytest.fixture
def train_with_flags(cli, tmp_path_factory):
    """Train on the command line, in a new directory, and return the run."""

    def train_run(*arguments, **settings):
        run_directory = tmp_path_factory.mktemp("run")
        process = cli(*arguments, *format_flags(train_dir=run_directory, **settings))
        assert process.returncode == 0, process.stderr
        return fixmatch_boss.load(run_directory)

    return train_run


def test_use_names_decides_whether_class_names_change_the_predictions(
    job, tmp_path, train_with_flags
):
    arch = f"{job.pretrained['arch']}+{write_siglip(tmp_path / 'siglip')}"
    # Two classes share a color, since clean clusters saturate the posterior whatever the names.
    labeled = shutil.copytree(job.images["labeled"], tmp_path / "labeled")
    (labeled / "twin").mkdir()
    create_image(CLASS_COLORS["007"], 77).save(labeled / "twin/0.png")
    settings = job.images | job.pretrained | {"arch": arch, "labeled": labeled}
    by_default, with_names, without_names = (
        train_with_flags(*flag, **settings).predict(job.images["test"]).probabilities
        for flag in ([], ["--use_names"], ["--nouse_names"])
    )
    np.testing.assert_array_equal(with_names, by_default)
    assert np.abs(np.log(with_names + 1e-30) - np.log(without_names + 1e-30)).max() > 1e-3


def test_ignore_class_makes_that_class_out_of_distribution(job, train_with_flags):
    inputs = {name: job.images[name] for name in ("labeled", "unlabeled")}
    run = train_with_flags("--ignore_class=007", **inputs, **job.pretrained)
    assert run.classes == ["<script>", "=1+1"]
    expected = ["unfamiliar" if job.truth[x] == "007" else "ok" for x in run.predictions.paths]
    assert run.predictions.status == expected


def test_path_column_and_label_column_select_the_columns(job, tmp_path, train_with_flags):
    rows = [
        (job.images["labeled"] / name / "only.png", f"first {index}", f"second {index}")
        for index, name in enumerate(CLASS_COLORS)
    ]
    header = "path", "scan", "label", "review"
    table = write_csv(tmp_path / "labels.csv", header, *(("missing.png", *row) for row in rows))
    inputs = {"labeled": table, "unlabeled": job.images["unlabeled"]}
    run = train_with_flags(path_column="scan", label_column="review", **inputs, **job.pretrained)
    assert run.classes == ["second 0", "second 1", "second 2"]


@pytest.mark.usefixtures("run_eagerly")
def test_the_long_tail_flags_set_the_class_sizes(train_with_flags):
    settings = TINY_SETTINGS | {"dataset": "digits-0", "train_kimg": 0.01, "guide": 0}
    run = train_with_flags(imbalance=4, head_labeled=8, head_unlabeled=40, **settings)
    label_counts = json.loads((run.directory / "review.json").read_text())["labels"]
    assert (label_counts["0"], label_counts["9"]) == (8, 2)
    assert len(run.predictions) == pytest.approx(40 * np.geomspace(1, 1 / 4, 10).sum(), abs=10)


def test_max_tokens_truncates_the_texts(text_job, text_run, train_with_flags):
    texts = [f"my the please help is my the {words}" for words in TOPICS.values()]
    truncated = train_with_flags("--max_tokens=8", **text_job.flags).predict(texts).probabilities
    assert np.ptp(truncated, axis=0).max() < 1e-6
    assert np.ptp(text_run.predict(texts).probabilities, axis=0).max() > 0.1


@pytest.mark.usefixtures("run_eagerly")
def test_paraphrase_column_selects_the_strong_views(text_job, tmp_path, train_with_flags):
    rows = [(text, f"please {text}") for text in text_job.truth]
    settings = text_job.flags | {"finetune": 1, "train_kimg": 0.02, "confidence": 0.3, "lr": 0.01}

    def train_on_column(column_name, *arguments):
        pool = write_csv(tmp_path / f"{column_name}.csv", ("text", column_name), *rows)
        run = train_with_flags(*arguments, **settings | {"unlabeled": pool})
        return load_checkpoint_state(run.directory)["state/weights"]

    selected = train_on_column("rewrite", "--paraphrase_column=rewrite")
    np.testing.assert_array_equal(selected, train_on_column("paraphrase"))
    assert np.abs(selected - train_on_column("rewrite")).max() > 1e-4


def test_guide_mixes_the_teacher_into_the_pseudo_labels(train_with_flags):
    settings = TINY_SETTINGS | {"image_size": 16, "train_kimg": 0.05, "confidence": 0.5}
    guided, unguided = (
        load_checkpoint_state(train_with_flags(f"--guide={fraction}", **settings).directory)
        for fraction in (1, 0)
    )
    # An untrained network is below the threshold, and a confident teacher lifts it above.
    assert guided["state/method/accepted"].sum() > unguided["state/method/accepted"].sum() + 5
    assert np.abs(guided["state/weights"] - unguided["state/weights"]).max() > 1e-4


def test_the_flags_page_lists_every_flag(request):
    page = (request.config.rootpath / "docs/flags.md").read_text(encoding="utf-8")
    assert not [name for name in TRAIN_FLAGS if f"`--{name.removesuffix('_run')}`" not in page]
