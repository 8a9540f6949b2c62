"""One geometry for a series: in each tile, every date is registered to the same clear one."""

import numpy as np
from numpy.typing import NDArray

from cubesr.core.grid import Window
from cubesr.imaging.register import Shift, detail_of, find_shift
from cubesr.revisits.frames import Frames
from cubesr.revisits.ranking import Ranking


class Anchor:
    """The best date of a tile near ``days`` = 0. Each date's shift is found once, whichever target asks."""

    def __init__(self, frames: Frames, window: Window, days: NDArray[np.float64]) -> None:
        step = next(Ranking(frames, window, days).best_first(showing=False), None)
        self._window = window
        self._detail = None if step is None else detail_of(*frames.observation(step, window))
        self._shifts: dict[int | None, Shift | None] = {step: (0.0, 0.0)}

    def shift(self, frames: Frames, step: int) -> Shift | None:
        if step not in self._shifts:
            self._shifts[step] = find_shift(self._detail, detail_of(*frames.observation(step, self._window)))
        return self._shifts[step]
