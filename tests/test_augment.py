import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from fixmatch_boss.config.resolution import resolve_settings
from fixmatch_boss.trainers.assembly import build_image_views
from libml.augment import color, geometry, policies, views
from libml.data.array_datasets import ArrayDataset


def apply_affine(image, *coefficients):
    return image.transform(image.size, Image.Transform.AFFINE, coefficients)


def zoom_center(image, margin):
    width, height = image.size
    box = (margin * width, margin * height, (1 - margin) * width, (1 - margin) * height)
    return image.transform(image.size, Image.Transform.EXTENT, box)


def apply_cutout(image, size):
    width, height = (int(size * side) for side in image.size)
    left, top = image.width // 2 - width // 2, image.height // 2 - height // 2
    image = image.copy()
    image.paste("#7f7f7f", (left, top, left + width, top + height))
    return image


PILLOW_REFERENCES = {
    None: lambda image, _: image,
    color.autocontrast: lambda image, x: Image.blend(image, ImageOps.autocontrast(image), x),
    color.equalize: lambda image, x: Image.blend(image, ImageOps.equalize(image), x),
    color.invert: lambda image, x: Image.blend(image, ImageOps.invert(image), x),
    color.blur_images: lambda image, x: Image.blend(image, image.filter(ImageFilter.BLUR), x),
    color.smooth_images: lambda image, x: Image.blend(image, image.filter(ImageFilter.SMOOTH), x),
    color.adjust_brightness: lambda image, x: ImageEnhance.Brightness(image).enhance(x),
    color.adjust_saturation: lambda image, x: ImageEnhance.Color(image).enhance(x),
    color.adjust_contrast: lambda image, x: ImageEnhance.Contrast(image).enhance(x),
    color.adjust_sharpness: lambda image, x: ImageEnhance.Sharpness(image).enhance(x),
    color.posterize: lambda image, x: ImageOps.posterize(image, int(x)),
    color.solarize: lambda image, x: ImageOps.solarize(image, int(x)),
    color.apply_cutout: apply_cutout,
    geometry.rotate: lambda image, x: image.rotate(x),
    geometry.shear_x: lambda image, x: apply_affine(image, 1, x, 0, 0, 1, 0),
    geometry.shear_y: lambda image, x: apply_affine(image, 1, 0, 0, x, 1, 0),
    geometry.translate_x: lambda image, x: apply_affine(image, 1, 0, x * image.width, 0, 1, 0),
    geometry.translate_y: lambda image, x: apply_affine(image, 1, 0, 0, 0, 1, x * image.height),
    geometry.zoom_center: zoom_center,
    geometry.stretch_x: lambda image, x: apply_affine(
        image, 1 + x, 0, -x * image.width / 2, 0, 1, 0
    ),
    geometry.shear_x_centered: lambda image, x: apply_affine(
        image, 1, x, -x * image.height / 2, 0, 1, 0
    ),
}


@pytest.mark.parametrize("shape", [(32, 32, 3), (27, 41, 1), (8, 8, 1)])
@pytest.mark.parametrize(
    "operations", [policies.list_warp_operations(), policies.list_ctaugment_operations()]
)
def test_every_operation_matches_pillow(operations, shape):
    operation_indices = np.repeat(np.arange(len(operations), dtype=np.int32), 4)
    magnitudes = np.tile(np.float32([0.037, 0.313, 0.709, 0.987]), len(operations))
    images = np.random.default_rng(0).beta(2, 4, (len(operation_indices), *shape))
    images = (images * 230 + 11).astype(np.uint8)
    apply_compiled = tf.function(views.apply_operations, jit_compile=True, autograph=False)
    centers = tf.fill([len(operation_indices), 2], 0.5)
    results = apply_compiled(
        images.astype("f"), operations, operation_indices, magnitudes, centers
    ).numpy()
    for image, index, magnitude, result in zip(
        images, operation_indices, magnitudes, results, strict=True
    ):
        operation = operations[index]
        parameter = float(operation.low + magnitude * (operation.high - operation.low))
        expected = PILLOW_REFERENCES[operation.function](
            Image.fromarray(image.squeeze()), parameter
        )
        difference = np.abs(result.squeeze() - np.asarray(expected))
        if operation.is_geometric:
            # Pillow's fixed-point coordinates round the other way for an odd pixel.
            assert (difference > 0).mean() < 0.005, (operation, magnitude)
        else:
            assert difference.max() <= 1, (operation, magnitude)


