"""The `Modality` of images."""

import base64
import hashlib
import io
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from libml.data.filesystem import escape_filename
from libml.data.manifest import Manifest, Modality, list_directory
from libml.data.path_resolution import format_relative_path
from libml.errors import DecodeError, UserError
from libml.io.files import is_path
from libml.io.rows import is_image_struct
from libml.io.tables import is_table
from libml.io.threads import map_prefetched
from libml.modalities.image import high_bit_depth
from libml.modalities.image.decoding import (
    Source,
    decode_rgb,
    describe_unsupported_format,
    has_image_header,
    read_raw_channels,
)
from libml.modalities.image.tables import list_image_table

log = logging.getLogger(__name__)
_PREVIEW_SIZE = 160
_RANGE_SAMPLE_SIZE = 256  # the images from which a run's value ranges are measured


@dataclass(frozen=True)
class ImageModality(Modality):
    """Images from files, bytes, arrays or Pillow."""

    # The scale of high-bit-depth images. None decodes as run format 1 did.
    value_ranges: high_bit_depth.ValueRanges | None = ()

    modality_name = "image"
    column_name = "path"
    media_type = "image/webp"
    validation_shape = 64, 64, 3
    prompts = "a photo of {}.", "a close-up photo of a {}."
    suffixes = tuple(
        "jpg jpeg jpe jfif png webp bmp tif tiff gif heic heif avif ppm pgm pbm".split()
    )

    @classmethod
    def from_state(cls, fitted_state: Any) -> "ImageModality":
        """Restore a modality from its `fitted_state` after a round trip through JSON."""
        return cls(None if fitted_state is None else tuple(map(tuple, fitted_state)))

    @property
    def fitted_state(self) -> Any:
        return self.value_ranges

    @property
    def version(self) -> object:
        return 1 if self.value_ranges is None else (2, *self.value_ranges)

    def fit_manifests(self, *manifests: Manifest) -> "ImageModality":
        """Measure the value ranges on the first manifest that has high-bit-depth images."""

        def measure_image(source: Source) -> tuple[str, high_bit_depth.ValueRange] | None:
            with suppress(DecodeError):
                if (values := read_raw_channels(source)) is not None and values.dtype != np.uint8:
                    return high_bit_depth.get_sample_type(values), high_bit_depth.measure_range(
                        values
                    )
            return None

        for manifest in manifests:
            rows = range(len(manifest))[:: len(manifest) // _RANGE_SAMPLE_SIZE + 1]
            image_ranges = map_prefetched(measure_image, (manifest.sources[row] for row in rows))
            if value_ranges := high_bit_depth.merge_ranges(filter(None, image_ranges)):
                for value_range in value_ranges:
                    log.info("High-bit-depth %s images: %g is black and %g is white.", *value_range)
                return ImageModality(value_ranges)
        return self

    def is_english(self, manifest: Manifest) -> bool:
        return True

    def list_items(self, source: Any) -> Manifest:
        """List a directory, a file, a Pillow image, an array, a list of these, or a table."""
        if is_table(source):
            return list_image_table(source, self)
        if is_path(source) and not os.path.isfile(Path(source).expanduser()):
            return list_directory(Path(source).expanduser(), self)
        if is_path(source) or isinstance(source, Image.Image | bytes) or is_image_struct(source):
            source = [source]
        elif hasattr(source, "__array__") and (array := np.asarray(source)).dtype.kind not in "OU":
            return self._list_array(array)
        if not isinstance(source, Iterable) or isinstance(source, Mapping):
            type_name = type(source).__name__
            raise UserError(f"Images must be paths, arrays or Pillow images, not {type_name}.")
        names, sources = [], []
        for index, item in enumerate(source):
            if is_image_struct(item):
                item = item["bytes"] or item["path"]
            if not is_path(item):
                names.append(str(index))
                is_tensor = hasattr(item, "__array__") and not isinstance(item, Image.Image)
                sources.append(np.asarray(item) if is_tensor else item)
            elif os.path.isfile(path := Path(item).expanduser()):
                names.append(escape_filename(os.fspath(item)))
                sources.append(path)
            else:
                files = list_directory(path, self)
                names += [f"{escape_filename(path.as_posix())}/{name}" for name in files.names]
                sources += [files.sources[row] for row in range(len(files))]
        return Manifest(self, names, sources)

    def is_item_file(self, path: Path) -> bool:
        if path.suffix[1:].lower() in self.suffixes:
            return True
        return not self.explain_unsupported_format(path) and has_image_header(path)

    def explain_unsupported_format(self, path: Path) -> str | None:
        with suppress(OSError):
            return describe_unsupported_format(path)
        return None

    def format_cell(self, source: Path, table_path: Path) -> str:
        return format_relative_path(source, table_path)

    def read_inline_table(self, source: Any, options: object) -> None:
        return None

    def hash_item(self, source: Source) -> bytes:
        if not isinstance(source, Path):
            return hashlib.sha256(self._serialize_image(source)).digest()
        with open(source, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def decode_item(self, source: Source, shape: tuple[int, ...]) -> np.ndarray:
        """Resize the image, without cropping, to a uint8 array of (height, width, channels)."""
        height, width, channel_count = shape
        image = decode_rgb(source, height, self.value_ranges)
        image = image.convert("L" if channel_count == 1 else "RGB")
        return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)).reshape(shape)

    def render_preview(self, source: Source, max_bytes: int) -> str:
        """Return a base64 WebP thumbnail, downscaled until the WebP fits in `max_bytes`."""
        size = _PREVIEW_SIZE
        while len(webp := self.render_item(source, size)) > max_bytes and size >= 16:
            size = size * 3 // 4
        return base64.b64encode(webp).decode()

    def render_item(self, source: Source, max_size: int) -> bytes:
        """Return a WebP of at most `max_size` pixels per side: gray if `source` is unreadable."""
        try:
            image = decode_rgb(source, max_size // 2, self.value_ranges)
        except DecodeError:
            image = Image.new("RGB", (8, 8), "gray")
        scale = min(1, max_size / max(image.size))
        width, height = (max(1, round(scale * length)) for length in image.size)
        image = image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)
        buffer = io.BytesIO()
        image.save(buffer, "WEBP", quality=90 if max(image.size) < 65 else 75, method=2)
        return buffer.getvalue()

    def _serialize_image(self, source: Source) -> bytes:
        if isinstance(source, bytes):
            return source
        if (values := read_raw_channels(source)) is not None and self.value_ranges is not None:
            return repr((values.shape, values.dtype)).encode() + values.tobytes()
        image = decode_rgb(source, 0, self.value_ranges)
        return repr(image.size).encode() + image.tobytes()

    def _list_array(self, images: np.ndarray) -> Manifest:
        if images.ndim == 2 or (images.ndim == 3 and images.shape[2] in (1, 3, 4)):
            images = images[None]
        elif images.ndim == 3 and len(images) in (3, 4):
            raise UserError(
                f"An array of shape {images.shape} is ambiguous. Pass [array] for one image with "
                "its channels first, or list(array) for several grayscale images."
            )
        if images.dtype != np.uint8 or images.ndim not in (3, 4):
            raise UserError(
                "An array of images must be uint8, from 0 to 255, with shape (count, height, "
                f"width) or (count, height, width, channels). Got {images.dtype} {images.shape}."
            )
        return Manifest(self, list(map(str, range(len(images)))), images)


IMAGE_MODALITY = ImageModality()
