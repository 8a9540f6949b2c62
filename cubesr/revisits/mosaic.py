"""Blending tiles into one stack of revisits.

Tiles overlap and fade into each other, so that different choices leave no step. They are fixed to the
cube's pixels, so any region comes out the same whichever task asks for it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from cubesr.blocks.windows import Read
from cubesr.core.area import clip_to_window, rasterise_outside
from cubesr.core.cube import AS_GIVEN, EXPORT_KERNEL, QUALITY
from cubesr.core.grid import Grid, Window, intersect_windows, pad_window, relative_window, scale_window, shape_of
from cubesr.io.exports import Export
from cubesr.revisits.clouds import CloudDetector
from cubesr.revisits.composite import Anchor, Choice, Distances, compose_tile
from cubesr.revisits.exports import RestoredFrames
from cubesr.revisits.frames import Block, Frames, Layers, Mask
from cubesr.revisits.targets import Target, days_from

TILE_PX = 128
FADE_PX = 16  # on each side of a tile's edge
# Tiles straddle the edges of blocks, so a block with a halo reads this far beyond itself.
MARGIN_PX = TILE_PX // 2 + FADE_PX
# Within a period, the handicap in days of its ends against its middle, and of all dates against the cube's clearest.
# 1.5 days weigh as much as 1% of cloud.
_PERIOD_END_DAYS, _OTHER_DATE_DAYS = 5, 15
_UNSEEN: dict[str, Any] = {
    "target_hidden": True,
    "clear_revisits": 0,
    "days_from_target": np.nan,
    EXPORT_KERNEL: AS_GIVEN,
}
LAYER_DTYPES = {name: dtype for name, (dtype, _) in QUALITY.items()} | {EXPORT_KERNEL: np.uint8}


class NativeStack(NamedTuple):
    """The revisits of one chunk of an export, on Sentinel-2's own grid."""

    images: NDArray[np.float32]
    core: Window  # of ``images``: the chunk's ground, without the halo
    grid: Grid  # of the core
    chunk_grid: Grid


@dataclass
class Stack:
    """Registered revisits of a window of the cube."""

    window: Window
    images: NDArray[np.float32]  # (revisit, band, y, x); NaN where no date saw the ground
    quality: dict[str, NDArray[Any]]
    choices: dict[tuple[int, int], list[Choice]] = field(default_factory=dict)  # by tile row and column
    area: shapely.Geometry | None = None  # in the cube's pixels
    native: dict[tuple[int, int], NativeStack] = field(default_factory=dict)  # by a chunk's first row and column

    @classmethod
    def unseen(cls, window: Window, revisits: int, bands: int) -> "Stack":
        """A stack of nothing, which takes no memory."""
        shape = shape_of(window)
        quality: dict[str, NDArray[Any]] = {
            name: np.broadcast_to(np.array(_UNSEEN[name], dtype), shape) for name, dtype in LAYER_DTYPES.items()
        }
        return cls(window, np.broadcast_to(np.float32(np.nan), (revisits, bands, *shape)), quality)

    def mark_unseen(self, pixels: Mask) -> None:
        """These pixels, and those outside the area. The images stay, as context for their neighbours."""
        pixels = pixels if self.area is None else pixels | rasterise_outside(self.area, self.window)
        for name, layer in self.quality.items():
            layer[pixels] = _UNSEEN[name]

    def outside_area(self, window: Window, scale: int) -> Mask | None:
        """The pixels of ``window``, on a grid ``scale`` times finer, that the area does not touch, if any."""
        ys, xs = window
        if self.area is None or self.area.contains(shapely.box(xs.start, ys.start, xs.stop, ys.stop)):
            return None
        return rasterise_outside(
            shapely.transform(self.area, lambda points: scale * points), scale_window(window, scale)
        )

    def fine_layer(self, name: str, window: Window, scale: int) -> NDArray[Any]:
        """A quality layer as (1, y, x), on a grid ``scale`` times finer."""
        layer, outside = (
            self.quality[name][None, *relative_window(window, self.window)],
            self.outside_area(window, scale),
        )
        even = np.array_equal(layer, np.broadcast_to(first := layer[0, 0, 0], layer.shape), equal_nan=True)
        if even and outside is None:
            return np.broadcast_to(first, (1, *shape_of(scale_window(window, scale))))
        fine = layer.repeat(scale, 2).repeat(scale, 1)
        if outside is not None:
            fine[0, outside] = _UNSEEN[name]
        return fine


