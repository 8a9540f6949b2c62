"""The Dask tasks that give a stack of revisits for each block of a cube."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import shapely
import xarray as xr
from dask.task_spec import List, Task, TaskRef

from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.windows import Pixels, Read, downloads, plan_reads, prefetch
from cubesr.core.area import Area, clip_to_window, project_to_pixels
from cubesr.core.cube import EXPORT_KERNEL, EXPORT_KERNEL_ATTRS, QUALITY, check_bands, prepare_series
from cubesr.core.grid import Grid, Window, get_chunk_sizes, iter_blocks, join_windows, pad_window, split_axis
from cubesr.core.nodata import valid_pixels
from cubesr.core.radiometry import check_reflectance
from cubesr.core.times import Date, parse_date
from cubesr.errors import InputError
from cubesr.io.exports import Export, Resampling
from cubesr.revisits.clouds import CloudDetector, CloudForecast
from cubesr.revisits.frames import Block, Frames, Layers, RecentTiles
from cubesr.revisits.mosaic import LAYER_DTYPES, MARGIN_PX, Selector, Stack
from cubesr.revisits.native import compose_native, measure_reach
from cubesr.revisits.ranking import find_clearest
from cubesr.revisits.targets import (
    Target,
    TargetLike,
    check_in_reach,
    check_max_days,
    days_from,
    parse_target,
    split_periods,
)
from cubesr.revisits.user_mask import MaskLike, assign_mask

MAX_REVISITS = 64
_SAMPLE_PX = 256
# For the default date, the ends of the cube's period weigh as much as a tenth of cloud.
_CUBE_END_DAYS = 15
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
    targets: list[Target] = field(default_factory=list)  # empty if the date is left to be found
    has_export_kernel: bool = False
    coarse_bands: tuple[str, ...] = ()  # of those that were asked for, the ones that the cube has

    def over_chunks(self, chunk_px: int) -> dict[tuple[int, ...], tuple[TaskRef, Window]]:
        """The window of each chunk of a result, and the stack that holds it."""
        per_block = self.block_px // chunk_px
        return {
            (target, row, column): (self.stacks[target, row // per_block, column // per_block], window)
            for target in range(self.times.size)
            for (row, column), window in iter_blocks(self.grid.shape, chunk_px)
        }

    def describe(self, revisits: int, *, several: bool) -> dict[str, object]:
        """The options, as a result records them."""
        assert self.selector is not None
        targets, max_days = list(map(str, self.targets)), self.selector.max_days
        options: dict[str, object] = {"revisits": revisits, "target": targets if several else next(iter(targets), None)}
        options |= {"max_days": max_days if np.isfinite(max_days) else None}
        options |= {"geometry": str(self.selector.geometry)} if self.selector.geometry is not None else {}
        return options | ({"mask": True} if self.selector.layers.has_mask else {})

    def compute_stacks(self) -> tuple[Stack, ...]:
        return self.graph.compute(list(self.stacks.values()))

    def at_target(self, result: xr.Dataset) -> xr.Dataset:
        """With the one target as its ``time``."""
        return result.assign_coords(time=self.times[0]) if self.has_dates else result

    def chunks(self, chunk_px: int, scale: int) -> list[list[int]]:
        """The (time, y, x) chunks of a result."""
        return [[1] * self.times.size, *get_chunk_sizes(self.grid.shape, chunk_px, scale)]

    def quality(self, chunk_px: int, scale: int) -> dict[str, xr.Variable]:
        """The quality layers, (time, y, x), on a grid ``scale`` times finer."""
        kinds: dict[str, Any] = {name: (dtype, {"long_name": meaning}) for name, (dtype, meaning) in QUALITY.items()}
        kinds |= {EXPORT_KERNEL: (np.uint8, EXPORT_KERNEL_ATTRS)} if self.has_export_kernel else {}
        layers = {}
        for name, (dtype, attrs) in kinds.items():
            calls: dict[tuple[int, ...], Call] = {
                index: (Stack.fine_layer, stack, name, window, scale)
                for index, (stack, window) in self.over_chunks(chunk_px).items()
            }
            data = self.graph.array(name, calls, self.chunks(chunk_px, scale), dtype)
            layers[name] = xr.Variable(("time", "y", "x"), data, attrs)
        return layers


def prepare_cube(
    cube: xr.Dataset, bands: Sequence[str], *, day: np.datetime64 = _NO_DATE, mask: MaskLike = None
) -> tuple[xr.Dataset, bool]:
    """The cube as selection reads it, and whether it has dates. One image needs none, and is given ``day``."""
    if undated := "time" not in cube.coords and cube.sizes.get("time", 1) == 1:
        cube = cube.assign_coords(time=[day] if "time" in cube.dims else day)
    return assign_mask(prepare_series(cube, bands), mask), not undated


def plan_selection(
    cube: xr.Dataset,
    bands: Sequence[str],
    *,
    n: int,
    targets: Sequence[TargetLike] | None,
    every: str | None = None,
    geometry: Date | Literal["auto"] | None = None,
    mask: MaskLike = None,
    max_days: float | None = None,
    detect_clouds: bool = True,
    area: Area = None,
    halo: int = 0,
    export_resampling: Resampling = "none",
    native_chunk_px: int | None = None,
    coarse_bands: Sequence[str] = (),
    coarse_lenders: bool = False,
    shift_result: bool = False,
    device: str | None = "cpu",
    key: object = None,
) -> Plan:
    """Select from a time series. ``key`` is what else the caller's tasks will depend on.

    Without ``detect_clouds`` only the SCL masks, as it must for values that are not reflectance.
    With ``native_chunk_px``, stacks of an export hold each chunk of that size on Sentinel-2's own grid.
    ``coarse_bands`` are carried for the image that is shown, and with ``coarse_lenders`` for all revisits.
    With ``shift_result``, stacks keep their own geometry, and say how to shift what is made of them.
    """
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or not 1 <= n <= MAX_REVISITS:
        raise InputError(f"The number of revisits is {n!r}. Give a whole number from 1 to {MAX_REVISITS}.")
    if export_resampling == "auto":  # unless the user told it when opening the files
        export_resampling = cube.attrs.get("export_resampling", "auto")
    day = parse_target(targets[0], np.array([_NO_DATE])).time if targets and "time" not in cube.coords else _NO_DATE
    cube, has_dates = prepare_cube(cube, bands, day=day, mask=mask)
    if not has_dates and (every or len(targets or ()) > 1):
        raise InputError("The image has no dates, so it cannot make a series. Set one: `cube.expand_dims(time=[day])`.")
    grid, times, limit = Grid.of(cube), cube["time"].values.astype("M8[ns]"), check_max_days(max_days)
    wanted = [parse_target(target, times) for target in targets or ()]
    for target in wanted:
        check_in_reach(target, times, 0 if max_days is None else limit)
    wanted = wanted if every is None else split_periods(every, wanted, times)
    layers = Layers.of(cube, bands, detect_clouds=detect_clouds, coarse_bands=coarse_bands)
    anchor = _find_anchor_day(geometry, wanted, times)
    export = Export.of(grid, export_resampling)
    n, device = min(int(n), len(times)), device and str(device)
    selector = Selector(
        grid.shape, times, layers, n, limit, anchor, halo, export, n if coarse_lenders else 1, shift_result, device
    )
    reach = measure_reach(export, halo) if export and native_chunk_px else 0
    pixels = plan_reads(cube, layers.names, "time", MARGIN_PX)
    polygon = None if area is None else project_to_pixels(area, grid)
    graph = Graph(pixels, selector, wanted, polygon and polygon.wkb, native_chunk_px, key)

    regions = list(_regions(grid, pixels.block_px, halo, polygon))
    # As the result of a task, the notes last for one computation.
    recent = graph.add("tiles", {(0,): (RecentTiles,)})[0,] if len(regions) > 1 else None
    opening: dict[tuple[int, ...], Call] = {}
    composing: dict[tuple[int, ...], Call] = {}
    for index, core, region, part in regions:
        if part is None or part.area:
            needed = join_windows(selector.needs(region), pad_window(core, reach, grid.shape))
            opening[index] = selector.block, pixels.task(needed), needed, recent
            composing[index] = (compose_native, selector, native_chunk_px, core) if reach else (selector.compose,)
    # Several targets share a block, as a result of its own. For one, it would only outlive its use.
    shared: dict[tuple[int, ...], Any] = {index: Task(None, *call) for index, call in opening.items()}
    unsettled = _list_unsettled(selector, wanted)
    is_sampled = bool(unsettled) and len(regions) == len(opening) == 1  # a lone block holds all sample windows
    shared = graph.add("block", opening) if len(wanted) > 1 or is_sampled else shared
    found = _plan_clearest_dates(graph, pixels, selector, unsettled, shared[0, 0] if is_sampled else None)
    settled = [found.get((number,), target) for number, target in enumerate(wanted)] or [found[0,]]
    values: Any = np.array([target.time for target in wanted], "M8[ns]")
    if not wanted:
        values = graph.array("time", {(0,): (_time_of, settled[0])}, [[1]], "M8[ns]")
    calls: dict[tuple[int, ...], Call] = {
        (number, *index): (*composing[index], shared[index], region, target, part)
        if index in shared
        else (selector.unseen, region)
        for index, _, region, part in regions
        for number, target in enumerate(settled)
    }
    stacks, time = graph.add("select", calls), xr.Variable("time", values)
    # A cube on a native grid gives the same layers wherever it lies, unless the user speaks of an export.
    is_export = export is not None and (not export.own_zone or export_resampling != "auto")
    has_kernel, has_dates = is_export or layers.has_export_kernel, has_dates or bool(wanted)
    coarse = layers.coarse_bands
    return Plan(graph, grid, pixels.block_px, stacks, time, polygon, selector, has_dates, wanted, has_kernel, coarse)


def _find_anchor_day(geometry: Date | None, targets: Sequence[Target], times: np.ndarray) -> np.datetime64 | None:
    if geometry == "auto":
        middles = sorted(target.middle for target in targets)
        return np.clip(middles[len(middles) // 2], *times[[0, -1]].astype("M8[D]")) if len(middles) > 1 else None
    if geometry is None:
        return None
    check_in_reach(day := Target(parse_date(geometry)), times, 0)
    return day.middle


def _regions(
    grid: Grid, block_px: int, halo: int, area: shapely.Geometry | None
) -> Iterator[tuple[tuple[int, int], Window, Window, shapely.Geometry | None]]:
    """Each block, without and with its halo, and the part of the area that bears on it: none, unless in the block."""
    for index, block in iter_blocks(grid.shape, block_px):
        part = area
        if area is not None:
            part = (
                clip_to_window(area, block, 2 * (halo + MARGIN_PX))
                if clip_to_window(area, block).area
                else shapely.Polygon()
            )
        yield index, block, pad_window(block, halo, grid.shape), part


def _list_unsettled(selector: Selector, targets: Sequence[Target]) -> dict[int, Target | None]:
    """By their number: the periods whose tiles should all prefer one date, or None if the date is left to be found."""
    has_tiles = len(selector.edges(0)) > 2 or len(selector.edges(1)) > 2
    return {
        number: target
        for number, target in enumerate(targets or [None])
        if target is None or (has_tiles and target.period and np.sum(target.days_outside(selector.times) == 0) > 1)
    }


def _plan_clearest_dates(
    graph: Graph, pixels: Pixels, selector: Selector, targets: dict[int, Target | None], whole: TaskRef | None
) -> dict[tuple[int, ...], TaskRef]:
    """Tasks that complete the targets from up to nine windows spread over the cube, which they read only once."""
    if not targets:
        return {}

    def spread(size: int) -> list[slice]:
        pieces = split_axis(size, _SAMPLE_PX)
        return [pieces[index] for index in sorted({len(pieces) * sixth // 6 for sixth in (1, 3, 5)})]

    windows = [(ys, xs) for ys in spread(selector.shape[0]) for xs in spread(selector.shape[1])]
    opening: dict[tuple[int, ...], Call] = {
        (n,): (selector.block, pixels.task(window), window, None, len(windows)) for n, window in enumerate(windows)
    }
    blocks = List(*([whole] * len(windows) if whole else graph.add("sample", opening).values()))
    return graph.add("target", {(n,): (_find_clearest_date, selector, blocks, windows, t) for n, t in targets.items()})


def _find_clearest_date(
    selector: Selector, blocks: list[Block], windows: list[Window], period: Target | None
) -> Target:
    times = selector.times
    elapsed = (times - times[0]) / np.timedelta64(1, "D")
    days = days_from(times, period.middle) if period else elapsed - elapsed[-1] / 2
    distances = selector.distances(period).own if period else _CUBE_END_DAYS * np.abs(days) / max(days[-1], 1)
    frames = list(map(Frames, blocks))
    if downloads(blocks[0].read):
        for block in blocks:
            block.prefetch_classes(int(distances.argmin()))
        forecasts = [CloudForecast(*place, days) for place in zip(frames, windows, strict=True)]
        likely = find_clearest(forecasts, distances, avoid_snow=not period)
        for block, forecast in zip(blocks, forecasts, strict=True):
            block.prefetch_images([likely, *forecast.list_references(likely, both_sides=True)])
    detectors = [CloudDetector(*place, days) for place in zip(frames, windows, strict=True)]
    step = find_clearest(detectors, distances, avoid_snow=not period)
    return replace(period, preferred=step) if period else Target(times[step])


def _time_of(target: Target) -> np.ndarray:
    return np.array([target.time], "M8[ns]")


def plan_selected(
    selection: xr.Dataset, bands: Sequence[str], *, area: Area, halo: int, key: object, coarse_bands: Sequence[str] = ()
) -> Plan:
    """Take the stacks from the result of ``select_revisits``."""
    coarse = tuple(role for role in coarse_bands if role in selection)
    check_bands(selection, [*bands, *coarse], ("revisit", "y", "x"))
    if missing := [name for name in QUALITY if name not in selection.variables]:
        raise InputError(f"The selection lacks {missing}. Pass it with all that `select_revisits` gave.")
    grid = Grid.of(selection)
    layers = [name for name in LAYER_DTYPES if name in selection.variables]
    pixels = plan_reads(selection, list(dict.fromkeys([*bands, *coarse, *layers])), "revisit", halo)
    polygon, revisits = None if area is None else project_to_pixels(area, grid), selection.sizes["revisit"]
    graph = Graph(pixels, grid.shape, halo, polygon and polygon.wkb, key)
    calls: dict[tuple[int, ...], Call] = {
        (0, *index): (_gather, pixels.task(region), region, bands, coarse, layers, revisits, part)
        if part is None or part.area
        else (Stack.unseen, region, revisits, len(bands), len(coarse))
        for index, _, region, part in _regions(grid, pixels.block_px, halo, polygon)
    }
    has_dates = "time" in selection.variables
    times = selection["time"].variable.set_dims("time") if has_dates else xr.Variable("time", [_NO_DATE])
    stacks, has_kernel = graph.add("gather", calls), EXPORT_KERNEL in layers
    return Plan(graph, grid, pixels.block_px, stacks, times, polygon, None, has_dates, [], has_kernel, coarse)


def _gather(
    read: Read,
    region: Window,
    bands: Sequence[str],
    coarse_bands: Sequence[str],
    layers: Sequence[str],
    revisits: int,
    area: shapely.Geometry | None,
) -> Stack:
    prefetch(read, bands, range(revisits))
    prefetch(read, [*coarse_bands, *layers], [0])
    images = np.array([[read(band, revisit) for band in bands] for revisit in range(revisits)], np.float32)
    check_reflectance(images)
    quality: dict[str, np.ndarray] = {name: read(name, 0).astype(LAYER_DTYPES[name]) for name in layers}
    coarse = np.array([read(band, 0) for band in coarse_bands], np.float32).reshape(1, -1, *images.shape[2:])
    stack = Stack(region, images, coarse, quality, area=area)
    stack.mark_unseen(~valid_pixels(images[0]))
    return stack
