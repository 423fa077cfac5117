"""A classifier from one label per class.

Importing this package is quick and changes nothing in the process: each name loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fixmatch_boss.config.version import __version__
from libml.errors import UserError

if TYPE_CHECKING:
    from fixmatch_boss.few_shot.estimator import FewLabelClassifier
    from fixmatch_boss.pipelines.embed import embed
    from fixmatch_boss.pipelines.train import train
    from fixmatch_boss.runs.run import load

__all__ = ["FewLabelClassifier", "UserError", "__version__", "embed", "load", "train"]
_MODULES = {
    "FewLabelClassifier": "few_shot.estimator",
    "embed": "pipelines.embed",
    "load": "runs.run",
    "train": "pipelines.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
