"""Which pixels of a cube a picture shows, within a compute budget: its dates, its extent and its resolution."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import dask
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from odc.geo.geom import point

from cubesr.blocks.graph import count_tasks
from cubesr.blocks.images import mask_nodata
from cubesr.blocks.internals import is_as_stored
from cubesr.core.area import LON_LAT
from cubesr.core.bands import SCL
from cubesr.core.cube import normalise_cube
from cubesr.core.grid import Grid, Window, full_window, intersect_windows, shape_of
from cubesr.core.provenance import COMPLETE
from cubesr.core.scl import shows_ground
from cubesr.core.times import Date, parse_period, require_dates
from cubesr.core.variables import is_in_memory
from cubesr.errors import InputError
from cubesr.io.writers.layout import open_overviews
from cubesr.revisits.plan import plan_selection
from cubesr.sensors import BANDS_20M, RGB

CubeLike = xr.Dataset | xr.DataArray
Point = tuple[float, float]
# The compute budget of a picture.
_MAX_PIXELS = 2048**2  # lazy pixels of a band, over all its dates
_MAX_TASKS = {"upscale": 4, "fill": 9, "select": 16, "segment": 4}  # for each date, by label
_MAX_SCANNED_BLOCKS = 16  # of the pass over the whole cube that any pixel of a stable mask needs
# Multiples of the compute budget past which a picture is refused: by default, and with a width from the caller.
_MAX_COST, _MAX_COST_WITH_WIDTH = 4, 16
_MAX_SIDE_PX, PANEL_PX = 1600, 512
_MAX_DATES, _CANDIDATES, _SAMPLE_PX = 8, 8, 512


@dataclass(frozen=True)
class Viewport:
    """The centre and the width that the caller asked to see."""

    centre: Point | None = None
    width_m: float | None = None

    def __post_init__(self) -> None:
        if self.centre is not None and not (
            np.shape(self.centre) == (2,) and np.asarray(self.centre).dtype.kind in "iuf"
        ):
            raise InputError(f"centre={self.centre!r} must be (longitude, latitude), or (x, y) in the cube's CRS.")
        if self.width_m is not None and not (isinstance(self.width_m, Real) and 0 < self.width_m < math.inf):
            raise InputError(f"width_m={self.width_m!r} must be a length in metres, such as 2000.")

    def shape_on(self, grid: Grid) -> tuple[int, int]:
        rows, columns = (max(round((self.width_m or 0) / side), 1) for side in grid.ground_m)
        return rows, columns


def get_extent(grid: Grid) -> tuple[float, float, float, float]:
    """Left, right, bottom and top."""
    (left, top), (right, bottom) = grid.transform * (0, 0), grid.transform * grid.shape[::-1]
    return left, right, bottom, top


def describe_pixel(grid: Grid) -> str:
    return f"{grid.pixel_m:.3g} m" if grid.pixel_m else f"about {grid.ground_m[0]:.2g} m"


def describe_size(grid: Grid) -> str:
    height, width = np.multiply(grid.shape, grid.ground_m)
    return (
        f"{width:.0f} x {height:.0f} m" if max(height, width) < 1000 else f"{width / 1e3:.1f} x {height / 1e3:.1f} km"
    )


def describe_crs(grid: Grid) -> str:
    return ":".join(authority) if (authority := grid.crs.to_authority()) else "a CRS with no code"


def describe_part(grid: Grid, window: Window, viewport: Viewport) -> str:
    if shape_of(window) == grid.shape:
        return ""
    part, whole = describe_size(grid.part(window)), describe_size(grid)
    if viewport.centre is None:
        return f"{part} near the centre of {whole}; move with centre=(lon, lat)"
    return f"{part} of {whole}, around {viewport.centre[0]:.9g}, {viewport.centre[1]:.9g}"


def locate_pixel(grid: Grid, centre: Point | None) -> tuple[int, int]:
    """The row and column of a longitude and latitude, or failing that of a point in the grid's CRS."""
    if centre is None:
        return grid.shape[0] // 2, grid.shape[1] // 2
    points = [centre]
    if abs(centre[0]) <= 180 and abs(centre[1]) <= 90:
        points.insert(0, point(*centre, LON_LAT).to_crs(grid.crs.to_wkt()).coords[0])
    for column, row in (~grid.transform * tuple(xy) for xy in points):
        if 0 <= row < grid.shape[0] and 0 <= column < grid.shape[1]:
            return int(row), int(column)
    x, y = grid.transform * (grid.shape[1] / 2, grid.shape[0] / 2)
    lon, lat = point(x, y, grid.crs.to_wkt()).to_crs(LON_LAT).coords[0]
    raise InputError(
        f"centre={centre!r} lies outside the cube, which is {describe_size(grid)} around ({lon:.4f}, {lat:.4f}). "
        "Longitude comes first."
    )


