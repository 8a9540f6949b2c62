"""The Dask tasks that give a stack of revisits for each block of a cube."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import shapely
import xarray as xr
from dask.task_spec import List, Task, TaskRef

from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.windows import Pixels, Read, pixels_of
from cubesr.core.area import Area, in_pixels, outside_mask, part_in
from cubesr.core.bands import with_scl
from cubesr.core.cube import QUALITY, SCL, as_cube, check_bands
from cubesr.core.dates import Date, parse_date, utc_offset
from cubesr.core.grid import Grid, Window, blocks, chunks_of, pad_window, relative_window, spans
from cubesr.core.nodata import valid_pixels
from cubesr.core.values import check_reflectance
from cubesr.errors import InputError
from cubesr.revisits.frames import Frames
from cubesr.revisits.mosaic import MARGIN_PX, Selector, Stack
from cubesr.revisits.ranking import clear_middle_date

MAX_REVISITS = 64
MAX_DAYS_OUTSIDE = 90
_SAMPLE_PX = 256
_NO_DATE = np.datetime64("2000-01-01", "ns")


@dataclass
class Plan:
    """Stacks that are not computed yet, and what is known of them beforehand."""

    graph: Graph
    grid: Grid
    block_px: int
    stacks: dict[tuple[int, ...], TaskRef]  # by target, block row and block column
    times: xr.Variable  # the targets
    area: shapely.Geometry | None  # in pixels
    selector: Selector | None = None
    has_dates: bool = True  # or else ``times`` only holds a place

    def over_chunks(self, chunk_px: int) -> dict[tuple[int, ...], tuple[TaskRef, Window]]:
        """The window of each chunk of a result, and the stack that holds it."""
        per_block = self.block_px // chunk_px
        return {
            (target, row, column): (self.stacks[target, row // per_block, column // per_block], window)
            for target in range(self.times.size)
            for (row, column), window in blocks(self.grid.shape, chunk_px)
        }

    def compute_stacks(self) -> tuple[Stack, ...]:
        return self.graph.compute(list(self.stacks.values()))

    def at_target(self, result: xr.Dataset) -> xr.Dataset:
        """With the one target as its ``time``."""
        return result.assign_coords(time=self.times[0]) if self.has_dates else result

    def chunks(self, chunk_px: int, scale: int) -> list[list[int]]:
        """The (time, y, x) chunks of a result."""
        return [[1] * self.times.size, *chunks_of(self.grid.shape, chunk_px, scale)]

    def quality(self, chunk_px: int, scale: int) -> dict[str, xr.Variable]:
        """The quality layers, (time, y, x), on a grid ``scale`` times finer."""
        layers = {}
        for name, (dtype, meaning) in QUALITY.items():
            calls: dict[tuple[int, ...], Call] = {
                index: (_quality_layer, stack, name, window, scale)
                for index, (stack, window) in self.over_chunks(chunk_px).items()
            }
            data = self.graph.array(name, calls, self.chunks(chunk_px, scale), dtype)
            layers[name] = xr.Variable(("time", "y", "x"), data, {"long_name": meaning})
        return layers


def _quality_layer(stack: Stack, name: str, window: Window, scale: int) -> np.ndarray:
    layer = stack.quality[name][None, *relative_window(window, stack.window)]
    if np.array_equal(layer, np.broadcast_to(first := layer[0, 0, 0], layer.shape), equal_nan=True):
        return np.broadcast_to(first, (1, scale * layer.shape[1], scale * layer.shape[2]))
    return layer.repeat(scale, 2).repeat(scale, 1)


def plan_selection(
    cube: xr.Dataset,
    bands: Sequence[str],
    *,
    n: int,
    targets: Sequence[Date] | None,
    geometry: Date | None = None,
    area: Area = None,
    halo: int = 0,
    key: object = None,
) -> Plan:
    """Select from a time series. ``key`` is what else the caller's tasks will depend on."""
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or not 1 <= n <= MAX_REVISITS:
        raise InputError(f"The number of revisits is {n!r}. Give a whole number from 1 to {MAX_REVISITS}.")
    lone = "time" not in cube.coords and cube.sizes.get("time", 1) == 1 and len(targets or ()) < 2
    if lone:  # one image needs no date, and takes the target's
        day = parse_date(targets[0]) if targets else _NO_DATE
        cube = cube.assign_coords(time=[day] if "time" in cube.dims else day)
    cube = as_cube(cube, bands)
    grid, times = Grid.of(cube), cube["time"].values.astype("M8[ns]")
    anchored = None if geometry is None else parse_date(geometry)
    selector = Selector(grid.shape, times, bands, SCL in cube, min(int(n), len(times)), anchored, halo)
    pixels = pixels_of(cube, with_scl(bands, cube), "time", MARGIN_PX)
    dates = None if targets is None else [_checked_target(target, times) for target in targets]
    if anchored is not None:
        _checked_target(anchored, times)
    polygon = None if area is None else in_pixels(area, grid)
    graph = Graph(pixels, selector, dates, polygon and polygon.wkb, key)

    known: Sequence[Any]
    values: Any
    if dates is None:
        known, values = _plan_default_target(graph, pixels, selector)
    else:
        known, values = dates, np.array(dates)
    regions = list(_regions(grid, pixels.block_px, halo, polygon))
    opening: dict[tuple[int, ...], Call] = {
        index: (selector.block, pixels.task(needed := selector.needs(region)), needed)
        for index, region, part in regions
        if part is None or part.area
    }
    # Several targets share a block, as a result of its own. For one, it would only outlive its use.
    shared = graph.add("block", opening) if len(known) > 1 else {i: Task(None, *call) for i, call in opening.items()}
    calls: dict[tuple[int, ...], Call] = {
        (number, *index): (selector.compose, shared[index], region, target, part)
        if index in shared
        else (Stack.unseen, region, selector.n, len(bands))
        for index, region, part in regions
        for number, target in enumerate(known)
    }
    stacks = graph.add("select", calls)
    has_dates = bool(targets) or not lone
    return Plan(graph, grid, pixels.block_px, stacks, xr.Variable("time", values), polygon, selector, has_dates)


