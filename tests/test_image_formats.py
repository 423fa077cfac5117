"""Decoding the formats that cameras, microscopes, satellites and drawing programs write."""

import base64
import io
import json
import re
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from conftest import ROOT
from image_fixtures import create_image, save_image
from PIL import Image, ImageOps

import fixmatch_boss
from libml.data.dataset import open_dataset
from libml.errors import DecodeError, UserError
from libml.modalities.image.modality import IMAGE_MODALITY, ImageModality

ORIGINAL = create_image((120, 90, 160), 0)
RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32).clip(0.01, 0.99)
GRAY = np.rint(255 * (RAMP - 0.01) / 0.98).astype(np.uint8)
RGB = np.dstack([GRAY, GRAY.T, GRAY[::-1]])


def decode_square(source, size, modality=IMAGE_MODALITY):
    return modality.decode_item(source, (size, size, 3))


def decode_with_shared_range(*sources):
    modality = open_dataset(sources, modality="image").with_fitted_modality().modality
    return [decode_square(source, 32, modality).astype(int) for source in sources]


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(buffer)
    else:
        image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def compute_mean_error(source, expected=ORIGINAL):
    return np.abs(decode_square(source, 16).astype(int) - decode_square(expected, 16)).mean()


def make_transparent_drawing(color):
    image = Image.new("RGBA", (32, 32), color)
    image.putalpha(Image.fromarray(np.uint8(255 * (RAMP > 0.7))))
    return image


@pytest.mark.parametrize(
    "image_format, mode",
    [(name, "RGB") for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "HEIF")]
    + [("PNG", "P"), ("PNG", "RGBA"), ("JPEG", "CMYK"), ("TIFF", "CMYK")],
)
def test_formats_and_color_modes_are_decoded(image_format, mode):
    image = ORIGINAL.convert(mode, palette=Image.Palette.ADAPTIVE)
    assert compute_mean_error(encode_image(image, image_format)) < 6


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_is_applied(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    jpeg = encode_image(ORIGINAL, "JPEG", exif=exif, quality=95, subsampling=0)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg)))
    assert compute_mean_error(jpeg, expected) < 1 < compute_mean_error(jpeg)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_orientation_is_applied_despite_a_tag_of_the_wrong_type(image_format):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    text_resolution = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # ASCII instead of RATIONAL
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + text_resolution + bytes(4)
    content = encode_image(Image.fromarray(RGB), image_format, exif=exif)
    expected = np.rot90(np.asarray(Image.open(io.BytesIO(content))), -1)
    for source in (content, Image.open(io.BytesIO(content))):
        np.testing.assert_array_equal(decode_square(source, 32), expected)


def test_corrupt_exif_block_is_ignored():
    content = encode_image(Image.fromarray(RGB), "PNG", exif=b"Exif\0\0not a TIFF header")
    np.testing.assert_array_equal(decode_square(content, 32), RGB)


def test_channels_first_array_is_decoded_only_if_unambiguous():
    channels_first = np.moveaxis(np.asarray(ORIGINAL), 2, 0)
    with pytest.raises(UserError, match="channels first"):
        IMAGE_MODALITY.list_items(channels_first)
    assert compute_mean_error(IMAGE_MODALITY.list_items([channels_first]).sources[0]) == 0


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_16_bit_values_are_scaled_not_clipped(image_format):
    gray = ORIGINAL.convert("L")
    content = encode_image(Image.fromarray(np.asarray(gray).astype("u2") * 257), image_format)
    for modality in (ImageModality((("integer", 0, 65535),)), ImageModality(None)):
        np.testing.assert_array_equal(decode_square(content, 16, modality), decode_square(gray, 16))


@pytest.mark.parametrize(
    "low, high, dtype",
    [(0, 4095, "u2"), (100, 400, "u2"), (33069, 36863, "u2"), (-1000, 3000, "i2"), (15, 40, "f4")],
)
@pytest.mark.parametrize("reference", [GRAY, RGB], ids=["gray", "color"])
def test_high_bit_depth_matches_8_bits_and_keeps_relative_brightness(low, high, dtype, reference):
    bright_and_dark = reference, reference // 3
    arrays = [
        (low + pixels / 255 * (high - low) + 0.5 * (dtype != "f4")).astype(dtype)
        for pixels in bright_and_dark
    ]
    encoders = [encode_tiff, lambda values: encode_tiff(values, compression="lzw")]
    for encode in encoders + [imagecodecs.png_encode] * (dtype == "u2"):
        decoded = decode_with_shared_range(*(bytes(encode(array)) for array in arrays))
        for actual, expected in zip(decoded, bright_and_dark, strict=True):
            assert np.abs(actual - decode_square(expected, 32)).max() <= 1


def test_16_bit_tiff_honors_miniswhite_and_orientation():
    inverted = encode_tiff(65535 - GRAY.astype("u2") * 16, photometric="miniswhite")
    (actual,) = decode_with_shared_range(inverted)
    assert np.abs(actual[..., 0] - GRAY).max() <= 1
    for orientation in range(1, 9):
        tags = {"extratags": [(274, "H", 1, orientation)]}
        (actual,) = decode_with_shared_range(encode_tiff(GRAY.astype("u2") * 16, **tags))
        assert np.abs(actual - decode_square(encode_tiff(GRAY, **tags), 32)).max() <= 1


