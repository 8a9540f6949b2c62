"""``stable_mask``: the ground that two dates show alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from numbers import Real
from typing import Any, Literal

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.graph import Call, Graph, recompute_after
from cubesr.blocks.images import Markers, compute_date_ranges, get_markers, read_image
from cubesr.blocks.windows import Read, plan_reads
from cubesr.core.axes import get_directions, orient
from cubesr.core.bands import SCL, with_scl
from cubesr.core.cube import normalise_cube
from cubesr.core.grid import (
    Grid,
    Window,
    get_chunk_sizes,
    iter_blocks,
    pad_window,
    relative_window,
    shape_of,
    shift_window,
)
from cubesr.core.nodata import valid_pixels
from cubesr.core.times import merge_same_day
from cubesr.errors import InputError
from cubesr.imaging import Image
from cubesr.imaging.register import estimate_shift, refine_shift, translate_valid
from cubesr.imaging.ssim import compute_ssim
from cubesr.sensors import RGBN

MAX_DATES, MAX_WINDOW_PX = 64, 64
# Each tile has a shift and an adaptive threshold of its own, judged with this margin.
TILE_PX, _CONTEXT_PX = 128, 32
# The adaptive threshold lets this share of unrelated ground pass. Even ground is alike everywhere, so it has a ceiling.
_BY_CHANCE, _HIGHEST_THRESHOLD = 0.05, 0.9
# Registration reaches 3 px, so it is first done on means of this many.
_COARSE_PX = 3


def stable_mask(
    cube: xr.Dataset | xr.DataArray,
    *,
    window: int = 8,
    stride: int = 4,
    threshold: float | Literal["adaptive"] = 0.5,
    align: bool = False,
) -> xr.DataArray:
    """Find where each pair of dates shows the same structure, by local SSIM.

    Each date is first stretched from its minimum to its maximum. A pixel is stable if the mean SSIM of the
    windows over it, and of the bands, is above the threshold.

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray
        Two or more dates of any bands, in any unit, as (time, y, x). Where it has all of red, green, blue
        and nir, only those are compared. Clouds of an ``scl`` count as no-data.
    window, stride : int, default 8 and 4
        The side of a window and the step between windows, in pixels.
    threshold : float or "adaptive", default 0.5
        An SSIM; or ``"adaptive"``, for the one that a twentieth of unrelated ground nearby passes.
    align : bool, default False
        First co-register the later date to the earlier, tile by tile, for shifts of up to 9 pixels.

    Returns
    -------
    xarray.DataArray
        Lazy and boolean (pair, y, x), false where either date has no data. Along ``pair``, ``first`` and ``second``
        are the dates, and ``stable_share`` is the stable part of the pixels that both have.

    Raises
    ------
    InputError
        If the cube has fewer than 2 or more than 64 dates, or an option is out of range.

    Examples
    --------
    >>> from cubesr import demo
    >>> mask = demo.make_cube().isel(time=[0, 3, 5]).sr.stable_mask()
    >>> mask.shape, bool(mask.stable_share.min() > 0.8)
    ((3, 64, 64), True)
    """
    if (
        not all(isinstance(n, int | np.integer) for n in (window, stride))
        or not 1 <= stride <= window <= MAX_WINDOW_PX
        or window < 2
    ):
        raise InputError(f"window={window!r} must be 2 to {MAX_WINDOW_PX} pixels, and stride={stride!r} 1 to window.")
    if threshold != "adaptive" and not (isinstance(threshold, Real) and -1 <= float(threshold) <= 1):
        raise InputError(f"threshold={threshold!r} must be an SSIM from -1 to 1, or 'adaptive'.")
    dataset = normalise_cube(cube)
    if set(RGBN) <= set(dataset):
        dataset = dataset[with_scl(RGBN, dataset)]
    dataset = merge_same_day(dataset)
    if not 2 <= (dates := dataset.sizes.get("time", 1)) <= MAX_DATES:
        raise InputError(f"The cube has {dates} date(s) along 'time', and 2 to {MAX_DATES} are needed. Select some.")
    markers = get_markers(dataset)
    test = StabilityTest([name for name in markers if name != SCL], int(window), int(stride), threshold, align)
    grid, margin, limits = Grid.of(dataset), window + stride + _CONTEXT_PX, compute_date_ranges(dataset)
    pixels = plan_reads(dataset, list(markers), "time", margin)
    recompute_after([pixels], limits)

    graph, times = Graph(pixels, test, limits.name), dataset["time"].values
    pairs, stretch = list(combinations(np.argsort(times, kind="stable").tolist(), 2)), graph.use(limits)
    calls: dict[tuple[int, ...], Call] = {}
    for index, block in iter_blocks(grid.shape, pixels.block_px):
        region = pad_window(block, margin, grid.shape)
        for number, pair in enumerate(pairs):
            calls[number, *index] = (_compare_block, pixels.task(region), region, block, pair, markers, stretch, test)
    compared = graph.add("compare", calls)
    chunks = [[1] * len(pairs), *get_chunk_sizes(grid.shape, pixels.block_px)]
    mask = graph.array("stable", {i: (operator.getitem, ref, 0) for i, ref in compared.items()}, chunks, np.bool_)
    ones = [[1] * len(axis) for axis in chunks]
    stable, known = (
        graph.array(name, {i: (operator.getitem, ref, part) for i, ref in compared.items()}, ones, np.int64).sum((1, 2))
        for part, name in enumerate(("stable-count", "known-count"), 1)
    )
    first, second = times[np.transpose(pairs)]
    along = {"first": first, "second": second, "stable_share": stable / da.where(known > 0, known, np.nan)}
    result = xr.Dataset({"stable": (("pair", "y", "x"), mask)}, {name: ("pair", v) for name, v in along.items()})
    return orient(grid.label(result), get_directions(cube))["stable"]


def _compare_block(
    read: Read, region: Window, block: Window, pair: Sequence[int], markers: Markers, limits: Any, test: StabilityTest
) -> tuple[NDArray[np.bool_], NDArray[np.int64], NDArray[np.int64]]:
    """The mask of ``block``, and how many of its pixels are stable and known. ``read`` gives ``region``."""
    first, second = (stretch_to_unit(read_image(read, markers, step), limits[step]) for step in pair)
    stable, known = np.empty((2, 1, *shape_of(block)), bool)
    context = test.window + _CONTEXT_PX * (test.align or test.threshold == "adaptive")
    for _, part in iter_blocks(shape_of(block), TILE_PX):
        tile = shift_window(part, block[0].start, block[1].start)
        # Windows are fixed to the cube's first pixel.
        ys, xs = (
            slice(
                max(math.floor((span.start - context) / test.stride) * test.stride, 0),
                min(span.stop + context, end.stop),
            )
            for span, end in zip(tile, region, strict=True)
        )
        results = test.find_stable(*(image[:, *relative_window((ys, xs), region)] for image in (first, second)))
        stable[0][part], known[0][part] = (result[relative_window(tile, (ys, xs))] for result in results)
    return stable, stable.sum(keepdims=True), known.sum(keepdims=True)


@dataclass(frozen=True)
class StabilityTest:
    """Which pixels of two images, each from 0 to 1, show the same structure, by SSIM in sliding windows."""

    bands: Sequence[str]
    window: int = 8
    stride: int = 4
    threshold: float | Literal["adaptive"] = 0.5
    align: bool = False

    def find_stable(self, first: Image, second: Image) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The stable pixels, and those that both images have. The first window is at their corner."""
        second = _coregister(first, second, self.bands) if self.align else second
        known = valid_pixels(first) & valid_pixels(second)
        threshold = self.threshold
        if isinstance(threshold, str):
            unrelated = np.roll(second, np.array(known.shape) // 2, (1, 2))
            chance = self._average_ssim(first, unrelated)
            chance = chance[np.isfinite(chance)]
            threshold = min(np.quantile(chance, 1 - _BY_CHANCE), _HIGHEST_THRESHOLD) if chance.size else 1
        cell, (height, width) = math.gcd(self.window, self.stride), known.shape
        stable = (self._average_ssim(first, second) > threshold).repeat(cell, 1).repeat(cell, 0)
        return stable[:height, :width] & known, known

    def _average_ssim(self, first: Image, second: Image) -> NDArray[np.float64]:
        """The mean SSIM of the windows over each cell: a square whose pixels all lie in the same windows."""
        cell = math.gcd(self.window, self.stride)
        span, step = self.window // cell, self.stride // cell
        counts = [max(-(-(size - self.window) // self.stride), 0) + 1 for size in first.shape[1:]]
        sides = [(count - 1) * self.stride + self.window for count in counts]
        known = valid_pixels(first) & valid_pixels(second)
        padding = [(0, 0), *((0, side - size) for side, size in zip(sides, known.shape, strict=True))]
        a, b, weight = (
            np.pad(np.where(known, image, 0.0).astype(np.float64), padding) for image in (first, second, known[None])
        )

        def sum_windows(values: NDArray[np.float64]) -> NDArray[np.float64]:
            for _ in range(2):
                rows = values.reshape(len(values), -1, cell, values.shape[2]).sum(2)
                last = rows.shape[1] - span + 1
                values = np.sum([rows[:, offset : last + offset : step] for offset in range(span)], 0).swapaxes(1, 2)
            return values

        pixels = sum_windows(weight)
        usable, ssim = 2 * pixels[0] >= self.window**2, compute_ssim(a, b, sum_windows, pixels.clip(2)).mean(0)
        spread = np.zeros((2, *(side // cell for side in sides)))
        for row, column in np.ndindex(span, span):
            spread[:, row::step, column::step][:, : counts[0], : counts[1]] += ssim * usable, usable
        return np.where(spread[1] > 0, spread[0] / spread[1].clip(1), np.nan)


def _coregister(first: Image, second: Image, bands: Sequence[str]) -> Image:
    """``second`` moved onto ``first``, or left where it is without a sure match."""

    def coarsen(image: Image) -> Image:
        height, width = (size - size % _COARSE_PX for size in image.shape[1:])
        corners = [image[:, y:height:_COARSE_PX, x:width:_COARSE_PX] for y, x in np.ndindex(_COARSE_PX, _COARSE_PX)]
        return np.mean(corners, 0)

    y, x = (round(_COARSE_PX * part) for part in estimate_shift(coarsen(first), coarsen(second), bands) or (0, 0))
    return translate_valid(second, refine_shift(first, second, bands, (y, x)) or (y, x))


def stretch_to_unit(image: Image, limits: NDArray[np.float32]) -> Image:
    """From its scene's minimum and maximum to 0 and 1."""
    return (image - limits[0]) / (np.ptp(limits) or 1)
