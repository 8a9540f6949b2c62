"""The shift between two images by phase correlation, as scikit-image finds it, in bounded memory."""

from functools import partial

import dask.array as da
import numpy as np
from numpy.typing import NDArray
from scipy import fft

from cubesr.evaluation.passes import Value
from cubesr.revisits.impute import inpaint, known_in

# Up to this size there is one Fourier transform. Beyond it, the normalised cross-power spectra of tiles are summed.
TILE_PX = 2048
_STEPS_A_PIXEL = 50


def phase_shift(fixed: da.Array, moving: da.Array) -> Value:
    """The (y, x) pixels that ``moving`` must move to lie on ``fixed``. NaN if they share no data."""
    height, width = (
        size if size <= TILE_PX else max(TILE_PX // chunk, 1) * chunk
        for size, chunk in zip(fixed.shape, fixed.chunksize, strict=True)
    )
    tiles = [image.rechunk((height, width)) for image in (fixed, moving)]
    spectra = da.map_blocks(
        partial(_cross_power, shape=(height, width)),
        *tiles,
        new_axis=(2, 3),
        chunks=(1, 1, height, width),
        meta=np.empty((0,) * 4, np.complex64),
    )
    return da.map_blocks(_peak, spectra.sum((0, 1), split_every=4), drop_axis=(0, 1), meta=np.empty((), object))


def _cross_power(
    fixed: NDArray[np.float32], moving: NDArray[np.float32], shape: tuple[int, int]
) -> NDArray[np.complex64]:
    pair = np.full((2, *shape), np.nan, np.float32)
    pair[:, : fixed.shape[0], : fixed.shape[1]] = fixed, moving
    known = known_in(pair)
    # Holes are filled smoothly, since an edge that both images have would vote for no shift.
    power, other = (fft.fft2(image) for image in inpaint(pair, known))
    power *= other.conj()
    power *= np.float32(known.mean()) / np.maximum(np.abs(power), 100 * np.finfo(np.float32).eps)
    return power[None, None]


def _peak(spectrum: NDArray[np.complex64]) -> NDArray[np.float64]:
    if not spectrum.any():
        return np.full(2, np.nan)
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
