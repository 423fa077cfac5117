"""The `train` command."""

from typing import Any

import fixmatch_boss


def run_command(**settings: Any) -> None:
    """Train a classifier, or resume a run. This is the default command."""
    fixmatch_boss.train(**settings)
