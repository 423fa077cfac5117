"""Running a table's cells, and formatting the results beside the published values."""

import dataclasses
import gc
import hashlib
import logging
import re
import statistics
import sys
from pathlib import Path

from fixmatch_boss.config.methods import load_custom_method
from fixmatch_boss.config.resolution import resolve_settings
from fixmatch_boss.config.scopes import is_custom_method
from fixmatch_boss.config.settings import SETTINGS
from fixmatch_boss.papers import boss, meta_t
from fixmatch_boss.papers.cells import Cell, Flags
from fixmatch_boss.pipelines.train import train
from fixmatch_boss.reporting.formatting import PROGRAM, format_command
from fixmatch_boss.runs.directory import RESULT
from fixmatch_boss.runs.migrations import select_hashed_settings
from libml.errors import DivergenceError, UserError
from libml.io.files import read_json

log = logging.getLogger(__name__)
TABLES = {
    "boss_table1": boss.list_table1_cells,
    "boss_table2": boss.list_table2_cells,
    "boss_table3": boss.list_table3_cells,
    "boss_table4": boss.list_table4_cells,
    "boss_supervised": boss.list_supervised_cells,
    "meta_t_cifar10": meta_t.list_cifar10_cells,
    "meta_t_cifar100": meta_t.list_cifar100_cells,
    "meta_t_svhn": meta_t.list_svhn_cells,
    "meta_t_stl10": meta_t.list_stl10_cells,
    "meta_t_long_tail": meta_t.list_long_tail_cells,
    "meta_t_text": meta_t.list_text_cells,
}
_FLAGS_SET_BY_TABLE = {"dataset", "seed", "labeled", "unlabeled", "test", "from_run"}


