"""The `export` command."""

import logging

import fixmatch_boss

log = logging.getLogger(__name__)


def run_command(*, train_dir: str, out: str, format: str = "saved_model") -> None:
    """Write a run's model as a SavedModel, or a LiteRT, ONNX or Keras file."""
    fixmatch_boss.load(train_dir).export(out, format)
    log.info("Wrote %s", out)
