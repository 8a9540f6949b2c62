"""Binary morphology with square elements, and connected regions. On small masks, faster than scipy.ndimage."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Mask = NDArray[np.bool_]
_EIGHT_NEIGHBOURS = np.ones((3, 3), bool)


def to_cells(values: NDArray[Any], combine: np.ufunc = np.add) -> NDArray[Any]:
    """Reduce each cell of 2 x 2 pixels of (..., y, x). An odd last row or column counts twice."""
    height, width = values.shape[-2:]
    if height % 2 or width % 2:
        values = np.pad(values, [(0, 0)] * (values.ndim - 2) + [(0, height % 2), (0, width % 2)], "edge")
    rows = combine(values[..., ::2, :], values[..., 1::2, :])
    return combine(rows[..., ::2], rows[..., 1::2])


def dilate(mask: Mask, radius: int) -> Mask:
    return _sweep(mask, radius, np.logical_or)


def erode(mask: Mask, radius: int) -> Mask:
    """The image's edge does not erode."""
    return _sweep(mask, radius, np.logical_and)


def has_core(mask: Mask, radius: int) -> bool:
    """Whether ``erode`` leaves anything. That takes one of a sparse grid of pixels, which are tried first."""
    return bool(np.count_nonzero(mask[:: radius + 1, :: radius + 1]) and np.count_nonzero(erode(mask, radius)))


def _sweep(mask: Mask, radius: int, combine: np.ufunc) -> Mask:
    """As one long row, in which a vertical shift is a horizontal one of a row's length. The reach doubles each pass."""
    height, width = mask.shape
    if np.count_nonzero(mask) in (0, mask.size):
        return mask.copy()
    padded = np.empty((height + 2 * radius + 1, width + 2 * radius), bool)
    padded.fill(combine.identity)
    padded[radius : radius + height, radius : radius + width] = mask
    line = padded.ravel()
    for stride in (1, padded.shape[1]):
        covered = 1
        while (step := min(covered, 2 * radius + 1 - covered)) > 0:
            line, covered = combine(line[: -step * stride], line[step * stride :]), covered + step
    return line[: height * padded.shape[1]].reshape(height, -1)[:, :width]


def opening(mask: Mask, radius: int) -> Mask:
    """Without the parts that are narrower than the element."""
    core = erode(mask, radius)
    return dilate(core, radius) if core.any() else core


class Regions:
    """The connected regions of a mask. Their statistics are arrays with an item for each, after one for the rest."""

    def __init__(self, mask: Mask) -> None:
        labels, count = ndimage.label(mask, _EIGHT_NEIGHBOURS)
        # As runs of one label, of which there are far fewer than pixels.
        line, self._shape = labels.ravel(), mask.shape
        edges = np.concatenate([[0], np.flatnonzero(line[1:] != line[:-1]) + 1, [line.size]])
        self._starts, self._lengths, self._labels = edges[:-1], edges[1:] - edges[:-1], line[edges[:-1]].astype(np.intp)
        self.areas = np.bincount(self._labels, self._lengths, count + 1)
        self._divisors = np.maximum(self.areas, 1)

    def mean(self, values: NDArray[np.generic]) -> NDArray[np.float64]:
        runs = np.add.reduceat(values.ravel(), self._starts, dtype=np.float32)
        return np.bincount(self._labels, runs, len(self.areas)) / self._divisors

    def select(self, chosen: Mask) -> Mask:
        """The pixels of the regions for which ``chosen`` is true."""
        return (chosen[self._labels] & (self._labels > 0)).repeat(self._lengths).reshape(self._shape)


def connected_to(seeds: Mask, mask: Mask) -> Mask:
    """The regions of ``seeds | mask`` that hold a seed."""
    if not seeds.any():
        return seeds
    regions = Regions(seeds | mask)
    return regions.select(regions.mean(seeds) > 0)
