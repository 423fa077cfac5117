"""Decoding an image file or an in-memory image to 8-bit RGB."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from libml.errors import DecodeError
from libml.io.dependencies import is_installed
from libml.modalities.image import high_bit_depth
from libml.modalities.image.high_bit_depth import ValueRanges

Source = Path | bytes | np.ndarray | Image.Image
File = Path | io.BytesIO
MAX_PIXELS = 210_000_000  # admits a 200-megapixel phone photo
# An allowlist, because some of Pillow's other plugins run external programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")  # at offset 4
_HEADER_BYTES = 132  # DICOM's signature ends here
_UNSUPPORTED_SUFFIXES = {
    "DICOM": "dcm dicom",
    "NIfTI": "nii",
    "A proprietary microscopy format": "czi nd2 lif oib ims",
    "Camera RAW": "cr2 cr3 nef arw dng orf raf rw2",
    "JPEG 2000": "jp2 j2k",
    "JPEG XL": "jxl",
    "FITS": "fits fit",
    "OpenEXR": "exr",
    "Photoshop": "psd",
    "SVG": "svg",
    "PDF": "pdf",
}
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MAX_MISSING_ROW_FRACTION = 0.1  # of a truncated JPEG
_MIN_WHITE_VALUE = 240  # a foreground this bright would be invisible on a white background


def decode_rgb(
    source: Source, target_size: int, value_ranges: ValueRanges | None = ()
) -> Image.Image:
    """Decode an image to RGB, with its EXIF orientation applied. Raises `DecodeError`.

    Parameters
    ----------
    source : Path, bytes, uint8 ndarray or PIL image
    target_size : int
        A JPEG is downscaled while decoding, to at least twice this many pixels per side.
    value_ranges : ValueRanges or None
        The scale of high-bit-depth images. None decodes as run format 1 did, so that stored runs
        keep their predictions.
    """
    with _translate_errors(source):
        if value_ranges is None:
            return _convert_as_format_1(_load_image(source, target_size))
        if (values := read_raw_channels(source)) is not None:
            return _flatten_alpha(
                _convert_array(high_bit_depth.scale_to_uint8(values, value_ranges))
            )
        return _flatten_alpha(_load_image(source, target_size))


def read_raw_channels(source: Source) -> np.ndarray | None:
    """Return the unscaled (height, width, channels) values, or None if Pillow decodes correctly.

    Pillow clips or truncates high-bit-depth values, and misreads a TIFF's extra samples.
    """
    if isinstance(source, np.ndarray):
        return None
    with _translate_errors(source):
        if isinstance(source, Image.Image):
            if source.mode[0] not in "IF":
                return None
            return np.asarray(_apply_orientation(source))[..., None]
        header = _read_header(source)
        if header[:4] in _TIFF_SIGNATURES:
            return high_bit_depth.read_tiff(_wrap_bytes(source), MAX_PIXELS)
        if header[:4] == b"\x89PNG" and header[24:25] == b"\x10":  # IHDR bit depth of 16
            with _open_image(_wrap_bytes(source)):  # enforces the pixel limit
                return high_bit_depth.read_png(_wrap_bytes(source))
        if header[:2] in (b"P2", b"P5", b"Pf"):
            return read_raw_channels(_load_image(source, MAX_PIXELS))
        return None


def has_image_header(path: Path) -> bool:
    """Return whether the file's header is that of a supported format, whatever its extension."""
    try:
        if _read_header(path)[:4] not in _TIFF_SIGNATURES:
            _open_image(path).close()
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)
    return True


def describe_unsupported_format(source: Source) -> str | None:
    """Return a message if `source` is in a known but unsupported image format."""
    suffix = source.suffix[1:].lower() if isinstance(source, Path) else ""
    formats = _UNSUPPORTED_SUFFIXES.items()
    name = next((name for name, suffixes in formats if suffix in suffixes.split()), None)
    header = _read_header(source) if not name and isinstance(source, Path | bytes) else b""
    if header[128:] == b"DICM":
        name = "DICOM"
    if header[4:12] in _HEIF_SIGNATURES and not is_installed("pillow_heif"):
        return "HEIC needs the package pillow-heif: install it, or convert the file to JPEG"
    return name and f"{name} is not supported: convert it to PNG or TIFF"


