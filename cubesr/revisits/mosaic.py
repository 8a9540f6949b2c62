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
import shapely
from numpy.typing import NDArray

from cubesr.blocks.windows import Read
from cubesr.core.area import outside_mask, part_in
from cubesr.core.cube import QUALITY
from cubesr.core.grid import Window, intersect_windows, pad_window, relative_window, shape_of
from cubesr.revisits.anchor import Anchor
from cubesr.revisits.frames import Block, Frames
from cubesr.revisits.tile import Choice, compose_tile

TILE_PX = 128
FADE_PX = 16  # on each side of a tile's edge
# Tiles straddle the edges of blocks, so a block with a halo reads this far beyond itself.
MARGIN_PX = TILE_PX // 2 + FADE_PX
_UNSEEN: dict[str, Any] = {"target_hidden": True, "clear_revisits": 0, "days_from_target": np.nan}


@dataclass
class Stack:
    """Registered revisits of a window of the cube."""

    window: Window
    images: NDArray[np.float32]  # (revisit, band, y, x); NaN where no date saw the ground
    quality: dict[str, NDArray[Any]]
    choices: dict[tuple[int, int], list[Choice]] = field(default_factory=dict)  # by tile row and column

    @classmethod
    def unseen(cls, window: Window, revisits: int, bands: int) -> "Stack":
        """A stack of nothing, which takes no memory."""
        shape = shape_of(window)
        quality: dict[str, NDArray[Any]] = {
            name: np.broadcast_to(np.array(_UNSEEN[name], dtype), shape) for name, (dtype, _) in QUALITY.items()
        }
        return cls(window, np.broadcast_to(np.float32(np.nan), (revisits, bands, *shape)), quality)

    def disown(self, pixels: NDArray[np.bool_]) -> None:
        """Mark pixels as unseen. The images stay, as context for their neighbours."""
        for name, layer in self.quality.items():
            layer[pixels] = _UNSEEN[name]


@dataclass(frozen=True)
class Selector:
    """Everything about a selection but the pixels and the target."""

    shape: tuple[int, int]
    times: NDArray[np.datetime64]
    bands: Sequence[str]
    has_scl: bool
    n: int
    geometry: np.datetime64 | None = None  # a day near the anchors, if the targets share one geometry
    halo: int = 0

    def edges(self, axis: int) -> list[int]:
        """Where tiles meet. The outer ones are wider, so that none is too small to register."""
        size = self.shape[axis]
        return [0, *range(TILE_PX * 3 // 2, size - TILE_PX // 2 + 1, TILE_PX), size]

    def _tiles(self, region: Window) -> dict[tuple[int, int], Window]:
        """The cores of the tiles that have a say in ``region``."""
        axes = []
        for axis, span in enumerate(pad_window(region, FADE_PX, self.shape)):
            edges = self.edges(axis)
            touched = range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop))
            axes.append([(index, slice(edges[index], edges[index + 1])) for index in touched])
        return {(row, column): (ys, xs) for (row, ys), (column, xs) in product(*axes)}

    def needs(self, region: Window) -> Window:
        """The window that ``compose`` reads for ``region``."""
        first, *_, last = 2 * list(self._tiles(region).values())
        cores = slice(first[0].start, last[0].stop), slice(first[1].start, last[1].stop)
        return pad_window(cores, FADE_PX, self.shape)

    def block(self, read: Read, window: Window) -> Block:
        return Block(read, window, self.bands, self.has_scl)

    def _days_from(self, date: np.datetime64) -> NDArray[np.float64]:
        return (self.times.astype("M8[D]") - date.astype("M8[D]")).astype(np.float64)

    def compose(self, block: Block, region: Window, target: np.datetime64, area: shapely.Geometry | None) -> Stack:
        """``area`` is in the cube's pixels. Tiles further from it than the halo are left out."""
        frames, days = Frames(block), self._days_from(target)
        on_target = sorted(np.flatnonzero(days == 0).tolist(), key=lambda step: abs(self.times[step] - target))
        stack = Stack(
            region,
            np.full((self.n, len(self.bands), *shape_of(region)), 0, np.float32),  # np.zeros gets no huge pages
            {name: np.zeros(shape_of(region), dtype) for name, (dtype, _) in QUALITY.items()},
        )
        for index, core in self._tiles(region).items():
            window = pad_window(core, FADE_PX, self.shape)
            if area is not None and part_in(area, window, self.halo + 1).is_empty:
                continue
            if self.geometry is not None and index not in block.anchors:
                block.anchors[index] = Anchor(frames, window, self._days_from(self.geometry))
            if (tile := compose_tile(frames, window, days, on_target, self.n, block.anchors.get(index))) is None:
                continue
            shared, owned = intersect_windows(window, region), intersect_windows(core, region)
            weight = np.outer(*(self._fade(axis, core[axis], shared[axis]) for axis in (0, 1)))
            for total, revisit in zip(stack.images, tile.stack, strict=True):
                total[:, *relative_window(shared, region)] += revisit[:, *relative_window(shared, window)] * weight
            for name in ("clear_revisits", "days_from_target"):
                stack.quality[name][relative_window(owned, region)] = tile.quality[name][relative_window(owned, window)]
            stack.quality["target_hidden"][relative_window(shared, region)] |= tile.quality["target_hidden"][
                relative_window(shared, window)
            ]
            stack.choices[index] = tile.choices
        if not stack.choices:
            return Stack.unseen(region, self.n, len(self.bands))
        if (unseen := stack.quality["clear_revisits"] == 0).any():
            np.copyto(stack.images, np.nan, where=unseen)
        stack.disown(unseen if area is None else unseen | outside_mask(area, region))
        return stack

    def _fade(self, axis: int, core: slice, span: slice) -> NDArray[np.float32]:
        """A tile's weights along ``span``. With its neighbours' they sum to one."""
        centres = np.arange(span.start, span.stop) + 0.5
        from_start = centres - core.start if core.start else np.inf
        from_stop = core.stop - centres if core.stop < self.shape[axis] else np.full_like(centres, np.inf)
        return np.clip(0.5 + np.minimum(from_start, from_stop) / (2 * FADE_PX), 0, 1).astype(np.float32)
