"""The tiles of a cube, and the stack of revisits that they blend into.

Tiles overlap and fade into each other, so that different choices leave no step. They are fixed to the
cube's pixels, so any region comes out the same whichever task asks for it.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from cubesr.blocks.windows import Read, downloads
from cubesr.core.area import clip_to_window, rasterise_outside
from cubesr.core.cube import AS_GIVEN, EXPORT_KERNEL, QUALITY
from cubesr.core.grid import Grid, Window, intersect_windows, pad_window, relative_window, scale_window, shape_of
from cubesr.io.exports import Export
from cubesr.revisits.choice import Anchor, Choice, Dates, Distances, Tile, choose_dates
from cubesr.revisits.clouds import CloudDetector, CloudForecast
from cubesr.revisits.exports import RestoredFrames
from cubesr.revisits.frames import Block, Frames, Layers, Mask, RecentTiles
from cubesr.revisits.targets import Target, days_from

if TYPE_CHECKING:
    from torch import Tensor

TILE_PX = 128
FADE_PX = 16  # on each side of a tile's edge
# Tiles straddle the edges of blocks, so a block with a halo reads this far beyond itself.
MARGIN_PX = TILE_PX // 2 + FADE_PX
# Within a period, the handicap in days of its ends against its middle, and of all dates against the cube's clearest.
# 1.5 days weigh as much as 1% of cloud.
_PERIOD_END_DAYS, _OTHER_DATE_DAYS = 5, 15
_FORECAST_TILES = 9  # of a block, from which the dates to download are told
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
    coarse: NDArray[np.float32]  # as of a ``Stack``, on the window of ``images``
    shift: NDArray[np.float32] | None


@dataclass
class Stack:
    """Registered revisits of a window of the cube."""

    window: Window
    pixels: NDArray[np.float32] | Tensor  # (revisit, band, y, x), on a GPU if made there; NaN where no date saw them
    coarse_revisits: NDArray[np.float32]  # likewise of the coarse bands, for the first revisit or for all
    quality: dict[str, NDArray[Any]]
    choices: dict[tuple[int, int], list[Choice]] = field(default_factory=dict)  # by tile row and column
    area: shapely.Geometry | None = None  # in the cube's pixels
    native: dict[tuple[int, int], NativeStack] = field(default_factory=dict)  # by a chunk's first row and column
    # (2, y, x), by which the upscaled image is still to be translated. The quality layers are moved already.
    shift: NDArray[np.float32] | None = None

    @property
    def images(self) -> NDArray[np.float32]:
        """``pixels`` on the host."""
        return self.pixels if isinstance(self.pixels, np.ndarray) else self.pixels.numpy(force=True)

    @property
    def coarse(self) -> NDArray[np.float32]:
        """(band, y, x) of the image that is shown. A band is also NaN where it alone has no data."""
        return self.coarse_revisits[0]

    def __getstate__(self) -> dict[str, Any]:
        """Another worker may have no GPU."""
        return vars(self) | {"pixels": self.images}

    @classmethod
    def unseen(cls, window: Window, revisits: int, bands: int, coarse_bands: int) -> Stack:
        """A stack of nothing, which takes no memory."""
        shape = shape_of(window)
        quality: dict[str, NDArray[Any]] = {
            name: np.broadcast_to(np.array(_UNSEEN[name], dtype), shape) for name, dtype in LAYER_DTYPES.items()
        }
        images, coarse = (np.broadcast_to(np.float32(np.nan), (revisits, n, *shape)) for n in (bands, coarse_bands))
        return cls(window, images, coarse, quality)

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
    coarse_revisits: int = 1  # how many of the revisits carry the coarse bands
    shift_result: bool = False  # whether the shift to the anchor is left for after upscaling
    device: str | None = "cpu"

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

    def block(self, read: Read, window: Window, recent: RecentTiles | None = None, parts: int = 1) -> Block:
        """So many ``parts`` share the memory of one block."""
        return Block(read, window, self.layers, len(self.times), recent, parts)

    def unseen(self, region: Window) -> Stack:
        stack = Stack.unseen(region, self.n, len(self.layers.bands), len(self.layers.coarse_bands))
        return replace(stack, coarse_revisits=stack.coarse_revisits[: self.coarse_revisits])

    def distances(self, target: Target) -> Distances:
        gap, (first, last) = target.days_outside(self.times), target.ends
        off_centre = np.abs(days_from(self.times, target.middle)) / max((last - first).astype(float) / 2, 1)
        own = _PERIOD_END_DAYS * off_centre
        if target.preferred is not None:
            own = np.where(np.arange(len(own)) == target.preferred, 0, own + _OTHER_DATE_DAYS)
        donor = np.where((gap > 0) & (gap <= self.max_days), gap, np.inf)
        return Distances(days_from(self.times, target.time), gap, np.where(gap, np.inf, own), donor)

    def list_tiles(
        self, region: Window, area: shapely.Geometry | None = None
    ) -> Iterator[tuple[tuple[int, int], Window, Window]]:
        """The index, the core and the window of each tile that has a say in ``region``, within a halo of ``area``."""
        for index, core in self._tiles(region).items():
            window = pad_window(core, FADE_PX, self.shape)
            if area is None or not clip_to_window(area, window, self.halo + 1).is_empty:
                yield index, core, window

    def find_hidden(self, block: Block, region: Window, step: int) -> Mask:
        """The pixels of one date, as (1, y, x), that any tile would hide."""
        frames, hidden = Frames(block), np.zeros((1, *shape_of(region)), bool)
        days, windows = days_from(self.times, self.times[step]), [window for _, _, window in self.list_tiles(region)]
        for forecast in _list_forecasts(block, windows, days):
            if forecast.clear(step).any():
                block.prefetch_images([step, *forecast.list_references(step, both_sides=True)])
        for window in windows:
            clear = CloudDetector(frames, window, days).clear(step)
            shared = intersect_windows(window, region)
            hidden[0, *relative_window(shared, region)] |= ~clear[relative_window(shared, window)]
        return hidden

    def compose(self, block: Block, region: Window, target: Target, area: shapely.Geometry | None) -> Stack:
        """``area`` is in the cube's pixels. Tiles further from it than the halo are left out."""
        self.prefetch(block, region, target, area)
        frames = Frames(block) if self.export is None else RestoredFrames(block, self.export)
        return self.compose_frames(frames, region, target, area)

    def compose_frames(self, frames: Frames, region: Window, target: Target, area: shapely.Geometry | None) -> Stack:
        import torch  # only workers need it

        from cubesr.resources import choose_device, limit_threads
        from cubesr.revisits.blend import Blend

        distances, days = self.distances(target), days_from(self.times, target.middle)
        # On other accelerators all calls would have to wait for the one thread that drives them.
        device = found if (found := choose_device(self.device)).type == "cuda" else torch.device("cpu")
        # One thread suits images this small, and gives the same sums in every task.
        with limit_threads(None), torch.no_grad():
            blend = Blend(self, region, distances, device)
            for index, core, window in self.list_tiles(region, area):
                blend.add(index, core, window, self._gather_tile(CloudDetector(frames, window, days), index, distances))
            stack = blend.finish()
        if stack.choices:
            stack.area = area
            stack.mark_unseen(stack.quality["clear_revisits"] == 0)
        return stack

    def _gather_tile(self, detector: CloudDetector, index: tuple[int, int], distances: Distances) -> Tile | None:
        if (dates := choose_dates(detector, distances, self.n)) is None:
            return None
        anchors = detector.frames.block.anchors
        if self.geometry is not None and index not in anchors:
            anchors[index] = Anchor(detector, np.abs(days_from(self.times, self.geometry)))
        has_kernel = self.export is not None or self.layers.has_export_kernel
        return Tile.gather(detector, dates, anchors.get(index), self._list_coarse_steps(dates), has_kernel)

    def _list_coarse_steps(self, dates: Dates) -> list[int]:
        return list(dict.fromkeys([*dates.shown, *list(dates.revisits)[: self.coarse_revisits]]))

    def prefetch(self, block: Block, region: Window, target: Target, area: shapely.Geometry | None) -> None:
        """Start to download all dates that ``compose`` is likely to read, going by their SCL."""
        distances, days = self.distances(target), days_from(self.times, target.middle)
        windows = [window for _, _, window in self.list_tiles(region, area)]
        for forecast in _list_forecasts(block, windows, days):
            if (dates := choose_dates(forecast, distances, self.n)) is not None:
                steps = dates.steps
                for step in dates.shown:  # a date that is ranked against others, or has clouds, needs both sides
                    both_sides = bool(dates.donors or target.period or distances.gap[step])
                    steps += forecast.list_references(step, both_sides=both_sides)
                block.prefetch_images(steps)
                block.prefetch(dates.shown, [EXPORT_KERNEL] * self.layers.has_export_kernel)
                block.prefetch(self._list_coarse_steps(dates), self.layers.coarse_bands)

    def fade(self, axis: int, core: slice, span: slice) -> NDArray[np.float32]:
        """A tile's weights along ``span``. With its neighbours' they sum to one."""
        centres = np.arange(span.start, span.stop) + 0.5
        from_start = centres - core.start if core.start else np.inf
        from_stop = core.stop - centres if core.stop < self.shape[axis] else np.full_like(centres, np.inf)
        return np.clip(0.5 + np.minimum(from_start, from_stop) / (2 * FADE_PX), 0, 1).astype(np.float32)


def _list_forecasts(block: Block, windows: Sequence[Window], days: NDArray[np.float64]) -> Iterator[CloudForecast]:
    """For a sample of the tiles, or for none if nothing is downloaded."""
    if downloads(block.read):
        frames = Frames(block)
        for window in windows[:: len(windows) // (_FORECAST_TILES + 1) + 1]:
            yield CloudForecast(frames, window, days)
