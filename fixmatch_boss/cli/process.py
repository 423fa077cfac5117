"""Process-wide settings, which only the command line may change."""

import atexit
import gc
import io
import logging
import sys
import warnings
from typing import TextIO

from PIL import Image
from tqdm import tqdm

from fixmatch_boss.config.messages import FlagFormatter
from libml.modalities.image.decoding import MAX_PIXELS


class _TqdmLogHandler(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(self.stream):
            super().emit(record)


def configure_process(stream: TextIO) -> None:
    """Configure garbage collection, Pillow, the output encoding, and logging to `stream`."""
    # Imports create a million long-lived objects, which each collection would traverse.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # corrupt EXIF fields
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # for non-ASCII names
    for package in ("fixmatch_boss", "libml"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_TqdmLogHandler(stream)], False
        logger.handlers[0].setFormatter(FlagFormatter())
        logger.setLevel(logging.INFO)
