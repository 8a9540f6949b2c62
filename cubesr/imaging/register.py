"""Sub-pixel co-registration by masked cross-correlation of fine detail.

A shift is the offset (dy, dx) in pixels of the ground in a moving image against a reference; positive is down and
right. ``translate`` by that shift brings the moving image onto the reference. ``bands`` names the bands of both.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from cubesr.core.nodata import valid_pixels
from cubesr.imaging import Image
from cubesr.imaging.inpaint import inpaint
from cubesr.imaging.resample import lanczos, translate
from cubesr.sensors import RGB

Shift = tuple[float, float]
# Level-2A revisits agree within about 1.2 pixels, and cloudy ones can be worse.
MAX_SHIFT_PX = 3
_MIN_PIXELS = 100
_MIN_CORRELATION = 0.15
# Frequencies near Nyquist, in cycles a pixel, are aliased and do not move with the ground.
_LOW_PASS = 0.31
_SINC_LOBES = 6
_LAGS = np.arange(-MAX_SHIFT_PX - _SINC_LOBES, MAX_SHIFT_PX + _SINC_LOBES + 1)


class Detail(NamedTuple):
    """An image prepared for matching."""

    spectrum: NDArray[np.complex64]  # of the visible bands' detail and of the others'
    shape: tuple[int, int]  # of the padded image behind the spectrum
    power: float  # of one usable pixel
    usable: NDArray[np.bool_]


def extract_detail(image: Image, clear: NDArray[np.bool_], bands: Sequence[str]) -> Detail | None:
    """The Laplacian of (band, y, x), limited so that no cloud or glint outvotes the ground. None if too small."""
    usable = (clear if clear.all() else ndimage.minimum_filter(clear, 5))[1:-1, 1:-1]
    if (count := np.count_nonzero(usable)) < _MIN_PIXELS:
        return None
    planes = _sum_band_groups(image, bands)
    detail = 4 * planes[:, 1:-1, 1:-1] - planes[:, :-2, 1:-1] - planes[:, 2:, 1:-1]
    detail -= planes[:, 1:-1, :-2] + planes[:, 1:-1, 2:]
    detail *= usable
    detail /= 3 * np.abs(detail).sum((1, 2), keepdims=True) / count + 1e-5
    height, width = (fft.next_fast_len(max(n, len(_LAGS)), real=True) for n in clear.shape)
    spectrum = fft.rfft2(np.tanh(detail), (height, width), norm="ortho") * _low_pass(height, width)
    return Detail(spectrum, (height, width), 2 * float(np.square(spectrum.view(np.float32)).sum()) / count, usable)


def _sum_band_groups(image: Image, bands: Sequence[str]) -> Image:
    """The visible bands and the others apart, since vegetation's edges would cancel in one sum."""
    groups: dict[bool, NDArray[np.float32]] = {}
    for band, plane in zip(bands, image, strict=True):
        visible = band in RGB
        groups[visible] = groups[visible] + plane if visible in groups else plane
    return np.stack([groups[visible] for visible in (True, False) if visible in groups])


def estimate_shift(reference: Image, moving: Image, bands: Sequence[str]) -> Shift | None:
    """``find_shift`` for two images with no-data."""
    return find_shift(
        *(extract_detail(np.nan_to_num(image), valid_pixels(image), bands) for image in (reference, moving))
    )


def refine_shift(reference: Image, moving: Image, bands: Sequence[str], rough: Shift | None) -> Shift | None:
    """Coarse-to-fine: ``estimate_shift`` around a ``rough`` shift that coarser images gave, in pixels of these."""
    y, x = map(round, rough or (0, 0))
    rest = estimate_shift(reference, translate_valid(moving, (y, x)), bands)
    return rest and (y + rest[0], x + rest[1])


def translate_valid(image: Image, shift: Shift) -> Image:
    """``translate`` for an image with no-data. What comes from beyond the edges is NaN too."""
    known = valid_pixels(image)
    inside = ndimage.shift(known, [-round(distance) for distance in shift], order=0)
    return np.where(inside, translate(inpaint(image, known), shift), np.nan)


@lru_cache(maxsize=32)
def _low_pass(height: int, width: int) -> NDArray[np.float32]:
    squared = fft.fftfreq(height)[:, None] ** 2 + fft.rfftfreq(width) ** 2
    return np.exp(-0.5 * squared / _LOW_PASS**2).astype(np.float32)


@cache
def _interpolator(centre: float, step: float, reach: int) -> NDArray[np.float32]:
    """From whole lags to the shifts around ``centre``, which is a multiple of a quarter pixel."""
    return lanczos(centre + step * np.arange(-reach, reach + 1)[:, None] - _LAGS, _SINC_LOBES)


def find_shift(reference: Detail | None, moving: Detail | None) -> Shift | None:
    """The shift of ``moving``, up to ``MAX_SHIFT_PX``; None without a sure match."""
    if reference is None or moving is None:
        return None
    if (shared := np.count_nonzero(reference.usable & moving.usable)) < _MIN_PIXELS:
        return None
    cross = (moving.spectrum * reference.spectrum.conj()).sum(0)
    correlation = fft.irfft2(cross, reference.shape, norm="forward")[np.ix_(_LAGS, _LAGS)]

    shift, height = np.zeros(2), 0.0
    for step, reach in [(0.25, 4 * MAX_SHIFT_PX + 2), (0.01, 16)]:
        tried = shift[:, None] + step * np.arange(-reach, reach + 1)
        along_y, along_x = (_interpolator(float(centre), step, reach) for centre in shift)
        surface = along_y @ correlation @ along_x.T
        shift, height = tried[[0, 1], np.unravel_index(surface.argmax(), surface.shape)], surface.max()
    # Unrelated images correlate by about 1 / sqrt(pixels).
    needed = max(_MIN_CORRELATION, 6 / np.sqrt(shared))
    if height <= needed * shared * np.sqrt(reference.power * moving.power) or np.abs(shift).max() > MAX_SHIFT_PX + 0.5:
        return None
    return round(float(shift[0]), 2), round(float(shift[1]), 2)
