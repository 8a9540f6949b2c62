"""Means of many blocks, kept as sums and counts that add up."""

import numpy as np


def tally(values: np.ndarray) -> np.ndarray:
    """The sum and the count of (..., y, x) without NaN, along a new first axis."""
    sums = values.sum(-1).sum(-1, np.float64)
    if np.isfinite(sums).all():
        return np.array([sums, np.full_like(sums, values.shape[-2] * values.shape[-1])])
    known = np.isfinite(values)
    return np.array([np.where(known, values, 0).sum(-1).sum(-1, np.float64), np.count_nonzero(known, (-2, -1))])


@np.errstate(invalid="ignore")
def mean_of(tallied: np.ndarray) -> np.ndarray:
    """NaN where nothing was counted."""
    return tallied[0] / tallied[1]


def levels_of(image: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The tally of the sizes of the values of two images (band, y, x), on a sample of what both have."""
    pair = np.abs([image[:, ::7], other[:, ::7]])
    return tally(pair + 0 * pair[::-1]).sum(-1)
