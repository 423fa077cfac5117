"""Reading and scaling images of more than 8 bits per channel, which Pillow clips or truncates."""

import io
import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from libml.errors import DecodeError

log = logging.getLogger(__name__)
ValueRange = tuple[float, float]  # the values that map to 0 and to 255
ValueRanges = tuple[tuple[str, float, float], ...]  # ("integer" or "float", low, high)
_OUTLIER_FRACTION = 0.001  # of the pixels at each end of the histogram, such as hot pixels
_LOW_CONTRAST_SPAN = 0.1  # as a fraction of the shared range
_MAX_LOW_CONTRAST_FRACTION = 0.1  # of the images, before a warning
_MAX_SAMPLED_PIXELS = 250_000
# EXIF orientation -> (counterclockwise quarter turns, whether to then flip horizontally)
_ORIENTATIONS = {
    2: (0, True),
    3: (2, False),
    4: (2, True),
    5: (3, True),
    6: (3, False),
    7: (1, True),
    8: (1, False),
}


def read_tiff(file: Path | io.BytesIO, max_pixels: int) -> np.ndarray | None:
    """Return oriented values of shape (height, width, 1 to 4), or None to leave it to Pillow."""
    import tifffile  # slow to import

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        # Bits 0 and 2 of the subfile type mark thumbnails and masks.
        page_count = sum(not frame.aspage().subfiletype & 0b101 for frame in tiff.pages)
        if page_count > 1:
            raise DecodeError(f"it is a TIFF of {page_count} pages: save one page as its own file")
        channel_count = page.samplesperpixel
        is_plain_8_bit = page.bitspersample <= 8 and not page.extrasamples
        if page.photometric > tifffile.PHOTOMETRIC.RGB or is_plain_8_bit:
            return None
        if channel_count > 4:
            raise DecodeError(
                f"it is a TIFF of {channel_count} {page.dtype} channels: save 1 or 3 of them as a "
                "TIFF or PNG"
            )
        if page.imagewidth * page.imagelength > max_pixels:
            raise DecodeError(f"it is past the limit of {max_pixels:,} pixels")
        values = page.asarray()
        if channel_count > 1:
            values = np.moveaxis(values, page.axes.index("S"), -1)
        else:
            values = values[..., None]
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            values[..., 0] = _get_max_value(values.dtype) - values[..., 0]
        quarter_turns, is_flipped = _ORIENTATIONS.get(page.tags.valueof("Orientation"), (0, False))
        return np.rot90(values, quarter_turns)[:, :: -1 if is_flipped else 1]


def read_png(file: Path | io.BytesIO) -> np.ndarray:
    """Return a PNG's values at their full bit depth, with shape (height, width, channels)."""
    import imagecodecs  # slow to import

    content = file.read_bytes() if isinstance(file, Path) else file.getvalue()
    return np.atleast_3d(imagecodecs.png_decode(content))


def get_sample_type(values: np.ndarray) -> str:
    """Return "float" or "integer". Each sample type has its own range in `ValueRanges`."""
    return "float" if values.dtype.kind == "f" else "integer"


def measure_range(values: np.ndarray) -> ValueRange:
    """Return the range of one image of shape (height, width, channels), excluding outliers."""
    stride = max(1, int((values.shape[0] * values.shape[1] / _MAX_SAMPLED_PIXELS) ** 0.5))
    sample = _get_color_channels(values)[::stride, ::stride]
    if not (sample := sample[np.isfinite(sample)]).size:
        raise DecodeError("none of its values is finite")
    low, high = np.quantile(sample.astype(float), [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION])
    return (float(low), float(high)) if high > low else (float(sample.min()), float(sample.max()))


def merge_ranges(image_ranges: Iterable[tuple[str, ValueRange]]) -> ValueRanges:
    """Merge images' (sample type, range) pairs into one range per sample type.

    Normalizing each image separately would erase classes that differ only in brightness.
    """
    ranges_by_type: dict[str, list[ValueRange]] = {}
    for sample_type, image_range in image_ranges:
        ranges_by_type.setdefault(sample_type, []).append(image_range)
    merged = []
    for sample_type, ranges in sorted(ranges_by_type.items()):
        lows, highs = np.transpose(ranges)
        typical_range = np.quantile(lows, 0.1), np.quantile(highs, 0.9)
        # One outlier image must not darken all the others.
        inliers = np.array(
            [r for r in ranges if not _is_outlier(r, *typical_range)] or [typical_range]
        )
        low, high = float(inliers.min()), float(inliers.max())
        merged.append((sample_type, low, high))
        low_contrast_fraction = np.mean(highs - lows < _LOW_CONTRAST_SPAN * (high - low))
        if low_contrast_fraction > _MAX_LOW_CONTRAST_FRACTION:
            log.warning(
                "%.0f%% of the high-bit-depth images span under a tenth of the range %g to %g, and "
                "will have low contrast. If they are from another camera, rescale them first.",
                *(100 * low_contrast_fraction, low, high),
            )
    return tuple(merged)


def scale_to_uint8(values: np.ndarray, value_ranges: ValueRanges) -> np.ndarray:
    """Scale an image to 8 bits. Raises `Unreadable` if it is far outside its range.

    Parameters
    ----------
    values : ndarray of shape (height, width, channels)
    value_ranges : ValueRanges
        The run's ranges. If none has the image's sample type, the image's own range is used.
    """
    if values.dtype == np.uint8:
        return values
    image_range, sample_type = measure_range(values), get_sample_type(values)
    low, high = next((bounds for name, *bounds in value_ranges if name == sample_type), image_range)
    if _is_outlier(image_range, low, high):
        raise DecodeError(
            f"its values, {image_range[0]:g} to {image_range[1]:g}, are far outside this run's "
            f"range, {low:g} to {high:g}: rescale it, or train with such images"
        )
    colors, scale = _get_color_channels(values), np.float32(255 / max(high - low, 1e-30))
    scaled_colors = (np.nan_to_num(colors.astype(np.float32), nan=low) - low) * scale
    alpha_scale = np.float32(255 / _get_max_value(values.dtype))
    alpha = np.nan_to_num(values[..., colors.shape[2] :]) * alpha_scale
    return np.rint(np.dstack([scaled_colors, alpha]).clip(0, 255)).astype(np.uint8)


def _is_outlier(image_range: ValueRange, low: float, high: float) -> bool:
    (image_low, image_high), span = image_range, high - low
    return image_low > high + span or image_high < low - span or image_high - image_low > 4 * span


def _get_color_channels(values: np.ndarray) -> np.ndarray:
    return values[..., : 3 if values.shape[2] > 2 else 1]


def _get_max_value(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max
