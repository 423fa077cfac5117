"""Files for the images that a table holds in its cells."""

import hashlib
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from libml.io.files import write_atomically


def extract_embedded_images(sources: Sequence[Any], cache_dir: Path) -> list[Any]:
    """Replace each encoded image of `sources` with a file in `cache_dir`, which has the same id.

    Label stores and the tables that users fill in refer to an image by its path.
    """

    def extract_image(content: bytes) -> Path:
        path = cache_dir / "embedded-images" / hashlib.sha256(content).hexdigest()[:32]
        with suppress(OSError, Image.DecompressionBombError), Image.open(io.BytesIO(content)) as x:
            path = path.with_suffix(f".{x.format}".lower())
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
        return path

    return [extract_image(x) if isinstance(x, bytes) else x for x in sources]
