"""HOG features: histograms of oriented gradients (Dalal and Triggs, 2005)."""

import numpy as np

# 5 to 8 cells per side and 8 to 16 orientations scored about equally on a dozen datasets.
_CELLS_PER_SIDE, _ORIENTATION_COUNT = 7, 12
_MAX_IMAGE_SIZE = 32  # finer gradients capture texture, not shape


def compute_hog_features(images: np.ndarray) -> np.ndarray:
    """Compute the square roots of the cells' orientation histograms, after deskewing.

    Parameters
    ----------
    images : ndarray of shape (n, size, size, channels)

    Returns
    -------
    ndarray of shape (n, cells_per_side ** 2 * orientation_count)
        L2-normalized rows.
    """
    size = min(images.shape[1], _MAX_IMAGE_SIZE)
    downsampling = _build_pooling_matrix(images.shape[1], size)
    gray = _deskew_images(downsampling @ images.mean(axis=3, dtype="f") @ downsampling.T)
    dy, dx = np.gradient(gray, axis=(1, 2))
    magnitude = np.sqrt(dy**2 + dx**2).ravel()
    orientation = (np.arctan2(dy, dx) * np.float32(_ORIENTATION_COUNT / 2 / np.pi)).ravel()
    lower_bin, pixel_indices = np.floor(orientation), np.arange(len(orientation))
    votes = np.zeros((len(pixel_indices), _ORIENTATION_COUNT), np.float32)
    for bins in (lower_bin, lower_bin + 1):  # linear interpolation between adjacent bins
        weights = 1 - abs(orientation - bins)
        votes[pixel_indices, bins.astype(int) % _ORIENTATION_COUNT] = magnitude * weights
    pooling = _build_pooling_matrix(size, _CELLS_PER_SIDE)
    pooled_rows = pooling @ votes.reshape(len(images), size, -1)
    histograms = pooling @ pooled_rows.reshape(
        len(images), _CELLS_PER_SIDE, size, _ORIENTATION_COUNT
    )
    features = np.sqrt(histograms.reshape(len(images), -1))
    return features / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-6)


def _deskew_images(gray: np.ndarray) -> np.ndarray:
    """Shear images of shape (n, size, size) to remove slant, the main variation in handwriting."""
    size, (dy, dx) = gray.shape[1], np.gradient(gray, axis=(1, 2))
    mass = np.sqrt(dy**2 + dx**2) + 1e-6
    mass /= mass.sum(axis=(1, 2), keepdims=True)
    coordinates = np.arange(size, dtype="f")
    y, x = (coordinates - (mass.sum(axis) @ coordinates)[:, None] for axis in (2, 1))
    slant = ((mass @ x[..., None])[..., 0] * y).sum(1) / ((mass.sum(2) * y**2).sum(1) + 1e-6)
    shifts = slant.clip(-1, 1)[:, None, None] * (coordinates - coordinates.mean())[:, None]
    source_x = (coordinates + shifts).clip(0, size - 1)
    left_x = np.minimum(np.floor(source_x), size - 2)
    left, right = (np.take_along_axis(gray, left_x.astype(int) + k, axis=2) for k in (0, 1))
    return left + (source_x - left_x) * (right - left)


def _build_pooling_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Return triangular filter weights of shape (output_size, input_size). Rows sum to 1."""
    centers = (np.arange(input_size) + 0.5) * output_size / input_size - 0.5
    weights = np.maximum(0, 1 - abs(centers - np.arange(output_size)[:, None]), dtype="f")
    return weights / weights.sum(axis=1, keepdims=True)
