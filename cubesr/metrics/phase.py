"""The shift between two images by phase correlation, as scikit-image finds it, a strip at a time.

Every frequency has an equal say, so both spectra are held whole: about 12 bytes a pixel, up to ``TILE_PX``.
"""

import math
from functools import partial
from itertools import product

import dask.array as da
import numpy as np
from numpy.typing import NDArray
from scipy import fft

from cubesr.core.grid import spans
from cubesr.core.nodata import valid_pixels
from cubesr.imaging.inpaint import inpaint
from cubesr.metrics.passes import Value

TILE_PX = 16_384
_FILLED_PX, _STRIP_PIXELS = 2048, 2**21
_STEPS_A_PIXEL = 50
_OFFSETS = np.arange(-(3 * _STEPS_A_PIXEL // 4), 3 * _STEPS_A_PIXEL // 4 + 1) / _STEPS_A_PIXEL
Spectrum = NDArray[np.complex64]


def phase_shift(fixed: da.Array, moving: da.Array) -> Value:
    """The (y, x) pixels that ``moving`` must move to lie on ``fixed``. NaN if they share no data."""
    pair = _folded(da.stack([fixed, moving]).rechunk((2, _FILLED_PX, _FILLED_PX)).map_blocks(_filled, dtype=np.float32))
    shape, meta = pair.shape[1:], np.empty((0, 0), np.complex64)
    spectrum = _strips(da.fft.fft_wrap(fft.rfft)(pair), -2).map_blocks(_whitened, drop_axis=0, meta=meta)
    surface = da.fft.fft_wrap(fft.irfft)(_strips(da.fft.fft_wrap(fft.ifft)(spectrum, axis=0), -1), shape[1])
    peak = abs(surface).argmax()
    near = da.blockwise(partial(_along_y, shape=shape), "yx", spectrum, "yx", peak, "", meta=meta)
    found = partial(_finer_peak, shape=shape)
    return da.blockwise(found, "", near, "yx", peak, "", concatenate=False, meta=np.empty((), object))


def _filled(pair: NDArray[np.float32]) -> NDArray[np.float32]:
    """Smoothly, since the edge of a hole that both images have would vote for no shift."""
    return inpaint(pair, valid_pixels(pair))


def _strips(array: da.Array, whole: int) -> da.Array:
    """In chunks that span the axis -1 or -2."""
    return array.rechunk({whole: -1, -3 - whole: max(_STRIP_PIXELS // array.shape[whole], 1)}, method="tasks")


def _folded(pair: da.Array) -> da.Array:
    """The sum of n equal tiles a side, which has every n-th frequency of the whole."""
    counts = [math.ceil(size / TILE_PX) for size in pair.shape[1:]]
    tiles = product(*(spans(size, size // n)[:n] for size, n in zip(pair.shape[1:], counts, strict=True)))
    first, *others = (_strips(pair[:, *tile], -1) for tile in tiles)
    return sum(others, first)


def _whitened(pair: Spectrum) -> Spectrum:
    spectrum = fft.fft(pair[0], axis=0) * fft.fft(pair[1], axis=0).conj()
    return spectrum / np.abs(spectrum).clip(100 * np.finfo(np.float32).eps)


def _around(peak: int, shape: tuple[int, int]) -> NDArray[np.float64]:
    whole, sizes = np.array(np.unravel_index(peak, shape)), np.array(shape)
    return np.where(whole > sizes // 2, whole - sizes, whole)[:, None] + _OFFSETS


def _waves(lags: NDArray[np.float64], size: int) -> Spectrum:
    return np.exp(2j * np.pi * np.outer(lags, fft.fftfreq(size))).astype(np.complex64)


def _along_y(spectrum: Spectrum, peak: int, shape: tuple[int, int]) -> Spectrum:
    """Some columns at the lags around the peak, and their mirror images, which a real transform leaves out."""
    waves = _waves(_around(peak, shape)[0], shape[0])
    return np.stack([waves @ spectrum, waves @ np.roll(spectrum[::-1], 1, 0).conj()])


def _finer_peak(strips: list[list[Spectrum]], peak: int, shape: tuple[int, int]) -> NDArray[np.float64]:
    (half, mirrored), tried = np.concatenate(strips[0], -1), _around(peak, shape)
    columns = np.hstack([half, mirrored[:, (shape[1] - 1) // 2 : 0 : -1]])
    if not (surface := np.abs(columns @ _waves(tried[1], shape[1]).T)).any():
        return np.full(2, np.nan)
    return np.where(np.array(shape) > 1, tried[[0, 1], np.unravel_index(surface.argmax(), surface.shape)], 0)
