"""The `table` command."""

from pathlib import Path
from typing import Any

from fixmatch_boss.reporting.formatting import format_command


def run_command(
    *names: str,
    out: str = "experiments/tables",
    dry_run: bool = False,
    only: str | None = None,
    runs: int | None = None,
    imagenet: str | None = None,
    **train_flags: Any,
) -> None:
    """Reproduce a paper's table, named after the flags. It also takes the flags of train."""
    from fixmatch_boss.papers.reproduction import Reproduction, get_launcher_command

    directory = Path(train_flags.pop("train_dir", out)).expanduser()
    imagenet_path = Path(imagenet).expanduser() if imagenet else None
    reproduction = Reproduction(" ".join(names), directory, imagenet_path, train_flags)
    commands = reproduction.list_commands(only, runs)
    reproduction.write_label_tables()
    if dry_run:
        return print(
            *(format_command(*get_launcher_command(), "train", **flags) for flags in commands),
            sep="\n",
        )
    reproduction.run_commands(commands)
    print(reproduction.format_table())
