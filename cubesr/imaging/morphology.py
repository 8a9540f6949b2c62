"""Binary morphology with square elements, and connected regions. On small masks, faster than scipy.ndimage."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Mask = NDArray[np.bool_]
_EIGHT_NEIGHBOURS = np.ones((3, 3), bool)


def dilate(mask: Mask, radius: int) -> Mask:
    grown = mask.copy()
    for lines in (grown, grown.T):
        for _ in range(radius):
            lines[1:] |= lines[:-1]
            lines[:-1] |= lines[1:]
    return grown


def erode(mask: Mask, radius: int) -> Mask:
    """The image's edge does not erode."""
    return ~dilate(~mask, radius)


def opening(mask: Mask, radius: int) -> Mask:
    """Without the parts that are narrower than the element."""
    core = erode(mask, radius)
    return dilate(core, radius) if core.any() else core


class Regions:
    """The connected regions of a mask. Their statistics are arrays with an item for each, after one for the rest."""

    def __init__(self, mask: Mask) -> None:
        self.labels, count = ndimage.label(mask, _EIGHT_NEIGHBOURS)
        self.areas = np.bincount(self.labels.ravel(), minlength=count + 1)

    def mean(self, values: NDArray[np.generic]) -> NDArray[np.float64]:
        return np.bincount(self.labels.ravel(), values.ravel(), len(self.areas)) / self.areas.clip(1)

    def select(self, chosen: Mask) -> Mask:
        """The pixels of the regions for which ``chosen`` is true."""
        return np.r_[False, chosen[1:]].take(self.labels)


def connected_to(seeds: Mask, mask: Mask) -> Mask:
    """The regions of ``seeds | mask`` that hold a seed."""
    if not seeds.any():
        return seeds
    regions = Regions(seeds | mask)
    return regions.select(regions.mean(seeds) > 0)
