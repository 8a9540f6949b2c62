"""The distribution of any number of values, in bounded memory."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Of a float32's 23 bits. Values then share a bin only within 0.006% of each other, so whole numbers to 16,384 never do.
_DROPPED_BITS = 9


class Distribution(NamedTuple):
    """The highest value of each bin that has any, ascending, and how many values it has."""

    values: NDArray[np.float32]
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, values: NDArray[np.float32]) -> "Distribution":
        values = np.sort(values[np.isfinite(values)] + np.float32(0))  # which makes -0 into 0
        last = _last_of_bins(values)
        return cls(values[last], np.diff(last, prepend=-1))

    def merged(self, other: "Distribution") -> "Distribution":
        values, counts = np.concatenate([self.values, other.values]), np.concatenate([self.counts, other.counts])
        order = values.argsort(kind="stable")
        last = _last_of_bins(values[order])
        return Distribution(values[order][last], np.diff(counts[order].cumsum()[last], prepend=0))

    def quantile(self, share: float) -> float:
        ranks = self.counts.cumsum()
        return float(self.values[ranks.searchsorted(int(share * ranks[-1]))]) if len(ranks) else np.nan

    def matched(self, values: NDArray[np.float32], to: "Distribution") -> NDArray[np.float32]:
        """Some of this distribution's values, as those of the same rank in another."""
        if not (len(self.values) and len(to.values)):
            return np.full_like(values, np.nan)
        ours, theirs = (each.counts.cumsum() / each.counts.sum() for each in (self, to))
        flat, matched = values.ravel(), np.empty(values.size, np.float32)
        order = flat.argsort()  # np.interp is several times as fast on ascending values
        matched[order] = np.interp(flat[order], self.values, np.interp(ours, theirs, to.values))
        return np.where(np.isnan(values), values, matched.reshape(values.shape))


def _last_of_bins(ascending: NDArray[np.float32]) -> NDArray[np.intp]:
    bins = ascending.view(np.int32) >> _DROPPED_BITS
    return np.flatnonzero(np.diff(bins, append=bins[-1:] + 1))
