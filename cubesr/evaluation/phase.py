"""The shift between two images by phase correlation, as scikit-image finds it, in bounded memory."""

import math

import dask.array as da
import numpy as np
from numpy.typing import NDArray
from scipy import fft

from cubesr.evaluation.passes import Value
from cubesr.revisits.impute import inpaint, known_in

TILE_PX = 2048
_STEPS_A_PIXEL = 50


def phase_shift(fixed: da.Array, moving: da.Array) -> Value:
    """The (y, x) pixels that ``moving`` must move to lie on ``fixed``. NaN if they share no data.

    A large image is cut into n equal tiles a side, whose sum has every n-th frequency of the whole. Correlating tiles
    one by one would give their edges a weight that the whole image's do not have.
    """
    counts = [math.ceil(size / TILE_PX) for size in fixed.shape]
    height, width = (int(size // count) for size, count in zip(fixed.shape, counts, strict=True))
    tiles = (image[: counts[0] * height, : counts[1] * width].rechunk((height, width)) for image in (fixed, moving))
    pairs = da.map_blocks(
        _filled, *tiles, new_axis=(2, 3, 4), chunks=(1, 1, 2, height, width), meta=np.empty((0,) * 5, np.float32)
    )
    return da.map_blocks(_peak, pairs.sum((0, 1), split_every=4), drop_axis=(0, 1, 2), meta=np.empty((), object))


def _filled(*tiles: NDArray[np.float32]) -> NDArray[np.float32]:
    """Smoothly, since the edge of a hole that both images have would vote for no shift."""
    pair = np.stack(tiles)
    return inpaint(pair, known_in(pair))[None, None]


def _peak(pair: NDArray[np.float32]) -> NDArray[np.float64]:
    if not pair.any():
        return np.full(2, np.nan)
    spectrum = fft.fft2(pair[0]) * fft.fft2(pair[1]).conj()
    spectrum /= np.maximum(np.abs(spectrum), 100 * np.finfo(np.float32).eps)
    shape = np.array(spectrum.shape)
    whole = np.array(np.unravel_index(np.abs(fft.ifft2(spectrum)).argmax(), spectrum.shape))
    reach = 3 * _STEPS_A_PIXEL // 4
    tried = np.where(whole > shape // 2, whole - shape, whole)[:, None] + np.arange(-reach, reach + 1) / _STEPS_A_PIXEL
    along_y, along_x = (
        np.exp(2j * np.pi * np.outer(lags, fft.fftfreq(size))).astype(np.complex64)
        for lags, size in zip(tried, shape, strict=True)
    )
    surface = np.abs(along_y @ spectrum @ along_x.T)
    return np.where(shape > 1, tried[[0, 1], np.unravel_index(surface.argmax(), surface.shape)], 0)