def test_gentle_augmentation_keeps_a_constant_image_constant_and_near_its_color():
    policy, noise = (
        policies.Policy(policies.list_gentle_operations()),
        np.random.default_rng(0).random,
    )
    images = np.full((60, 9, 9, 3), (40, 100, 60), np.uint8)
    sampled = policy.sample_operations(noise((60, policies.POLICY_NOISE), "f"))
    options = noise((60, views.STRONG_NOISE), "f"), False, 0.0, True
    strong = views.create_strong_view(images, policy.operations, *sampled, *options).numpy()
    assert np.ptp(strong, axis=(1, 2)).max() == 0 and (strong.argmax(axis=3) == 1).all()
    assert len(np.unique(strong[..., 1])) > 10


@pytest.mark.parametrize(
    "between, within, expected",
    [(200, 56, policies.list_gentle_operations), (56, 200, policies.list_warp_operations)],
)
def test_auto_selects_gentle_augmentation_for_low_variance_images(between, within, expected):
    sample_integers = np.random.default_rng(0).integers
    pool = ArrayDataset.from_array(
        sample_integers(0, between, (50, 1, 1, 3)) + sample_integers(0, within, (50, 8, 8, 3))
    )
    settings = resolve_settings({"arch": "small"}, own_data=True)
    assert build_image_views(settings, pool, 0).policy.operations == expected()


@pytest.mark.parametrize("function", [color.autocontrast, color.equalize])
def test_histogram_operations_leave_a_constant_image_unchanged(function):
    assert (function(tf.fill([1, 32, 32, 3], 80.0), 1.0).numpy() == 80).all()


@given(st.integers(8, 70), st.integers(8, 70), st.booleans(), st.integers(0, 999))
def test_the_weak_view_is_a_crop_of_the_reflected_image(height, width, mirror, seed):
    generator = np.random.default_rng(seed)
    image = generator.integers(0, 256, (height, width, 1), np.uint8)
    noise = generator.random((1, 3), np.float32)
    view = views.create_weak_view(tf.constant(image[None]), noise, mirror)[0]
    rows, columns = height // 8, width // 8
    source = image[:, ::-1] if mirror and noise[0, 2] < 0.5 else image
    padded = np.pad(source, [(rows, rows), (columns, columns), (0, 0)], "reflect")
    top = 2 * rows - int(noise[0, 0] * (2 * rows + 1))
    left = 2 * columns - int(noise[0, 1] * (2 * columns + 1))
    np.testing.assert_array_equal(view, padded[top : top + height, left : left + width])


def test_the_final_cutout_is_half_the_side_and_clipped_at_the_edge():
    noise = np.full((2, views.STRONG_NOISE), 0.5, "f")
    noise[1, -2:] = 0
    identity, black = tf.zeros([2, 2], tf.int32), tf.zeros([2, 48, 48, 3], tf.uint8)
    result = views.create_strong_view(
        black, policies.list_randaugment_operations(), identity, tf.zeros([2, 2]), noise, False
    )
    assert (result.numpy() == 127).sum(axis=(1, 2, 3)).tolist() == [24 * 24 * 3, 12 * 12 * 3]


def test_ctaugment_samples_only_bins_near_the_best_in_proportion():
    policy = policies.Policy(
        [views.Operation(color.invert), views.Operation(color.posterize, bins=8)]
    )
    rates = np.zeros((2, 17), "f")
    rates[0, [2, 5, 9]] = 0.49, 0.415, 0.3
    rates[1, [7, 12]] = 0.5, 1.0  # the second lies past this operation's last bin
    noise = np.random.default_rng(0).random((20000, 6), np.float32)
    operation_indices, magnitudes = (
        tensor.numpy() for tensor in policy.sample_operations(noise, tf.constant(rates))
    )
    bins = (magnitudes[operation_indices == 0] * 17 - 1e-6).astype(int)
    assert set(bins) == {2, 5}
    assert (bins == 2).mean() == pytest.approx(1 / 1.85, abs=0.01)
    assert magnitudes[operation_indices == 1].min() >= 7 / 8


def test_ctaugment_moves_used_bins_toward_the_proximity():
    policy = policies.Policy(policies.list_ctaugment_operations())
    operation_indices, magnitudes = tf.constant([[1, 2], [1, 3], [4, 4]]), tf.fill([3, 2], 0.5)
    proximity, mask = tf.constant([0.2, 0.4, 0.0]), tf.constant([1.0, 1.0, 0.0])
    rates = policy.update_bin_weights(
        policy.create_bin_weights(), 0.99, operation_indices, magnitudes, proximity, mask
    )
    expected = np.ones(rates.shape)
    expected[1:4, 8] = 0.3 + 0.99**2 * 0.7, 0.2 + 0.99 * 0.8, 0.4 + 0.99 * 0.6
    np.testing.assert_allclose(rates, expected, rtol=1e-6)
