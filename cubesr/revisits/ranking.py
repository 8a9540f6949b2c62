"""Which dates suit a tile: the three criteria of section 3.1 of the Sen4X paper.

A date's score is in days, and lower is better: its distance from the target, plus a penalty for the
share of the tile that is masked, snow, or brighter than 0.8.
"""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cubesr.revisits.clouds import CloudDetector
from cubesr.revisits.frames import Mask
from cubesr.sensors import SENTINEL2

# Penalty, in days, for a fully masked tile. Revisits that lend detail may be far off in time but must be clean.
# The image that is shown must be near, and snow on it is the ground of that day.
_LENDING_DAYS, _SHOWING_DAYS = 300, 150
# Penalty, in days, for showing a date with as much haze as goes unmasked.
_HAZE_DAYS = 20


def penalty(detector: CloudDetector, step: int, *, showing: bool, exact: bool, among: Mask | None = None) -> float:
    """Of the pixels ``among``, or of all. Unless ``exact``, a lower bound that reads only the SCL."""
    scene = detector.scene(step)
    good = detector.clear(step) if exact else scene.maybe_clear
    good = good & ~scene.overexposed if exact and good.any() else good
    good = good if showing else good & (scene.classes != SENTINEL2.mask.snow)
    spoilt = 1 - np.count_nonzero(good) / good.size if among is None else 1 - good[among].mean()
    if not showing:
        return _LENDING_DAYS * spoilt
    return _SHOWING_DAYS * spoilt + (_HAZE_DAYS * detector.haze(step) if exact else 0)


def best_first(
    detector: CloudDetector,
    distances: NDArray[np.float64],
    *,
    showing: bool,
    wanted: Mask | None = None,
    among: Mask | None = None,
) -> Iterator[int]:
    """The dates at a finite distance that see some of ``wanted``, which the caller may shrink on the way.

    Distance bounds a score from below, and so does the SCL, so a date's bands are read only once nothing else can
    beat it.
    """
    queue = [(distances[step], step, 0) for step in np.flatnonzero(np.isfinite(distances)).tolist()]
    heapq.heapify(queue)
    while queue and (wanted is None or wanted.any()):
        _, step, stage = heapq.heappop(queue)
        seen = detector.clear(step) if stage else detector.scene(step).maybe_clear
        if not (seen if wanted is None else seen & wanted).any():
            continue
        if stage == 2 or (stage and not queue):
            yield step
        else:
            score = distances[step] + penalty(detector, step, showing=showing, exact=bool(stage), among=among)
            heapq.heappush(queue, (score, step, stage + 1))


def find_clearest(detectors: Sequence[CloudDetector], distances: NDArray[np.float64], *, avoid_snow: bool) -> int:
    """The date with the best mean score for showing in all these windows."""

    def score(step: int, *, exact: bool) -> float:
        total = sum(penalty(detector, step, showing=True, exact=exact) for detector in detectors)
        snow = sum((detector.scene(step).classes == SENTINEL2.mask.snow).mean() for detector in detectors)
        return float(distances[step] + (total + avoid_snow * _SHOWING_DAYS * snow) / len(detectors))

    best, lowest = 0, np.inf
    for step in np.argsort(distances, kind="stable").tolist():
        if distances[step] < lowest and score(step, exact=False) < lowest and (own := score(step, exact=True)) < lowest:
            best, lowest = step, own
    return best
