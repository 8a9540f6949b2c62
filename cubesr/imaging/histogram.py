"""Histograms of any number of values in bounded memory, and histogram matching."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cubesr.core.nodata import valid_pixels
from cubesr.imaging import Image

# Of a float32's 23 bits. Values then share a bin only within 0.006% of each other, so whole numbers to 16,384 never do.
_DROPPED_BITS = 9


class Histogram(NamedTuple):
    """The highest value of each bin that has any, ascending, and how many values it has."""

    values: NDArray[np.float32]
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, values: NDArray[np.float32], *, exact: bool = False) -> "Histogram":
        """Of the finite values. With ``exact`` each distinct value has a bin, so memory is not bounded."""
        values = np.sort(values[np.isfinite(values)] + np.float32(0))  # which makes -0 into 0
        last = _find_bin_ends(values, 0 if exact else _DROPPED_BITS)
        return cls(values[last], np.diff(last, prepend=-1))

    def merge(self, other: "Histogram") -> "Histogram":
        values, counts = np.concatenate([self.values, other.values]), np.concatenate([self.counts, other.counts])
        order = values.argsort(kind="stable")
        last = _find_bin_ends(values[order], _DROPPED_BITS)
        return Histogram(values[order][last], np.diff(counts[order].cumsum()[last], prepend=0))

    def quantile(self, share: float) -> float:
        ranks = self.counts.cumsum()
        return float(self.values[ranks.searchsorted(int(share * ranks[-1]))]) if len(ranks) else np.nan

    def match(self, values: NDArray[np.float32], to: "Histogram") -> NDArray[np.float32]:
        """Replace some of this histogram's values with those of the same rank in another."""
        if not (len(self.values) and len(to.values)):
            return np.full_like(values, np.nan)
        ours, theirs = (each.counts.cumsum() / each.counts.sum() for each in (self, to))
        flat, matched = values.ravel(), np.empty(values.size, np.float32)
        order = flat.argsort()  # np.interp is several times as fast on ascending values
        matched[order] = np.interp(flat[order], self.values, np.interp(ours, theirs, to.values))
        return np.where(np.isnan(values), values, matched.reshape(values.shape))


def _find_bin_ends(ascending: NDArray[np.float32], dropped_bits: int) -> NDArray[np.intp]:
    bins = ascending.view(np.int32) >> dropped_bits
    return np.flatnonzero(np.diff(bins, append=bins[-1:] + 1))


def match_histograms(fine: Image, coarse: Image) -> Image:
    """Give each band of ``fine`` the histogram of that band of ``coarse``, a coarser image of the same ground."""
    scale, known = fine.shape[-1] // coarse.shape[-1], valid_pixels(fine)
    shared = known[scale // 2 :: scale, scale // 2 :: scale] & valid_pixels(coarse)
    pairs = zip(np.where(known, fine, np.nan), coarse[:, shared], strict=True)
    return np.array([Histogram.of(band, exact=True).match(band, Histogram.of(to, exact=True)) for band, to in pairs])
