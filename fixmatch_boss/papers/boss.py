"""Smith and Conovaloff's tables. The published values are test accuracy in percent."""

import functools
from collections.abc import Iterator
from typing import Any

from fixmatch_boss.papers.cells import Cell, Flags, repeat_with_seeds
from libml.data.catalog import BENCHMARKS

_TABLE_1 = """
29 98 71 89 97 16 98 97 97 97 79
28 99 70 43 97 89 98 97 98 0 72
96 98 63 20 97 96 98 87 98 97 86
29 98 65 10 96 32 98 97 97 96 72
28 97 70 46 96 48 53 76 96 97 72
80 98 71 52 97 92 98 87 98 97 82
28 99 75 54 95 86 95 86 96 94 83
"""
# FixMatch, balance 1 to 4, then self-training with 5, 10, 20 and 40 more images per class.
_TABLE_2 = """
79±1 91.4±2 90±5 84±6 88±2 94.8±0.1 95.2±0.1 95.2±0.1 95.2±0.1
74±5 91.8±1 90±3 88±2 80±14 93.6±0.2 95.1±0.1 95.1±0.3 95.1±0.2
86±1 92.8±0.2 91±2 91±3 92.8±0.1 94.6±0.5 94.8±0.5 94.9±0.1 95.2±0.1
74±8 77.7±0.3 81±6 81±8 90±7 94.9±0.1 94.9±0.4 94.9±0.5 95.1±0.3
69±7 86±7 89±6 83±10 90±3 89.6±0.3 95.2±0.1 95.2±0.2 95.2±0.1
82±0.6 91.5±1 92±0.7 91.8±1 92±1 94.6±0.1 95.1±0.2 94.7±0.1 94.9±0.1
78±0.1 91.7±0.3 92.3±0.8 91.1±2.5 93±0.3 94.9±0.1 94.7±0.2 94.9±0.1 95.1±0.1
"""
_TABLE_3 = """
95.9±3 97.4±0.2 96.4±0.9 95.7±1.6 96.8±0.1 97.9 97.9 97.9 97.8
91.5±3 97.4±0.1 97.1±0.1 97.1±0.1 95.6±0.1 94.1 97.9 97.6 97.7
93.9±0.1 97.3±0.3 97.2±0.2 92±7 91.3±0.3 97.8 97.9 97.8 97.9
89.2±12 96.5±0.6 90±10 89±11 83±16 97.6 96.7 97.0 98.0
"""
# Set, balance, wd, lr, Δ, wu, τ, accuracy, description.
_TABLE_4 = """
1 3 8e-4 0.06 0 1 0.9 84±6 instabilities
1 3 8e-4 0.06 0 0.5 0.9 87±1 lower wu
2 4 8e-4 0.06 0.25 1 0.95 80±14 instabilities
2 4 6e-4 0.04 0.1 1 0.95 94.5±0.1 lower delta, wd, lr
4 1 8e-4 0.06 0.25 1 0.9 77.5±0.1 local minimum
4 1 8e-4 0.06 0.3 1 0.95 93.2±0.2 higher delta, confidence
4 2 8e-4 0.06 0 1 0.9 81±6 local minimum
4 2 8e-4 0.06 0 2 0.9 92±2 higher wu
4 3 8e-4 0.06 0 1 0.9 81±8 local minimum
4 3 8e-4 0.06 0 2 0.9 88±3 higher wu
5 1 8e-4 0.06 0.25 1 0.95 86±7 instabilities
5 1 8e-4 0.06 0.1 1 0.95 90.7±0.1 lower delta
5 2 8e-4 0.06 0 1 0.9 89±6 instabilities
5 2 8e-4 0.06 0 0.75 0.9 91.7±1 lower wu
5 3 8e-4 0.06 0 1 0.9 83±10 instabilities
5 3 6e-4 0.04 0 1 0.9 93.5±2 lower wd, lr
"""


def list_table1_cells() -> Iterator[Cell]:
    """Yield the per-class accuracy of FixMatch on each CIFAR-10 prototype set."""
    for set_number, published_values in _parse_rows(_TABLE_1):
        runs = _list_runs("cifar10", set_number, 0)[:2]
        for name, published in zip(BENCHMARKS["cifar10"].classes, published_values, strict=False):
            yield Cell(
                f"set {set_number}",
                name,
                published,
                runs,
                functools.partial(_get_class_accuracy, name),
            )
        yield Cell(f"set {set_number}", "mean", published_values[-1], runs, is_reference=True)


def list_table2_cells() -> Iterator[Cell]:
    """Yield class balancing and self-training on CIFAR-10."""
    return _list_balancing_cells("cifar10", _TABLE_2, first_round_balances=(1, 1, 4, 4, 4, 4, 4))


def list_table3_cells() -> Iterator[Cell]:
    """Yield class balancing and self-training on SVHN."""
    return _list_balancing_cells("svhn", _TABLE_3, first_round_balances=(1, 1, 1, 1))


def list_table4_cells() -> Iterator[Cell]:
    """Yield the hyperparameter changes against instabilities and local minima."""
    for _, (set_number, balance, *values) in _parse_rows(_TABLE_4):
        names = "wd", "lr", "delta", "wu", "confidence"
        overrides = dict(zip(names, map(float, values[:5]), strict=True))
        runs = [run | overrides for run in _list_runs("cifar10", int(set_number), int(balance))]
        row = f"set {set_number}, balance {balance}: {' '.join(values[6:])}"
        yield Cell(row, "accuracy", values[5], runs, is_reference=True)


def list_supervised_cells() -> Iterator[Cell]:
    """Yield the fully supervised results. They use FixMatch's settings, as the paper has none."""
    for name, published in (("cifar10", "94.9"), ("svhn", "98.26±0.04")):
        yield Cell(
            name,
            "every label",
            published,
            repeat_with_seeds(4, dataset=f"{name}-1", method="supervised"),
        )


def _parse_rows(table: str) -> Iterator[tuple[int, list[str]]]:
    return enumerate((line.split() for line in table.strip().splitlines()), 1)


def _list_runs(name: str, set_number: int, balance: int) -> list[Flags]:
    method = {"method": "boss", "balance": balance} if balance else {"method": "fixmatch"}
    return repeat_with_seeds(4, dataset=f"{name}p.{set_number}@10-1", **method)


def _get_class_accuracy(name: str, result: dict[str, Any]) -> float:
    return result["class_accuracy"][name]


def _list_balancing_cells(
    name: str, table: str, first_round_balances: tuple[int, ...]
) -> Iterator[Cell]:
    for set_number, published_values in _parse_rows(table):
        for balance, published in enumerate(published_values[:5]):
            column = f"balance {balance}" if balance else "FixMatch"
            runs = _list_runs(name, set_number, balance)
            yield Cell(f"set {set_number}", column, published, runs, is_reference=not balance)
        for promoted_count, published in zip((5, 10, 20, 40), published_values[5:], strict=True):
            first_round_runs = _list_runs(name, set_number, first_round_balances[set_number - 1])
            runs = [
                first_round | {"self_train": promoted_count, "from": first_round}
                for first_round in first_round_runs
            ]
            yield Cell(f"set {set_number}", f"+{promoted_count}", published, runs)
