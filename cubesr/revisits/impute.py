"""Filling masked pixels without leaving an edge."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cubesr.imaging.inpaint import inpaint

# Brightness is matched by a ratio, so that dark water stays dark. The pedestal keeps it finite.
_PEDESTAL = 0.02
# Masks miss the fringes of clouds and shadows, so pixels this near one are not trusted for matching.
_FRINGE_PX = 3
# Log ratios further than this from the tile's median are change on the ground, not light.
_LOCAL_LIMIT = 0.15
# A tile's median counts in full once this share of it can be compared.
_FULL_SUPPORT = 0.05


def fill(
    image: NDArray[np.float32], clear: NDArray[np.bool_], donor: NDArray[np.float32], donor_clear: NDArray[np.bool_]
) -> NDArray[np.float32]:
    """``image`` where it is clear, and elsewhere ``donor`` brought to the brightness of ``image``."""
    if clear.all():
        return image
    both = clear & donor_clear
    trusted = ndimage.minimum_filter(both, 2 * _FRINGE_PX + 1)
    compared = trusted if trusted.any() else both
    if not compared.any():
        return np.where(clear, image, donor)
    lifted = np.maximum(donor + _PEDESTAL, _PEDESTAL / 2)
    ratio = np.log(np.maximum(image + _PEDESTAL, _PEDESTAL / 2) / lifted)
    samples = ratio[:, compared]
    median = np.median(samples[:, :: max(samples.shape[1] // 2000, 1)], axis=1)[:, None, None]
    median *= min(compared.mean() / _FULL_SUPPORT, 1)
    local = inpaint(np.clip(ratio - median, -_LOCAL_LIMIT, _LOCAL_LIMIT), compared)
    return np.where(clear, image, donor + lifted * np.expm1(median + local))
