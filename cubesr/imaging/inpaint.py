"""Smooth inpainting of no-data."""

import numpy as np
from numpy.typing import NDArray


def coarsen_mask(mask: NDArray[np.bool_], scale: int) -> NDArray[np.bool_]:
    """The pixels of a grid ``scale`` times coarser that lie wholly in ``mask``."""
    return np.asarray(mask.reshape(-1, scale, mask.shape[1]).all(1).reshape(len(mask) // scale, -1, scale).all(2))


def inpaint(values: NDArray[np.float32], known: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Continue (channel, y, x) smoothly into the pixels that are not ``known``; zeros if none is."""
    if known.all():
        return values
    return np.where(known, values, _push_pull(np.where(known, values, 0), known.astype(np.float32)))


def _push_pull(weighted: NDArray[np.float32], weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each pixel keeps as much of its own value as it has weight, and takes the rest from a coarser level."""
    height, width = weights.shape
    mean: NDArray[np.float32] = weighted / weights.clip(1e-9)
    if weights.size == 1 or weights.min() >= 1:
        return mean
    coarse = _push_pull(_halve(weighted), _halve(weights))
    filler = _double(_double(coarse).swapaxes(1, 2)).swapaxes(1, 2)[:, :height, :width]
    filler += np.minimum(weights, 1) * (mean - filler)
    return filler


def _halve(image: NDArray[np.float32]) -> NDArray[np.float32]:
    """Sums of 2 x 2 pixels."""
    height, width = image.shape[-2:]
    rows = image[..., ::2, :].copy()
    rows[..., : height // 2, :] += image[..., 1::2, :]
    cells = rows[..., ::2].copy()
    cells[..., : width // 2] += rows[..., 1::2]
    return cells


def _double(image: NDArray[np.float32]) -> NDArray[np.float32]:
    """Twice the rows of (channel, y, x), linearly."""
    doubled = image.repeat(2, 1)
    step = np.diff(image, axis=1) / 4
    doubled[:, 1:-1:2] += step
    doubled[:, 2::2] -= step
    return doubled
