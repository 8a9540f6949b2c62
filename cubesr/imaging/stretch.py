"""Contrast stretches: from (band, y, x) arrays in any unit to 8-bit colour."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cubesr.core.radiometry import guess_white

_SAMPLE_PX = 256
_GAMMA = 0.7
# Limits of the white point, in reflectance: open water is not stretched into noise, and cloud does not darken land.
_MIN_WHITE, _MAX_WHITE = 0.12, 0.35


class Stretch(NamedTuple):
    """The values that are shown as black and as white in every band, and the exponent of the curve between them."""

    black: float
    white: float
    gamma: float = _GAMMA


def _sample_values(*images: NDArray[Any]) -> NDArray[np.float32]:
    parts = [image[..., :: -(-image.shape[-2] // _SAMPLE_PX), :: -(-image.shape[-1] // _SAMPLE_PX)] for image in images]
    return np.concatenate([np.empty(0), *(part[np.isfinite(part)] for part in parts)], dtype=np.float32)


def guess_full_scale(*images: NDArray[Any]) -> int | None:
    """1 for reflectance, 255 for 8-bit values, else 10000. None if there is no data."""
    if not (values := _sample_values(*images)).size:
        return None
    typical, bright = map(guess_white, np.percentile(values, [90, 99]))
    return typical if typical == 1 else bright


def fit_stretch(*images: NDArray[Any]) -> Stretch:
    """One stretch for all bands of several (..., band, y, x) images in one unit, so that colours can be compared."""
    if (unit := guess_full_scale(*images)) is None:
        return Stretch(0, 1)
    low, high = np.percentile(_sample_values(*images), [0.5, 99.7]).tolist()
    if unit == 255:  # already stretched for display
        return Stretch(min(max(0.6 * low, 0), 30), max(high, 180), 1)
    bands = (_sample_values(*(image[..., band, :, :] for image in images)) for band in range(images[0].shape[-3]))
    median = max(float(np.median(values)) for values in bands if values.size)  # of the brightest band
    white = max(min(high, max(_MAX_WHITE * unit, 2.5 * median)), _MIN_WHITE * unit)
    # Bright scenes, such as false colour, need no gamma.
    gamma = float(np.interp(median / white, [0.45, 0.7], [_GAMMA, 1]))
    return Stretch(min(max(0.8 * low, 0), white / 4), white, gamma)


def to_rgba(image: NDArray[Any], stretch: Stretch) -> NDArray[np.uint8]:
    """Three bands (band, y, x) as bytes (y, x, 4), transparent where any band is NaN."""
    valid = np.isfinite(image).all(0)
    scaled = (np.where(valid, image, 0).astype(np.float32) - stretch.black) / (stretch.white - stretch.black)
    return np.rint(255 * np.dstack([*scaled.clip(0, 1) ** stretch.gamma, valid])).astype(np.uint8)
