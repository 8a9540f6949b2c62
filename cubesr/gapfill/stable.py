"""``stable_mask``: the ground that two dates show alike."""

import math
import operator
from collections.abc import Sequence
from itertools import combinations
from numbers import Real
from typing import Any, Literal

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.clone import clone_after
from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.images import Markers, markers_of, read_image, scene_limits
from cubesr.blocks.windows import Read, pixels_of
from cubesr.core.axes import directions_of, orient
from cubesr.core.bands import with_scl
from cubesr.core.cube import as_dataset
from cubesr.core.grid import Grid, Window, blocks, chunks_of, pad_window, relative_window, shape_of, shift_window
from cubesr.core.times import merge_same_day
from cubesr.errors import InputError
from cubesr.gapfill.similarity import Test
from cubesr.sensors import BANDS

MAX_DATES, MAX_WINDOW_PX = 64, 64
# Each tile has a shift and an adaptive threshold of its own, judged with this margin.
TILE_PX, _CONTEXT_PX = 128, 32


def stable_mask(
    cube: xr.Dataset | xr.DataArray,
    *,
    window: int = 8,
    stride: int = 4,
    threshold: float | Literal["adaptive"] = 0.5,
    align: bool = False,
) -> xr.DataArray:
    """Where each pair of dates shows the same structure, by local SSIM. Lazy.

    Each date is first stretched from its minimum to its maximum. A pixel is stable if the mean SSIM of the
    windows over it, and of the bands, is above the threshold.

    Parameters
    ----------
    cube
        Two or more dates of any bands, in any unit, as (time, y, x). Where it has all of red, green, blue
        and nir, only those are compared. Clouds of an ``scl`` count as no data.
    window, stride
        The side of a window and the step between windows, in pixels.
    threshold
        A number; or ``"adaptive"``, for the SSIM that a twentieth of unrelated ground nearby passes.
    align
        First register the later date to the earlier, tile by tile, for shifts of up to 9 pixels.

    Returns
    -------
    A boolean (pair, y, x) array, false where either date has no data. Along ``pair``, ``first`` and ``second``
    are the dates, and ``stable_share`` is the stable part of the pixels that both have.
    """
    if (
        not all(isinstance(n, int | np.integer) for n in (window, stride))
        or not 1 <= stride <= window <= MAX_WINDOW_PX
        or window < 2
    ):
        raise InputError(f"window={window!r} must be 2 to {MAX_WINDOW_PX} pixels, and stride={stride!r} 1 to window.")
    if threshold != "adaptive" and not (isinstance(threshold, Real) and -1 <= float(threshold) <= 1):
        raise InputError(f"threshold={threshold!r} must be an SSIM from -1 to 1, or 'adaptive'.")
    dataset = as_dataset(cube)
    if set(BANDS) <= set(dataset):
        dataset = dataset[with_scl(BANDS, dataset)]
    dataset = merge_same_day(dataset)
    if not 2 <= (dates := dataset.sizes.get("time", 1)) <= MAX_DATES:
        raise InputError(f"The cube has {dates} date(s) along 'time', and 2 to {MAX_DATES} are needed. Select some.")
    markers = markers_of(dataset)
    grid, test = Grid.of(dataset), Test(int(window), int(stride), threshold, align)
    margin = window + stride + _CONTEXT_PX
    limits = scene_limits(dataset)
    pixels = pixels_of(dataset, list(markers), "time", margin)
    if pixels.arrays:
        pixels.arrays = clone_after(pixels.arrays, limits)

    graph, times = Graph(pixels, test, limits.name), dataset["time"].values
    pairs, stretch = list(combinations(np.argsort(times, kind="stable").tolist(), 2)), graph.use(limits)
    calls: dict[tuple[int, ...], Call] = {}
    for index, block in blocks(grid.shape, pixels.block_px):
        region = pad_window(block, margin, grid.shape)
        for number, pair in enumerate(pairs):
            calls[number, *index] = (_compare, pixels.task(region), region, block, pair, markers, stretch, test)
    compared = graph.add("compare", calls)
    chunks = [[1] * len(pairs), *chunks_of(grid.shape, pixels.block_px)]
    mask = graph.array("stable", {i: (operator.getitem, ref, 0) for i, ref in compared.items()}, chunks, np.bool_)
    ones = [[1] * len(axis) for axis in chunks]
    stable, known = (
        graph.array(name, {i: (operator.getitem, ref, part) for i, ref in compared.items()}, ones, np.int64).sum((1, 2))
        for part, name in enumerate(("stable-count", "known-count"), 1)
    )
    first, second = times[np.transpose(pairs)]
    along = {"first": first, "second": second, "stable_share": stable / da.where(known > 0, known, np.nan)}
    result = xr.Dataset({"stable": (("pair", "y", "x"), mask)}, {name: ("pair", v) for name, v in along.items()})
    return orient(grid.label(result), directions_of(cube))["stable"]


def _compare(
    read: Read, region: Window, block: Window, pair: Sequence[int], markers: Markers, limits: Any, test: Test
) -> tuple[NDArray[np.bool_], NDArray[np.int64], NDArray[np.int64]]:
    """The mask of ``block``, and how many of its pixels are stable and known. ``read`` gives ``region``."""
    first, second = ((read_image(read, markers, step) - limits[step, 0]) / (np.ptp(limits[step]) or 1) for step in pair)
    stable, known = np.empty((2, 1, *shape_of(block)), bool)
    context = test.window + _CONTEXT_PX * (test.align or test.threshold == "adaptive")
    for _, part in blocks(shape_of(block), TILE_PX):
        tile = shift_window(part, block[0].start, block[1].start)
        # Windows are fixed to the cube's first pixel.
        ys, xs = (
            slice(
                max(math.floor((span.start - context) / test.stride) * test.stride, 0),
                min(span.stop + context, end.stop),
            )
            for span, end in zip(tile, region, strict=True)
        )
        results = test.stable(*(image[:, *relative_window((ys, xs), region)] for image in (first, second)))
        stable[0][part], known[0][part] = (result[relative_window(tile, (ys, xs))] for result in results)
    return stable, stable.sum(keepdims=True), known.sum(keepdims=True)