@contextmanager
def _translate_errors(source: Source) -> Iterator[None]:
    """Convert any decoding error to `DecodeError`."""
    try:
        yield
    except MemoryError:
        raise DecodeError("there is not enough memory to decode it") from None
    except Image.DecompressionBombError:
        # Pillow raises at twice MAX_IMAGE_PIXELS, which the importing program may have left low.
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        raise DecodeError(f"it is past the limit of {limit:,} pixels") from None
    except UnidentifiedImageError:
        reason = describe_unsupported_format(source) or "it is not an image in a known format"
        raise DecodeError(reason) from None
    except Exception as error:  # Pillow's plugins raise many exception types on corrupt files
        raise DecodeError(getattr(error, "strerror", None) or str(error)) from None


def _wrap_bytes(source: Path | bytes) -> File:
    return io.BytesIO(source) if isinstance(source, bytes) else source


def _read_header(source: Path | bytes) -> bytes:
    if isinstance(source, bytes):
        return source[:_HEADER_BYTES]
    with open(source, "rb") as file:
        return file.read(_HEADER_BYTES)


def _open_image(file: File) -> Image.Image:
    try:
        image: Image.Image = Image.open(file, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        if not is_installed("pillow_heif"):  # it may be removed, for its GPL encoder
            raise
        import pillow_heif

        if isinstance(file, io.BytesIO):
            file.seek(0)
        if not pillow_heif.is_supported(file):
            raise
        # Registering this plugin with Pillow would affect the whole process.
        image = pillow_heif.HeifImageFile(file)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def _load_image(source: Source, target_size: int) -> Image.Image:
    if isinstance(source, np.ndarray):
        return _convert_array(source)
    if isinstance(source, Image.Image):
        return _apply_orientation(source)
    with _open_image(_wrap_bytes(source)) as image:
        image.draft(None, (2 * target_size, 2 * target_size))
        try:
            image.load()
        except OSError:
            is_jpeg = image.format in ("JPEG", "MPO")
            if not is_jpeg or not (recovered := _recover_truncated_jpeg(source, target_size)):
                raise
            image = recovered
        return _apply_orientation(image)


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Return `image` transposed by its EXIF orientation, or unchanged if the EXIF is corrupt.

    `ImageOps.exif_transpose` also serializes the other tags, and fails on one of the wrong type.
    """
    image.load()  # for a TIFF, this applies the orientation and deletes the tag
    try:
        method = _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's EXIF parser raises many exception types
        return image
    if method is None:
        return image
    transposed = image.transpose(method)
    # Without the metadata, decoding the result cannot apply the orientation a second time.
    transposed.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return transposed


def _recover_truncated_jpeg(source: Path | bytes, target_size: int) -> Image.Image | None:
    """Return the image, or None if more than `_MAX_MISSING_ROW_FRACTION` of it is missing."""
    content = source if isinstance(source, bytes) else source.read_bytes()
    # After an appended EOI marker, libjpeg fills the missing rows with mid-gray.
    image = _open_image(io.BytesIO(content + b"\xff\xd9"))
    image.draft(None, (2 * target_size, 2 * target_size))
    last_rows = np.asarray(image)[-max(2, round(_MAX_MISSING_ROW_FRACTION * image.height)) :]
    return None if np.isin(last_rows, (127, 128)).all() else image


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:  # channels first
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8 or not array.size or array.shape[2:] not in ((), (2,), (3,), (4,)):
        raise ValueError(
            "an array must be uint8, with shape (height, width) or (height, width, 1, 3 or 4), "
            f"but got {array.dtype} {array.shape}"
        )
    return Image.fromarray(array)


def _flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite over white, or over black if the foreground is white.

    The preprocessing recipe in docs/exports.md must match this.
    """
    if image.has_transparency_data:
        pixels = np.asarray(image := image.convert("RGBA"))
        alpha = pixels[..., 3]
        # A true alpha channel is mostly 0 or 255. Another fourth channel, such as infrared, is not.
        if np.isin(alpha, (0, 255)).mean() >= 0.5:
            is_white = alpha.any() and pixels[alpha > 0, :3].mean() >= _MIN_WHITE_VALUE
            background = Image.new("RGBA", image.size, "black" if is_white else "white")
            image = Image.alpha_composite(background, image)
    return image.convert("RGB")


def _convert_as_format_1(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":
        values, max_value = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= max_value:
            raise ValueError(f"its 32-bit values are not all between 0 and {max_value}")
        values = np.where(values == image.info.get("transparency"), max_value, values)
        image = Image.fromarray(np.rint(values * (255 / max_value)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
