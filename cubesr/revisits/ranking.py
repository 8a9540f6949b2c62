"""Which dates suit a tile: the three criteria of section 3.1 of the Sen4X paper.

A date's score is in days, and lower is better: its distance from the target, plus a penalty for the
share of the tile that is masked, snow, or brighter than 0.8.
"""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cubesr.core.cube import SNOW
from cubesr.core.grid import Window
from cubesr.revisits.frames import Frames

# Days that a wholly spoilt tile costs. Revisits that lend detail may be far off in time but must be
# clean; the image that is shown must be near, and snow on it is the ground of that day.
_LENDING_DAYS = 300
_SHOWING_DAYS = 150
_BRIGHT = 0.8


class Ranking:
    def __init__(self, frames: Frames, window: Window, days: NDArray[np.float64]) -> None:
        self._frames, self._window, self._days = frames, window, np.abs(days)
        self._shares: dict[tuple[int, bool], tuple[float, float]] = {}

    def shares(self, step: int, *, bands: bool) -> tuple[float, float]:
        """The spoilt and the snowy share. Without ``bands``, lower bounds that cost only the SCL."""
        if (step, bands) not in self._shares:
            snow = self._frames.classes(step, self._window) == SNOW
            good = (self._frames.clear if bands else self._frames.unmasked)(step, self._window)
            if bands and good.any():
                good &= snow | (self._frames.image(step, self._window).max(0) <= _BRIGHT)
            self._shares[step, bands] = (
                1 - np.count_nonzero(good) / good.size,
                np.count_nonzero(good & snow) / good.size,
            )
        return self._shares[step, bands]

    def score(self, step: int, *, showing: bool = False, bands: bool = True) -> float:
        spoilt, snow = self.shares(step, bands=bands)
        return float(self._days[step] + (_SHOWING_DAYS * spoilt if showing else _LENDING_DAYS * (spoilt + snow)))

    def best_first(self, *, showing: bool, wanted: NDArray[np.bool_] | None = None) -> Iterator[int]:
        """The dates that see some of ``wanted``, which the caller may shrink on the way.

        Distance bounds a score from below, and so does the SCL, so the pixels of a date are read only
        once nothing else can beat it.
        """
        queue = [(float(days), step, 0) for step, days in enumerate(self._days)]
        heapq.heapify(queue)
        while queue and (wanted is None or wanted.any()):
            _, step, known = heapq.heappop(queue)
            seen = (self._frames.clear if known else self._frames.unmasked)(step, self._window)
            if not (seen if wanted is None else seen & wanted).any():
                continue
            if known == 2:
                yield step
            else:
                heapq.heappush(queue, (self.score(step, showing=showing, bands=bool(known)), step, known + 1))


def clear_middle_date(times: NDArray[np.datetime64], samples: Sequence[tuple[Frames, Window]]) -> np.datetime64:
    """The clearest date near the middle of the period. Its ends cost as much as a tenth of cloud."""
    offsets = (times - times.min()) / np.timedelta64(1, "D")
    distance = 0.1 * np.abs(offsets - offsets.max() / 2) / max(offsets.max() / 2, 1)
    rankings = [Ranking(frames, window, distance) for frames, window in samples]

    def cost(step: int, *, bands: bool) -> float:
        return float(distance[step] + np.mean([sum(ranking.shares(step, bands=bands)) for ranking in rankings]))

    best, lowest = 0, np.inf
    for step in np.argsort(distance, kind="stable"):
        if distance[step] < lowest and cost(step, bands=False) < lowest and cost(step, bands=True) < lowest:
            best, lowest = step, cost(step, bands=True)
    return np.datetime64(times[best], "ns")
