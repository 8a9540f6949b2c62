"""Blending tiles into one stack of revisits.

Tiles overlap and fade into each other, so that different choices leave no step. They are fixed to the
cube's pixels, so any region comes out the same whichever task asks for it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubesr.cube.conventions import QUALITY
from cubesr.cube.grid import Window, grow, overlap, shape_of, within
from cubesr.cube.pixels import Read
from cubesr.revisits.frames import Frames
from cubesr.revisits.tile import Choice, compose_tile

TILE_PX = 128
FADE_PX = 16  # on each side of a tile's edge
# Tiles straddle the edges of blocks, so a block with a halo reads this far beyond itself.
MARGIN_PX = TILE_PX // 2 + FADE_PX


@dataclass
class Stack:
    """Registered revisits of a window of the cube."""

    window: Window
    images: NDArray[np.float32]  # (revisit, band, y, x); NaN where no date saw the ground
    quality: dict[str, NDArray[Any]]
    choices: dict[tuple[int, int], list[Choice]] = field(default_factory=dict)  # by tile row and column


@dataclass(frozen=True)
class Selector:
    """Everything about a selection but the pixels and the target."""

    shape: tuple[int, int]
    times: NDArray[np.datetime64]
    bands: Sequence[str]
    has_scl: bool
    n: int

    def edges(self, axis: int) -> list[int]:
        """Where tiles meet. The outer ones are wider, so that none is too small to register."""
        size = self.shape[axis]
        return [0, *range(TILE_PX * 3 // 2, size - TILE_PX // 2 + 1, TILE_PX), size]

    def _tiles(self, region: Window) -> dict[tuple[int, int], Window]:
        """The cores of the tiles that have a say in ``region``."""
        axes = []
        for axis, span in enumerate(grow(region, FADE_PX, self.shape)):
            edges = self.edges(axis)
            touched = range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop))
            axes.append([(index, slice(edges[index], edges[index + 1])) for index in touched])
        return {(row, column): (ys, xs) for (row, ys), (column, xs) in product(*axes)}

    def needs(self, region: Window) -> Window:
        """The window that ``compose`` reads for ``region``."""
        first, *_, last = 2 * list(self._tiles(region).values())
        cores = slice(first[0].start, last[0].stop), slice(first[1].start, last[1].stop)
        return grow(cores, FADE_PX, self.shape)

    def frames(self, read: Read, window: Window) -> Frames:
        return Frames(read, window, self.bands, self.has_scl)

    def compose(self, read: Read, region: Window, target: np.datetime64) -> Stack:
        frames = self.frames(read, self.needs(region))
        days = (self.times.astype("M8[D]") - target.astype("M8[D]")).astype(np.float64)
        on_target = sorted(np.flatnonzero(days == 0).tolist(), key=lambda step: abs(self.times[step] - target))
        stack = Stack(
            region,
            np.zeros((self.n, len(self.bands), *shape_of(region)), np.float32),
            {name: np.zeros(shape_of(region), dtype) for name, (dtype, _) in QUALITY.items()},
        )
        for index, core in self._tiles(region).items():
            window = grow(core, FADE_PX, self.shape)
            if (tile := compose_tile(frames, window, days, on_target, self.n)) is None:
                continue
            shared, owned = overlap(window, region), overlap(core, region)
            weight = np.outer(*(self._fade(axis, core[axis], shared[axis]) for axis in (0, 1)))
            stack.images[..., *within(shared, region)] += tile.stack[..., *within(shared, window)] * weight
            for name in ("clear_revisits", "days_from_target"):
                stack.quality[name][within(owned, region)] = tile.quality[name][within(owned, window)]
            stack.quality["target_hidden"][within(shared, region)] |= tile.quality["target_hidden"][
                within(shared, window)
            ]
            stack.choices[index] = tile.choices
        if (unseen := stack.quality["clear_revisits"] == 0).any():
            stack.images[..., unseen] = np.nan
            stack.quality["target_hidden"][unseen] = True
            stack.quality["days_from_target"][unseen] = np.nan
        return stack

    def _fade(self, axis: int, core: slice, span: slice) -> NDArray[np.float32]:
        """A tile's weights along ``span``. With its neighbours' they sum to one."""
        centres = np.arange(span.start, span.stop) + 0.5
        from_start = centres - core.start if core.start else np.inf
        from_stop = core.stop - centres if core.stop < self.shape[axis] else np.full_like(centres, np.inf)
        return np.clip(0.5 + np.minimum(from_start, from_stop) / (2 * FADE_PX), 0, 1).astype(np.float32)