@dataclass(frozen=True)
class Selector:
    """Everything about a selection but the pixels and the target."""

    shape: tuple[int, int]
    times: NDArray[np.datetime64]
    layers: Layers
    n: int = 1
    max_days: float = np.inf
    geometry: np.datetime64 | None = None  # a day near the anchors, if the targets share one geometry
    halo: int = 0
    export: Export | None = None  # if the cube's dates may have been warped off Sentinel-2's grid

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
        return Block(read, window, self.layers)

    def distances(self, target: Target) -> Distances:
        gap, (first, last) = target.days_outside(self.times), target.ends
        off_centre = np.abs(days_from(self.times, target.middle)) / max((last - first).astype(float) / 2, 1)
        own = _PERIOD_END_DAYS * off_centre
        if target.preferred is not None:
            own = np.where(np.arange(len(own)) == target.preferred, 0, own + _OTHER_DATE_DAYS)
        donor = np.where((gap > 0) & (gap <= self.max_days), gap, np.inf)
        return Distances(days_from(self.times, target.time), gap, np.where(gap, np.inf, own), donor)

    def list_tiles(self, region: Window) -> Iterator[tuple[tuple[int, int], Window, Window]]:
        """The index, the core and the window of each tile that has a say in ``region``."""
        for index, core in self._tiles(region).items():
            yield index, core, pad_window(core, FADE_PX, self.shape)

    def find_hidden(self, block: Block, region: Window, step: int) -> Mask:
        """The pixels of one date, as (1, y, x), that any tile would hide."""
        frames, hidden = Frames(block), np.zeros((1, *shape_of(region)), bool)
        for _, _, window in self.list_tiles(region):
            clear = CloudDetector(frames, window, days_from(self.times, self.times[step])).clear(step)
            shared = intersect_windows(window, region)
            hidden[0, *relative_window(shared, region)] |= ~clear[relative_window(shared, window)]
        return hidden

    def compose(self, block: Block, region: Window, target: Target, area: shapely.Geometry | None) -> Stack:
        """``area`` is in the cube's pixels. Tiles further from it than the halo are left out."""
        frames = Frames(block) if self.export is None else RestoredFrames(block, self.export)
        return self.compose_frames(frames, region, target, area)

    def compose_frames(self, frames: Frames, region: Window, target: Target, area: shapely.Geometry | None) -> Stack:
        block, distances, shape = frames.block, self.distances(target), shape_of(region)
        images = np.full((self.n, len(self.layers.bands), *shape), 0, np.float32)  # np.zeros gets no huge pages
        quality: dict[str, NDArray[Any]] = {name: np.zeros(shape, dtype) for name, dtype in LAYER_DTYPES.items()}
        stack, missing_weight = Stack(region, images, quality, area=area), np.zeros(shape, np.float32)
        for index, core, window in self.list_tiles(region):
            if area is not None and clip_to_window(area, window, self.halo + 1).is_empty:
                continue
            detector = CloudDetector(frames, window, days_from(self.times, target.middle))
            if self.geometry is not None and index not in block.anchors:
                block.anchors[index] = Anchor(detector, np.abs(days_from(self.times, self.geometry)))
            tile = compose_tile(detector, distances, self.n, block.anchors.get(index))
            shared, owned = intersect_windows(window, region), intersect_windows(core, region)
            there, here = relative_window(shared, region), relative_window(shared, window)
            weight = np.outer(*(self._fade(axis, core[axis], shared[axis]) for axis in (0, 1)))
            if tile is None:
                missing_weight[there] += weight
                continue
            if not (seen := tile.views[here] > 0).all():
                missing_weight[there] += weight * ~seen
                weight *= seen
            for total, revisit in zip(images, tile.stack, strict=True):
                total[:, *there] += revisit[:, *here] * weight
            quality["target_hidden"][there] |= (distances.gap > 0)[tile.steps[here]] & seen
            there, here = relative_window(owned, region), relative_window(owned, window)
            quality["clear_revisits"][there] = tile.views[here]
            quality["days_from_target"][there] = distances.offset[tile.steps[here]]
            if self.export is not None or self.layers.has_export_kernel:
                for step in np.flatnonzero(np.bincount(tile.steps[here].ravel())).tolist():
                    codes = frames.export_kernel(step, window)[here]
                    np.copyto(quality[EXPORT_KERNEL][there], codes, where=tile.steps[here] == step)
            stack.choices[index] = tile.choices
        if not stack.choices:
            return Stack.unseen(region, self.n, len(self.layers.bands))
        unseen = quality["clear_revisits"] == 0
        if missing_weight.any() or unseen.any():
            # Where one of two tiles has nothing to show, the other has the whole say.
            images /= np.where(unseen, np.nan, 1 - missing_weight)
        stack.mark_unseen(unseen)
        return stack

    def _fade(self, axis: int, core: slice, span: slice) -> NDArray[np.float32]:
        """A tile's weights along ``span``. With its neighbours' they sum to one."""
        centres = np.arange(span.start, span.stop) + 0.5
        from_start = centres - core.start if core.start else np.inf
        from_stop = core.stop - centres if core.stop < self.shape[axis] else np.full_like(centres, np.inf)
        return np.clip(0.5 + np.minimum(from_start, from_stop) / (2 * FADE_PX), 0, 1).astype(np.float32)
