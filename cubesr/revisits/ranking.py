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


def _share_spoilt(detector: CloudDetector, step: int, clear: Mask | None, among: Mask | None = None) -> float:
    """Of the pixels ``among``, or of all. Without its ``clear`` mask, a lower bound that reads only the SCL."""
    scene = detector.scene(step)
    good = scene.maybe_clear if clear is None else clear
    if clear is not None and np.count_nonzero(good) and np.count_nonzero(bright := detector.overexposed(step)):
        good = good & (~bright | (scene.classes == SENTINEL2.mask.snow))
    return 1 - (np.count_nonzero(good) / good.size if among is None else good[among].mean())


def lending_penalty(detector: CloudDetector, step: int, clear: Mask | None) -> float:
    bare = detector.scene(step).scl_bare
    spoilt = 1 - np.count_nonzero(bare) / bare.size if clear is None else _share_spoilt(detector, step, clear & bare)
    return _LENDING_DAYS * spoilt


def _showing_penalty(detector: CloudDetector, step: int, clear: Mask | None, among: Mask | None = None) -> float:
    haze = 0 if clear is None else detector.haze(step)
    return _SHOWING_DAYS * _share_spoilt(detector, step, clear, among) + _HAZE_DAYS * haze


def best_first(
    detector: CloudDetector,
    distances: NDArray[np.float64],
    *,
    showing: bool,
    wanted: Mask | None = None,
    among: Mask | None = None,
) -> Iterator[tuple[int, float]]:
    """The dates at a finite distance that see some of ``wanted``, which the caller may shrink on the way.

    Each comes with its score. Distance bounds that from below, and so does the SCL, so a date's bands are read only
    once nothing else can beat it. The last date to be shown has no rival, and keeps its bound.
    """
    queue = [(distances[step], step, 0) for step in np.flatnonzero(np.isfinite(distances)).tolist()]
    heapq.heapify(queue)
    while queue and (wanted is None or wanted.any()):
        score, step, stage = heapq.heappop(queue)
        clear = detector.clear(step, quick=not showing) if stage else None
        seen = detector.scene(step).maybe_clear if clear is None else clear
        if not np.count_nonzero(seen if wanted is None else seen & wanted):
            continue
        if stage == 2 or (stage and showing and not queue):
            yield step, score
        else:
            days = _showing_penalty(detector, step, clear, among) if showing else lending_penalty(detector, step, clear)
            heapq.heappush(queue, (distances[step] + days, step, stage + 1))


def find_clearest(detectors: Sequence[CloudDetector], distances: NDArray[np.float64], *, avoid_snow: bool) -> int:
    """The date with the best mean score for showing in all these windows."""

    def score(step: int, *, exact: bool) -> float:
        total = sum(_showing_penalty(each, step, each.clear(step) if exact else None) for each in detectors)
        snow = sum((detector.scene(step).classes == SENTINEL2.mask.snow).mean() for detector in detectors)
        return float(distances[step] + (total + avoid_snow * _SHOWING_DAYS * snow) / len(detectors))

    best, lowest = 0, np.inf
    for step in np.argsort(distances, kind="stable").tolist():
        if distances[step] < lowest and score(step, exact=False) < lowest and (own := score(step, exact=True)) < lowest:
            best, lowest = step, own
    return best