def find_window_around(array: xr.DataArray, grid: Grid, centre: Point | None, shape: tuple[int, int]) -> Window:
    """A window inside the grid. With no ``centre``, it keeps to the middle chunk of ``array`` if it fits there."""
    spans = []
    for dim, size, middle, side in zip(("y", "x"), grid.shape, locate_pixel(grid, centre), shape, strict=True):
        side, first, last = min(side, size), 0, size
        if centre is None and array.chunks:
            ends = np.cumsum([0, *array.variable.chunksizes[dim]])
            chunk = np.searchsorted(ends, middle, "right")
            if ends[chunk] - ends[chunk - 1] >= side:
                first, last = ends[chunk - 1 : chunk + 1].tolist()
        start = min(max(middle - side // 2, first), last - side)
        spans.append(slice(start, start + side))
    return spans[0], spans[1]


def find_window_covering(grid: Grid, other: Grid) -> Window:
    """The pixels of ``grid`` that overlap ``other``."""
    if grid.crs != other.crs:
        raise InputError(
            f"The images are in {describe_crs(grid)} and in {describe_crs(other)}. "
            "Bring one to the other's CRS with `rio.reproject`, or open the archive with like=cube."
        )
    corners = np.array([~grid.transform * (other.transform * corner) for corner in ((0, 0), other.shape[::-1])])
    xs, ys = (slice(math.floor(axis.min() + 1e-3), math.ceil(axis.max() - 1e-3)) for axis in corners.T)
    if not all(shape_of(window := intersect_windows((ys, xs), full_window(grid.shape)))):
        raise InputError("The images share no ground in this picture. Give a centre=(lon, lat) that both show.")
    return window


@dataclass(frozen=True)
class Preview:
    """Computed pixels. Their grid may be coarser than the cube's, and then reach a little further."""

    values: NDArray[np.float32]  # (step, band, y, x), NaN for no data
    classes: NDArray[Any]  # (step, y, x); either is None if it was not asked for
    grid: Grid


class Extent(NamedTuple):
    """What a picture covers, and a note for its title if that is only part of the cube."""

    grid: Grid
    note: str
    viewport: Viewport


def as_series(image: CubeLike, bands: Sequence[str]) -> xr.Dataset:
    """With three ``bands`` as (time, y, x). Images with no date have NaT, and a selection is its first revisit."""
    cube = normalise_cube(image).isel(revisit=0, missing_dims="ignore")
    if isinstance(bands, str) or len(bands) != 3 or not set(bands) <= set(cube):
        remedy = "For one variable, use xarray's own `.plot()`."
        if set(bands) & set(BANDS_20M) - set(cube):
            remedy = "Load the 20 m bands with `cubesr.open_sentinel2(..., bands='all')`."
        raise InputError(f"bands={bands!r} must be three of {list(cube)}, to be shown as red, green and blue. {remedy}")
    if "time" in cube.coords and not (time := cube["time"].variable.compute()).isnull().all():
        cube = require_dates(cube if "time" in cube.indexes else cube.assign_coords(time=time))
    else:
        cube = cube if "time" in cube.dims else cube.drop_vars("time", errors="ignore").expand_dims("time")
        cube = cube.assign_coords(time=np.full(cube.sizes["time"], "NaT", "M8[ns]"))
    for band in bands:
        if set(cube[band].dims) != {"time", "y", "x"} or not cube[band].size:
            raise InputError(f"{band!r} has the sizes {dict(cube[band].sizes)}. Select images of (time, y, x).")
    cube = cube.transpose(..., "time", "y", "x")
    cube.encoding = dict(image.encoding)
    return cube


def format_day(time: Any) -> str:
    return "" if np.isnat(time) else str(np.datetime_as_string(time, "D"))


def sample_evenly(count: int, limit: int) -> list[int]:
    """Up to ``limit`` of ``count`` indices, with the first and the last."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int).tolist()


def find_step(cube: xr.Dataset, time: Date, viewport: Viewport) -> int:
    """The time step of a clear image of that day, month or year, or else of the nearest."""
    times: Any = cube["time"].values
    if np.isnat(times).any():
        raise InputError(f"The images have no dates, so {time!r} cannot be found. Choose one with `isel(time=...)`.")
    first, last = (np.datetime64(end, "ns") for end in parse_period(time))
    distance = np.fmax(np.fmax(first - times, times - last), np.timedelta64(0, "ns"))
    if first == last:  # a moment: its own day comes first
        return int(np.lexsort([distance, times.astype("M8[D]") != first.astype("M8[D]")])[0])
    return pick_clear_step(cube, np.flatnonzero(distance == distance.min()).tolist(), viewport)


def pick_clear_step(cube: xr.Dataset, steps: Sequence[int], viewport: Viewport) -> int:
    """The clearest of a few ``steps`` around their middle, judged on a window at the centre of the picture.

    Sentinel-2 reflectance within the compute budget is judged as ``upscale`` does, and all else by its SCL, if any.
    """
    near = [steps[i] for i in np.argsort(np.abs(np.arange(len(steps)) - len(steps) // 2), kind="stable")[:_CANDIDATES]]
    if len(near) == 1:
        return near[0]
    grid, array = Grid.of(cube), next(array for array in cube.values() if "y" in array.dims and "x" in array.dims)
    ys, xs = find_window_around(array, grid, viewport.centre, (_SAMPLE_PX, _SAMPLE_PX))
    sample = cube.isel(time=near, y=ys, x=xs)
    if grid.is_sentinel2 and estimate_cost(array) <= 1:
        with suppress(InputError):  # not dated reflectance
            day = plan_selection(sample, RGB, n=1, targets=None).times.values[0]
            return near[np.abs(sample["time"].values - day).argmin()]
    return near[shows_ground(sample[SCL].values).mean((1, 2)).round(2).argmax() if SCL in cube else 0]


def select_date(cube: xr.Dataset, time: Date | None, viewport: Viewport) -> xr.Dataset:
    """The step for ``time``, or without one a clear step near the middle, as a series of one."""
    steps = np.argsort(cube["time"].values, kind="stable").tolist()
    step = pick_clear_step(cube, steps, viewport) if time is None else find_step(cube, time, viewport)
    return cube.isel(time=slice(step, step + 1))


def pick_series_steps(cube: xr.Dataset, times: Sequence[Date] | None, viewport: Viewport) -> list[int]:
    """The steps for ``times``, or without them all steps of a short series and one a year of a long one."""
    if times is not None:
        if np.ndim(times) != 1 or not 1 <= len(times) <= _MAX_DATES:  # type: ignore[arg-type]
            raise InputError(f"times={times!r} must be a list of 1 to {_MAX_DATES} days, months or years.")
        return [find_step(cube, time, viewport) for time in times]
    order = np.argsort(cube["time"].values, kind="stable")
    years = cube["time"].values[order].astype("M8[Y]")
    groups = np.split(order, np.unique(years, return_index=True)[1][1:])
    if len(order) <= _MAX_DATES or len(groups) == 1:
        groups = np.array_split(order, min(len(order), _MAX_DATES))
    return [pick_clear_step(cube, groups[index].tolist(), viewport) for index in sample_evenly(len(groups), _MAX_DATES)]


def choose_extent(
    cube: xr.Dataset, names: Sequence[str], viewport: Viewport, side_px: int, *, full_resolution: bool = False
) -> Extent:
    """Choose the extent to show.

    It is all of the cube if that is cheap and, at ``full_resolution``, fits the screen. Otherwise it is the place
    that was asked for, or a window of up to ``side_px`` that is within the budget.
    """
    grid, array = Grid.of(cube), cube[names[0]]
    if viewport.width_m is not None:
        window = find_window_around(array, grid, viewport.centre, viewport.shape_on(grid))
    elif (
        viewport.centre is None
        and not (full_resolution and max(grid.shape) > 1.3 * side_px)
        and (estimate_cost(array) <= 1 or find_overviews(cube, list(names)))
    ):
        window = full_window(grid.shape)
    else:
        windows = [find_window_around(array, grid, viewport.centre, (side_px >> halved,) * 2) for halved in range(6)]
        window = next((window for window in windows if estimate_cost(array[:, *window]) <= 1), windows[0])
    return Extent(grid.part(window), describe_part(grid, window, viewport), viewport)


def label_with_day_shown(image: xr.Dataset, extent: Extent) -> xr.Dataset:
    """A result for a period, with the day that most pixels in the middle of ``extent`` show as its one time."""
    targets = json.loads(image.attrs.get("cubesr_options", "{}")).get("target")
    if "/" not in str(targets) or not {"days_from_target", "clear_revisits"} <= set(image):
        return image
    height, width = (min(size, PANEL_PX) for size in extent.grid.shape)
    ys, xs = find_window_around(image["days_from_target"], Grid.of(image), extent.viewport.centre, (height, width))
    sample = image[["days_from_target", "clear_revisits"]].isel(y=ys, x=xs).compute()
    days, counts = np.unique(sample["days_from_target"].values[sample["clear_revisits"].values > 0], return_counts=True)
    offset = np.timedelta64(int(days[counts.argmax()]) if days.size else 0, "D")
    return image.assign_coords(time=image["time"].values + offset)


def read_view(
    cube: xr.Dataset, bands: Sequence[str], extent: Extent, max_px: int = _MAX_SIDE_PX, layer: str | None = None
) -> Preview:
    """Bands and a layer of classes on ``extent``, in at most ``max_px`` a side, from an overview if there is one."""
    names = [*bands, *filter(None, [layer])]
    for level in find_overviews(cube, names):
        if max(shape_of(find_window_covering(Grid.of(cube), extent.grid))) > max_px:
            level = as_series(level, bands)
            cube = level if level.sizes["time"] == 1 else level.sel(time=cube["time"].values)
    grid = Grid.of(cube)
    ys, xs = window = find_window_covering(grid, extent.grid)
    part, factor = cube.isel(y=ys, x=xs), math.ceil(max(shape_of(window)) / max_px)
    if estimate_cost(part[names[0]]) > (_MAX_COST if extent.viewport.width_m is None else _MAX_COST_WITH_WIDTH):
        raise InputError(
            f"These {part.sizes['y']} x {part.sizes['x']} pixels need too much computing for a picture. Give a smaller "
            "width_m, or cut the cube before the step that makes this result. To see it all, call `.compute()` first, "
            "or write it with `sr.to_zarr(store, overviews=True)` and plot `xr.open_zarr(store)`."
        )
    values, classes = dask.compute(  # together, since one task may give both
        _downsample(part, bands, factor) if bands else None, layer and part[layer].variable[:, ::factor, ::factor].data
    )
    return Preview(values, classes, grid.part(window).coarser(factor))


def _downsample(cube: xr.Dataset, bands: Sequence[str], factor: int) -> Any:
    """Bands as (time, band, y, x) with NaN for no data, averaged over ``factor`` x ``factor`` pixels."""
    masked = mask_nodata(cube, bands)
    image = xr.Variable.concat([masked[band].variable for band in bands], "band").transpose("time", "band", "y", "x")
    return (image.coarsen({"y": factor, "x": factor}, "mean", "pad") if factor > 1 else image).data


def is_lazy(array: xr.DataArray) -> bool:
    return not is_in_memory(array.variable)


def estimate_cost(array: xr.DataArray) -> float:
    """The share of the budget that a (step, y, x) array takes.

    Tasks are counted too, since a strided, coarsened or rechunked result hides many behind few pixels.
    """
    if array.chunks is None:
        return is_lazy(array) * array.size / _MAX_PIXELS
    tasks = count_tasks(array.data)
    shares = (tasks[name] / (most * len(array)) for name, most in _MAX_TASKS.items())
    return max(array.size / _MAX_PIXELS, tasks["extremes"] / _MAX_SCANNED_BLOCKS, *shares)


def find_overviews(image: xr.Dataset, names: list[str]) -> list[xr.Dataset]:
    """Finest first, if these variables are whole, unaltered images of a finished local store."""
    store, levels = image.encoding.get("source"), image.attrs.get("multiscales")
    if not (store and levels and image.attrs.get(COMPLETE) and Path(store).is_dir()):
        return []
    if not all(image[name].chunks and is_as_stored(image[name].data, name) for name in names):
        return []
    root, found = xr.open_zarr(store), open_overviews(store)
    same_ground = all(root.indexes[dim].equals(image.indexes[dim]) for dim in ("y", "x"))
    same_dates = "time" not in root.coords or image["time"].isin(root["time"].values).all()
    return [level for level in found if same_ground and same_dates and set(names) <= set(level)]