def test_outlier_image_is_rejected_and_does_not_widen_the_range():
    typical, outlier = encode_tiff(GRAY.astype("u2")), encode_tiff(GRAY.astype("u2") * 257)
    modality = IMAGE_MODALITY.fit_manifests(IMAGE_MODALITY.list_items([typical] * 20 + [outlier]))
    assert decode_square(typical, 32, modality).max() == 255
    with pytest.raises(DecodeError, match="far outside this run's range, 0 to 255"):
        decode_square(outlier, 32, modality)


def test_fully_transparent_pixels_become_white():
    transparent = ORIGINAL.copy()
    transparent.putalpha(0)
    assert (decode_square(encode_image(transparent, "PNG"), 8) == 255).all()


def test_white_drawing_gets_a_black_background():
    white, black = (
        decode_square(encode_image(make_transparent_drawing(color), "PNG"), 32)
        for color in ("white", "black")
    )
    assert np.ptp(white) == 255 and (white == 255 - black).all()


@pytest.mark.parametrize("tag", ["unassalpha", "assocalpha", "unspecified"])
def test_infrared_channel_is_not_treated_as_alpha(tag):
    tiff = encode_tiff(np.dstack([RGB, GRAY // 2 + 9]), photometric="rgb", extrasamples=[tag])
    np.testing.assert_array_equal(decode_square(tiff, 32), RGB)


def test_documented_preprocessing_matches_the_decoder(tmp_path):
    manual = (ROOT / "docs/exports.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    recipe = next(block for block in blocks if "def preprocess_image" in block)
    exec(recipe.partition("with open")[0], namespace := {})
    images = [
        make_transparent_drawing("white"),
        make_transparent_drawing("red"),
        Image.fromarray(GRAY.astype("u2") * 9 + 300),
    ]
    modality = ImageModality((("integer", 300, 2000),))
    for index, image in enumerate(images):
        path = save_image(image, tmp_path / f"{index}.png")
        config = {"settings": {"image_size": 20}, "value_ranges": modality.value_ranges}
        actual = namespace["preprocess_image"](path, config)
        np.testing.assert_array_equal(actual, decode_square(path, 20, modality))


@pytest.mark.parametrize(
    "content, message",
    [
        (encode_tiff(np.stack([GRAY] * 5), photometric="minisblack"), "TIFF of 5 pages"),
        (
            encode_tiff(np.ones((8, 8, 5), "f"), photometric="minisblack", planarconfig="contig"),
            "5 float32 channels",
        ),
        (bytes(128) + b"DICM", "DICOM is not supported: convert"),
    ],
    ids=["pages", "channels", "dicom"],
)
def test_unsupported_format_is_named(content, message):
    with pytest.raises(DecodeError, match=message):
        decode_square(content, 8)


@pytest.mark.parametrize("kind", ["labeled", "pool", "items"])
def test_directory_of_dicom_files_names_the_format(tmp_path, kind):
    (tmp_path / "lung").mkdir()
    (tmp_path / "lung/IM0001").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(UserError, match="IM0001: DICOM is not supported"):
        open_dataset(tmp_path, kind)


def test_truncated_jpeg_is_decoded_only_if_nearly_complete():
    noise = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    jpeg = encode_image(Image.fromarray(noise), "JPEG")
    for length in (len(jpeg) - 2, len(jpeg) * 99 // 100):
        assert (decode_square(jpeg[:length], 256) == decode_square(jpeg, 256))[:220].all()
    with pytest.raises(DecodeError, match="truncated"):
        decode_square(jpeg[: len(jpeg) // 2], 256)


def test_extreme_aspect_ratio_has_a_preview():
    preview = base64.b64decode(IMAGE_MODALITY.render_preview(np.zeros((2, 640), np.uint8), 10_000))
    assert Image.open(io.BytesIO(preview)).size == (160, 1)


def test_run_stores_its_value_range_so_that_brightness_can_be_the_class(job, tmp_path):
    def make_frame(mean, seed):
        return Image.fromarray(np.random.default_rng(seed).normal(mean, 9, (8, 8)).astype("u2"))

    frames = [make_frame((200, 400)[seed % 2], seed) for seed in range(30)]
    labeled = frames[:2], ["dim", "bright"]
    fixmatch_boss.train(labeled=labeled, unlabeled=frames[2:], train_dir=tmp_path, **job.pretrained)
    ((sample_type, low, high),) = json.loads((tmp_path / "config.json").read_text())["value_ranges"]
    assert sample_type == "integer" and 150 < low < 200 and 400 < high < 450
    run = fixmatch_boss.load(tmp_path)
    assert [run.predict(make_frame(mean, 99)).labels[0] for mean in (200, 400)] == ["dim", "bright"]
