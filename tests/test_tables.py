import shlex
import shutil
import subprocess

import numpy as np
import pytest
from conftest import ROOT
from data_fixtures import (
    TINY_SETTINGS,
    build_tiny_trainer,
    format_flags,
    make_published_files,
    read_all_files,
    write_files,
)

from fixmatch_boss.config.resolution import resolve_settings
from fixmatch_boss.papers.reproduction import TABLES

# Set, balance, weight decay, learning rate, Δ, λu and τ, as the paper prints them.
TABLE_4 = [
    (1, 3, 8e-4, 0.06, 0, 1, 0.9),
    (1, 3, 8e-4, 0.06, 0, 0.5, 0.9),
    (2, 4, 8e-4, 0.06, 0.25, 1, 0.95),
    (2, 4, 6e-4, 0.04, 0.1, 1, 0.95),
    (4, 1, 8e-4, 0.06, 0.25, 1, 0.9),
    (4, 1, 8e-4, 0.06, 0.3, 1, 0.95),
    (4, 2, 8e-4, 0.06, 0, 1, 0.9),
    (4, 2, 8e-4, 0.06, 0, 2, 0.9),
    (4, 3, 8e-4, 0.06, 0, 1, 0.9),
    (4, 3, 8e-4, 0.06, 0, 2, 0.9),
    (5, 1, 8e-4, 0.06, 0.25, 1, 0.95),
    (5, 1, 8e-4, 0.06, 0.1, 1, 0.95),
    (5, 2, 8e-4, 0.06, 0, 1, 0.9),
    (5, 2, 8e-4, 0.06, 0, 0.75, 0.9),
    (5, 3, 8e-4, 0.06, 0, 1, 0.9),
    (5, 3, 6e-4, 0.04, 0, 1, 0.9),
]


def list_dry_run_commands(name, *arguments):
    output = subprocess.check_output(
        [ROOT / f"scripts/{name}.sh", "--dry-run", *arguments], text=True
    )
    words = (shlex.split(line)[3:] for line in output.splitlines())
    return [dict(flag[2:].split("=", 1) for flag in line) for line in words]


def test_table_4s_commands_are_its_published_rows():
    names = "balance", "wd", "lr", "delta", "wu", "confidence"
    rows = [
        (int(run["dataset"][9]), *(float(run[name]) for name in names))
        for run in list_dry_run_commands("boss_table4", "--runs=1")
    ]
    assert rows == TABLE_4


@pytest.mark.parametrize(
    "name, cells, runs",
    [
        ("boss_table1", 7 * 11, 7 * 2),
        ("boss_table2", 7 * 9, 7 * 9 * 4),
        ("boss_table3", 4 * 9, 4 * 9 * 4),
        ("boss_supervised", 2, 8),
        ("meta_t_cifar10", 9, 45),
        ("meta_t_cifar100", 9, 45),
        ("meta_t_svhn", 5, 25),
        ("meta_t_stl10", 3, 15),
        ("meta_t_long_tail", 18, 90),
    ],
)
def test_the_counts_of_cells_and_runs(name, cells, runs):
    assert len(list(TABLES[name]())) == cells
    assert len({run["train_dir"] for run in list_dry_run_commands(name)}) == runs


def test_self_training_starts_from_the_balance_printed_in_bold():
    runs = list_dry_run_commands("boss_table2", "--runs=1", "--only=+5")
    balances = {run["train_dir"]: run["balance"] for run in runs[:7]}
    assert "".join(balances[run["from"]] for run in runs[7:]) == "1144444"


def test_meta_t_defaults_to_its_papers_settings():
    settings = resolve_settings({"dataset": "cifar100.1@400-1", "method": "meta_t"})
    assert (settings.batch, settings.uratio, settings.steps, settings.filters, settings.wd) == (
        32,
        6,
        300 * 1024,
        128,
        1e-3,
    )
    assert (settings.schedule, settings.augment, settings.balance) == ("steps", "rand", 0)


def test_quoted_cells_run_with_their_sources_settings():
    for run in list_dry_run_commands("meta_t_cifar100", "--runs=1"):
        settings = resolve_settings({name: run[name] for name in ("dataset", "method", "recipe")})
        expected = (
            (300 * 1024, 192, "rand") if settings.method == "meta_t" else (2**20, 448, "rand3")
        )
        assert (settings.steps, settings.unlabeled_batch, settings.augment, settings.filters) == (
            *expected,
            128,
        )


def test_rand3_cuts_out_boxes_of_any_size_up_to_half_the_side():
    trainer = build_tiny_trainer(augment="rand3", image_size=16, uratio=20)
    state = trainer.create_initial_state()
    view, chosen, _ = trainer.views._make_strong_view(
        trainer.batches.get_batch(0).unlabeled, state["step"], 2, None
    )
    areas = (view.images.numpy() == 127).all(axis=3).sum(axis=(1, 2))
    assert chosen.shape[1] == 3 and {0, 4, 16, 49} <= set(areas) and np.median(areas) < 25


@pytest.mark.usefixtures("run_eagerly")
def test_a_short_run_fills_its_cell_and_is_not_repeated(tmp_path, cli):
    write_files(tmp_path / "data", make_published_files("svhn", 60)[0])
    short = format_flags(
        data_dir=tmp_path / "data",
        out=tmp_path / "runs",
        arch="small",
        runs=1,
        **TINY_SETTINGS | {"train_kimg": 0.1},
    )
    command = ["table", "meta_t_svhn", "--only=40 labels, flexmatch", *short]
    table = cli(*command).stdout
    assert "(1 of 5 runs) [8.19]" in table and "not run [2.89]" in table
    assert "Settings were changed from the published ones" in table
    before = read_all_files(tmp_path / "runs")
    assert table.endswith(cli(*command).stdout) and read_all_files(tmp_path / "runs") == before


@pytest.mark.usefixtures("run_eagerly")
def test_the_imagenet_table_runs_from_class_directories(job, tmp_path, cli):
    for part in ("train", "val"):
        shutil.copytree(job.images["test"], tmp_path / "imagenet" / part)
    short = format_flags(
        imagenet=tmp_path / "imagenet", out=tmp_path / "runs", image_size=16, batch=4
    )
    tiny = format_flags(arch="small", filters=2, train_kimg=0.01)
    process = cli("table", "meta_t_imagenet", "--only=fixmatch, 1%", *short, *tiny)
    assert "100.0 [74.4]" in process.stdout, process.stderr
