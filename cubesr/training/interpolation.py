"""Telling an interpolated image from one that is only soft.

Samples that lie p pixels apart have a spectrum that repeats every 1/p, and no kernel removes all of the first copy. So
the frequencies f and 1/p - f keep a fixed sum of phases. Those of real ground are unrelated, however blurred it is.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage, signal

from cubesr.imaging import Image

_WINDOWS_PX, _MAX_WINDOWS = (256, 128, 64), 8
# A band of frequencies is searched around each. An image that was enlarged by less is nearly as sharp as its grid.
_PERIODS_PX = 2 * 1.25 ** np.arange(13)
_MIN_PERIOD_PX = 1.75
_MIN_BINS = 5  # from zero to the middle of a band
_MIN_COHERENCE, _STANDARD_ERRORS = 0.3, 2.5
# JPEG's blocks of 8 px are coherent at 2 px and at these, which 2x interpolation is not.
_JPEG_PERIODS_PX = (8 / 3, 8 / 5)


class _Band(NamedTuple):
    coherence: NDArray[np.floating]  # from 0 to 1, less what chance may give
    period_px: NDArray[np.floating]  # of the samples that each coherence is a sign of


def find_source_pixel(image: Image) -> float | None:
    """The size, in pixels, of the coarser ones that (band, y, x) was interpolated from. None if there were none."""
    if not len(windows := _pick_windows(image.mean(0))):
        return None
    taper = np.hanning(windows.shape[-1]).astype(np.float32)
    spectra = fft.fft2((windows - windows.mean((1, 2), keepdims=True)) * taper * taper[:, None])
    phases = fft.fftshift(spectra / np.abs(spectra).clip(1e-20), (1, 2))
    width = _find_period(phases)
    height = width and _find_period(phases.swapaxes(1, 2))
    return min(width, height) or None


def _pick_windows(grey: Image) -> Image:
    """The squares with data all over that have the most contrast, as (window, y, x)."""
    for side in _WINDOWS_PX:
        if min(grey.shape) >= side:
            squares = np.lib.stride_tricks.sliding_window_view(grey, (side, side))[:: side // 2, :: side // 2]
            contrast = np.array([[np.abs(np.diff(square)).mean() for square in row] for row in squares])
            if count := min((contrast > 0).sum(), _MAX_WINDOWS):
                return squares[np.unravel_index(np.argsort(-contrast, None)[:count], contrast.shape)]
    return np.empty(0, np.float32)


def _find_period(phases: NDArray[np.complexfloating]) -> float:
    """The distance in pixels between samples along x, or 0. Its fractions show too, so it is the longest one found."""
    middles = (phases.shape[-1] / 2 / _PERIODS_PX).round().astype(int)
    bands = (_measure_coherence(phases, middle) for middle in middles[middles >= _MIN_BINS])
    coherence, period = (np.concatenate(part, None) for part in zip(*bands, strict=True))
    jpeg = np.isclose(period[:, None], _JPEG_PERIODS_PX, rtol=0.03).any(1)
    coherence[np.isclose(period, 2, rtol=0.03)] -= coherence[jpeg].max()
    found = (coherence > _MIN_COHERENCE) & (period > _MIN_PERIOD_PX) & ~jpeg
    found &= period > period[found].max(initial=0) / 1.4
    return float(period[found][coherence[found].argmax()]) if found.any() else 0


def _measure_coherence(phases: NDArray[np.complexfloating], middle: int) -> _Band:
    """Between the frequencies near bin ``middle`` along x. The band is tall, since reprojection turns the samples."""
    zero, reach = phases.shape[-1] // 2, max(round(0.35 * middle), 3)
    band = phases[:, zero - middle : zero + middle + 1, zero + middle - reach : zero + middle + reach + 1]
    ys, xs = np.ogrid[-2 * middle : 2 * middle + 1, 2 * (middle - reach) : 2 * (middle + reach) + 1]
    # Its convolution with itself adds up the pairs of frequencies that have the same sum.
    sums = np.abs(signal.fftconvolve(band, band, axes=(1, 2))).mean(0) / band[0].size
    # A lone edge or point relates all frequencies, and so gives a ridge where interpolation gives a peak.
    peaks = sums - ndimage.grey_opening(sums, (1, 7))
    return _Band(peaks - _STANDARD_ERRORS / np.sqrt(band.size), phases.shape[-1] / np.hypot(ys, xs))
