"""Binary morphology with square elements, and connected regions. On small masks, faster than scipy.ndimage."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Mask = NDArray[np.bool_]
_EIGHT_NEIGHBOURS = np.ones((3, 3), bool)


def dilate(mask: Mask, radius: int) -> Mask:
    """As one long row, in which a vertical shift is a horizontal one of a row's length. The reach doubles each pass."""
    height, width = mask.shape
    padded = np.zeros((height + 2 * radius + 1, width + 2 * radius), bool)
    padded[radius : radius + height, radius : radius + width] = mask
    line = padded.ravel()
    for stride in (1, padded.shape[1]):
        covered = 1
        while (step := min(covered, 2 * radius + 1 - covered)) > 0:
            line, covered = line[: -step * stride] | line[step * stride :], covered + step
    return line[: height * padded.shape[1]].reshape(height, -1)[:, :width]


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