class Reproduction:
    """One published table and the runs that reproduce it.

    Parameters
    ----------
    name : str
        A key of `TABLES`, or `meta_t_imagenet`.
    output_directory : Path
        The parent of the run directories.
    imagenet_directory : Path or None
        Required for `meta_t_imagenet` only.
    overrides : dict
        Flags of `train`, applied to every run on which they have an effect. A custom `method`
        and its hyperparameters apply only to an additional column.
    """

    def __init__(
        self, name: str, output_directory: Path, imagenet_directory: Path | None, overrides: Flags
    ) -> None:
        self._name, self._overrides = name, dict(overrides)
        self._output_directory, self._imagenet_directory = output_directory, imagenet_directory
        self._runs_by_directory: dict[str, Flags] = {}
        if name not in (*TABLES, "meta_t_imagenet"):
            raise UserError(
                f"There is no table {name!r}. The tables are {', '.join(TABLES)}, meta_t_imagenet."
            )
        if (name in TABLES) == bool(imagenet_directory):
            raise UserError("meta_t_imagenet needs --imagenet, and no other table takes it.")
        if fixed := overrides.keys() & _FLAGS_SET_BY_TABLE:
            raise UserError(f"The table sets --{min(fixed)}. Select runs with --only and --runs.")
        if imagenet_directory:
            self.cells = list(meta_t.list_imagenet_cells(imagenet_directory, output_directory))
        else:
            self.cells = list(TABLES[name]())
        self._method_flags: Flags = {}
        if is_custom_method(method := overrides.get("method", "")):
            self._add_method_column(method)
        used = {flag for cell in self.cells for flag in self._build_flags(cell.runs[0])}
        if unused := self._overrides.keys() - used:
            raise UserError(f"--{min(unused)} has no effect on any cell of {name}.")

    def list_commands(self, only: str | None, runs: int | None) -> list[Flags]:
        """Return each run's flags once, with first rounds before the runs that depend on them.

        `only` is a substring of the cells' names, and `runs` the maximum of seeds per cell.
        """
        cells = [cell for cell in self.cells if (only or "") in f"{cell.row}, {cell.column}"]
        if not cells:
            example = f"{self.cells[0].row}, {self.cells[0].column}"
            raise UserError(f"--only={only} matches no cell name. One name is {example!r}.")
        requested = [run for cell in cells for run in cell.runs[:runs]]
        ordered = [run.get("from", run) for run in requested] + requested
        self._runs_by_directory = {self._build_flags(run)["train_dir"]: run for run in ordered}
        return list(map(self._build_flags, self._runs_by_directory.values()))

    def write_label_tables(self) -> None:
        """Write the label tables that the runs read."""
        if self._imagenet_directory:
            meta_t.write_imagenet_labels(self._imagenet_directory, self._output_directory)

    def run_commands(self, commands: list[Flags]) -> None:
        """Train each unfinished run in `commands`, as returned by `list_commands`."""
        for command in commands:
            # Rebuilt, since a custom method's source may have been edited during earlier runs.
            flags = self._build_flags(self._runs_by_directory[command["train_dir"]])
            is_blocked = "from" in flags and not (Path(flags["from"]) / RESULT).exists()
            if is_blocked or (Path(flags["train_dir"]) / RESULT).exists():
                continue
            log.info("%s", format_command(PROGRAM, "train", **flags))
            try:
                train(**flags)
            except DivergenceError as error:  # the other cells do not depend on this one
                log.warning("%s", error)
            gc.collect()

    def format_table(self) -> str:
        """Return the table in Markdown, with the results of the finished runs."""
        columns = list(dict.fromkeys(cell.column for cell in self.cells))
        rows: dict[str, dict[str, str]] = {}
        for cell in self.cells:
            published = f" [{cell.published}]" if cell.published else ""
            rows.setdefault(cell.row, {})[cell.column] = self._format_result(cell) + published
        grid = [["", *columns], ["---"] * (len(columns) + 1)]
        grid += [[row, *(texts.get(name, "") for name in columns)] for row, texts in rows.items()]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = [f"{self._name}, in percent: ours, mean ± deviation of final models [published]"]
        lines += ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in grid]
        if changed := {name: value for name, value in self._overrides.items() if name in SETTINGS}:
            lines.append(
                f"Settings were changed from the published ones: {format_command(**changed)}"
            )
        if self._method_flags:
            lines.append(f"The last column is {format_command(**self._method_flags)}")
        return "\n".join(lines)

    def _add_method_column(self, method: str) -> None:
        """Add a copy of each row's reference cell that runs the custom `method`."""
        for name in ("method", *load_custom_method(method).hyperparameters):
            if name in self._overrides:
                self._method_flags[name] = self._overrides.pop(name)
        references = [cell for cell in self.cells if cell.is_reference]
        if not references:
            raise UserError(f"{self._name} is fully supervised, so it has no column for --method.")
        for cell in references:
            runs = [run | self._method_flags for run in cell.runs]
            self.cells.append(dataclasses.replace(cell, column=method, published="", runs=runs))

    def _format_result(self, cell: Cell) -> str:
        paths = [Path(self._build_flags(run)["train_dir"]) / RESULT for run in cell.runs]
        values = [100 * cell.get_metric(read_json(path)) for path in paths if path.exists()]
        if not values:
            return "not run"
        text = f"{statistics.mean(values):.1f}"
        text += f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return text + f" ({len(values)} of {len(paths)} runs)" * (len(values) < len(paths))

    def _build_flags(self, run: Flags) -> Flags:
        """Return all flags of `run`. `train_dir` hashes the settings, so tables share runs."""
        flags = run | self._overrides
        setting_names = {*SETTINGS, *self._method_flags}
        requested = {name: value for name, value in flags.items() if name in setting_names}
        settings = resolve_settings(requested, "labeled" in run, self._overrides).to_dict()
        flags = {k: v for k, v in flags.items() if k in run or k in settings or k not in SETTINGS}
        if "from" in run:
            flags["from"] = self._build_flags(run["from"])["train_dir"]
        dataset = run.get("dataset") or Path(run["labeled"]).stem
        name = re.sub(r"[^\w.@-]", "_", f"{dataset}-{settings['method']}-seed{settings['seed']}")
        digest = hashlib.sha256(repr(select_hashed_settings(settings)).encode()).hexdigest()[:8]
        return flags | {"train_dir": str(self._output_directory / f"{name}-{digest}")}


def get_launcher_command() -> list[str]:
    """Return the command that started this program, valid in any working directory."""
    return [sys.executable, str(Path(sys.argv[0]).absolute())]