def _regions(
    grid: Grid, block_px: int, halo: int, area: shapely.Geometry | None
) -> Iterator[tuple[tuple[int, int], Window, shapely.Geometry | None]]:
    """Each block with its halo, and the part of the area that bears on it: nothing, unless it is in the block."""
    for index, block in blocks(grid.shape, block_px):
        part = area
        if area is not None:
            part = part_in(area, block, 2 * (halo + MARGIN_PX)) if part_in(area, block).area else shapely.Polygon()
        yield index, pad_window(block, halo, grid.shape), part


def _checked_target(target: Date, times: np.ndarray) -> np.datetime64:
    date, slack = parse_date(target), np.timedelta64(MAX_DAYS_OUTSIDE, "D")
    if not times.min() - slack <= date <= times.max() + slack:
        first, last, asked = (np.datetime_as_string(time, "D") for time in (times.min(), times.max(), date))
        raise InputError(
            f"The target {asked} is more than {MAX_DAYS_OUTSIDE} days outside the cube's period, {first} to {last}. "
            "Choose a target in that period, or load a cube with dates around the target."
        )
    # A day in another zone straddles two of UTC, and its image may be in either.
    zone, day = utc_offset(target), date.astype("M8[D]")
    on_local_day = times[(times + zone).astype("M8[D]") == (date + zone).astype("M8[D]")]
    return on_local_day[0] if len(on_local_day) and day not in times.astype("M8[D]") else date


def _plan_default_target(graph: Graph, pixels: Pixels, selector: Selector) -> tuple[list[TaskRef], da.Array]:
    """Judge the dates on up to nine windows spread over the cube."""

    def spread(size: int) -> list[slice]:
        pieces = spans(size, _SAMPLE_PX)
        return [pieces[index] for index in sorted({len(pieces) * sixth // 6 for sixth in (1, 3, 5)})]

    windows = [(ys, xs) for ys in spread(selector.shape[0]) for xs in spread(selector.shape[1])]
    reads = List(*map(pixels.task, windows))
    (target,) = graph.add("target", {(0,): (_default_target, selector, reads, windows)}).values()
    return [target], graph.array("time", {(0,): (np.atleast_1d, target)}, [[1]], "M8[ns]")


def _default_target(selector: Selector, reads: list[Read], windows: list[Window]) -> np.datetime64:
    samples = [(Frames(selector.block(read, window)), window) for read, window in zip(reads, windows, strict=True)]
    return clear_middle_date(selector.times, samples)


def plan_selected(selection: xr.Dataset, bands: Sequence[str], *, area: Area, halo: int, key: object) -> Plan:
    """Take the stacks from the result of ``select_revisits``."""
    check_bands(selection, bands, ("revisit", "y", "x"))
    if missing := [name for name in QUALITY if name not in selection.variables]:
        raise InputError(f"The selection lacks {missing}. Pass it with all that `select_revisits` gave.")
    grid = Grid.of(selection)
    pixels = pixels_of(selection, [*bands, *QUALITY], "revisit", halo)
    polygon, revisits = None if area is None else in_pixels(area, grid), selection.sizes["revisit"]
    graph = Graph(pixels, grid.shape, halo, polygon and polygon.wkb, key)
    calls: dict[tuple[int, ...], Call] = {
        (0, *index): (_gather, pixels.task(region), region, bands, revisits, part)
        if part is None or part.area
        else (Stack.unseen, region, revisits, len(bands))
        for index, region, part in _regions(grid, pixels.block_px, halo, polygon)
    }
    has_dates = "time" in selection.variables
    times = selection["time"].variable.set_dims("time") if has_dates else xr.Variable("time", [_NO_DATE])
    return Plan(graph, grid, pixels.block_px, graph.add("gather", calls), times, polygon, has_dates=has_dates)


def _gather(read: Read, region: Window, bands: Sequence[str], revisits: int, area: shapely.Geometry | None) -> Stack:
    images = np.array([[read(band, revisit) for band in bands] for revisit in range(revisits)], np.float32)
    check_reflectance(images)
    stack = Stack(region, images, {name: read(name, 0).astype(dtype) for name, (dtype, _) in QUALITY.items()})
    missing = ~valid_pixels(images[0])
    stack.disown(missing if area is None else missing | outside_mask(area, region))
    return stack
