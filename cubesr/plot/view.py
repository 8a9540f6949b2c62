"""Which pixels of a cube a picture shows: its dates, its extent and its resolution."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.core.bands import SCL
from cubesr.core.cube import as_dataset, require_dates
from cubesr.core.dates import Date, parse_period
from cubesr.core.grid import Grid, full_window, shape_of
from cubesr.core.nodata import find_nodata, get_marker
from cubesr.core.scl import shows_ground
from cubesr.errors import InputError
from cubesr.plot.cost import cost_of, overviews_of
from cubesr.plot.place import Place, describe_part, window_around, window_covering
from cubesr.revisits.plan import plan_selection
from cubesr.sensors import RGB

Image = xr.Dataset | xr.DataArray
# Multiples of the compute budget past which a picture is refused: by default, and with a width from the caller.
_MAX_COST, _MAX_COST_WITH_WIDTH = 4, 16
_MAX_SIDE_PX, PANEL_PX = 1600, 512
_MAX_DATES, _CANDIDATES, _SAMPLE_PX = 8, 8, 512


@dataclass(frozen=True)
class View:
    """Computed pixels. Their grid may be coarser than the cube's, and then reach a little further."""

    values: NDArray[np.float32]  # (step, band, y, x), NaN for no data
    classes: NDArray[Any]  # (step, y, x); either is None if it was not asked for
    grid: Grid


class Extent(NamedTuple):
    """What a picture covers, and a note for its title if that is only part of the cube."""

    grid: Grid
    note: str
    place: Place


def as_series(image: Image, bands: Sequence[str]) -> xr.Dataset:
    """With three ``bands`` as (time, y, x). Images with no date have NaT, and a selection is its first revisit."""
    cube = as_dataset(image).isel(revisit=0, missing_dims="ignore")
    if isinstance(bands, str) or len(bands) != 3 or not set(bands) <= set(cube):
        raise InputError(
            f"bands={bands!r} must be three of {list(cube)}, to be shown as red, green and blue. "
            "For one variable, use xarray's own `.plot()`."
        )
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


def day_of(time: Any) -> str:
    return "" if np.isnat(time) else str(np.datetime_as_string(time, "D"))


def sample_evenly(count: int, limit: int) -> list[int]:
    """Up to ``limit`` of ``count`` indices, with the first and the last."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int).tolist()


def find_step(cube: xr.Dataset, time: Date, place: Place) -> int:
    """The time step of a clear image of that day, month or year, or else of the nearest."""
    times: Any = cube["time"].values
    if np.isnat(times).any():
        raise InputError(f"The images have no dates, so {time!r} cannot be found. Choose one with `isel(time=...)`.")
    first, last = (np.datetime64(end, "ns") for end in parse_period(time))
    distance = np.fmax(np.fmax(first - times, times - last), np.timedelta64(0, "ns"))
    if first == last:  # a moment: its own day comes first
        return int(np.lexsort([distance, times.astype("M8[D]") != first.astype("M8[D]")])[0])
    return pick_clear_step(cube, np.flatnonzero(distance == distance.min()).tolist(), place)


def pick_clear_step(cube: xr.Dataset, steps: Sequence[int], place: Place) -> int:
    """The clearest of a few ``steps`` around their middle, judged on a window at the centre of the picture.

    Sentinel-2 reflectance within the compute budget is judged as ``upscale`` does, and all else by its SCL, if any.
    """
    near = [steps[i] for i in np.argsort(np.abs(np.arange(len(steps)) - len(steps) // 2), kind="stable")[:_CANDIDATES]]
    if len(near) == 1:
        return near[0]
    grid, array = Grid.of(cube), next(array for array in cube.values() if "y" in array.dims and "x" in array.dims)
    ys, xs = window_around(array, grid, place.centre, (_SAMPLE_PX, _SAMPLE_PX))
    sample = cube.isel(time=near, y=ys, x=xs)
    if grid.is_sentinel2 and cost_of(array) <= 1:
        with suppress(InputError):  # not dated reflectance
            day = plan_selection(sample, RGB, n=1, targets=None).times.values[0]
            return near[np.abs(sample["time"].values - day).argmin()]
    return near[shows_ground(sample[SCL].values).mean((1, 2)).round(2).argmax() if SCL in cube else 0]


def select_date(cube: xr.Dataset, time: Date | None, place: Place) -> xr.Dataset:
    """The step for ``time``, or without one a clear step near the middle, as a series of one."""
    steps = np.argsort(cube["time"].values, kind="stable").tolist()
    step = pick_clear_step(cube, steps, place) if time is None else find_step(cube, time, place)
    return cube.isel(time=slice(step, step + 1))


def pick_series_steps(cube: xr.Dataset, times: Sequence[Date] | None, place: Place) -> list[int]:
    """The steps for ``times``, or without them all steps of a short series and one a year of a long one."""
    if times is not None:
        if np.ndim(times) != 1 or not 1 <= len(times) <= _MAX_DATES:  # type: ignore[arg-type]
            raise InputError(f"times={times!r} must be a list of 1 to {_MAX_DATES} days, months or years.")
        return [find_step(cube, time, place) for time in times]
    order = np.argsort(cube["time"].values, kind="stable")
    years = cube["time"].values[order].astype("M8[Y]")
    groups = np.split(order, np.unique(years, return_index=True)[1][1:])
    if len(order) <= _MAX_DATES or len(groups) == 1:
        groups = np.array_split(order, min(len(order), _MAX_DATES))
    return [pick_clear_step(cube, groups[index].tolist(), place) for index in sample_evenly(len(groups), _MAX_DATES)]


def choose_extent(
    cube: xr.Dataset, names: Sequence[str], place: Place, side_px: int, *, full_resolution: bool = False
) -> Extent:
    """Choose the extent to show.

    It is all of the cube if that is cheap and, at ``full_resolution``, fits the screen. Otherwise it is the place
    that was asked for, or a window of up to ``side_px`` that is within the budget.
    """
    grid, array = Grid.of(cube), cube[names[0]]
    if place.width_m is not None:
        window = window_around(array, grid, place.centre, place.shape_on(grid))
    elif (
        place.centre is None
        and not (full_resolution and max(grid.shape) > 1.3 * side_px)
        and (cost_of(array) <= 1 or overviews_of(cube, list(names)))
    ):
        window = full_window(grid.shape)
    else:
        windows = [window_around(array, grid, place.centre, (side_px >> halved,) * 2) for halved in range(6)]
        window = next((window for window in windows if cost_of(array[:, *window]) <= 1), windows[0])
    return Extent(grid.part(window), describe_part(grid, window, place), place)


def read_view(
    cube: xr.Dataset, bands: Sequence[str], extent: Extent, max_px: int = _MAX_SIDE_PX, layer: str | None = None
) -> View:
    """Bands and a layer of classes on ``extent``, in at most ``max_px`` a side, from an overview if there is one."""
    names = [*bands, *filter(None, [layer])]
    for level in overviews_of(cube, names):
        if max(shape_of(window_covering(Grid.of(cube), extent.grid))) > max_px:
            level = as_series(level, bands)
            cube = level if level.sizes["time"] == 1 else level.sel(time=cube["time"].values)
    grid = Grid.of(cube)
    ys, xs = window = window_covering(grid, extent.grid)
    part, factor = cube.isel(y=ys, x=xs), math.ceil(max(shape_of(window)) / max_px)
    if cost_of(part[names[0]]) > (_MAX_COST if extent.place.width_m is None else _MAX_COST_WITH_WIDTH):
        raise InputError(
            f"These {part.sizes['y']} x {part.sizes['x']} pixels need too much computing for a picture. Give a smaller "
            "width_m, or cut the cube before the step that makes this result. To see it all, call `.compute()` first, "
            "or write it with `sr.to_zarr(store, overviews=True)` and plot `xr.open_zarr(store)`."
        )
    values, classes = dask.compute(  # together, since one task may give both
        _downsample(part, bands, factor) if bands else None, layer and part[layer].variable[:, ::factor, ::factor].data
    )
    return View(values, classes, grid.part(window).coarser(factor))


def _downsample(cube: xr.Dataset, bands: Sequence[str], factor: int) -> Any:
    """Bands as (time, band, y, x) with NaN for no data, averaged over ``factor`` x ``factor`` pixels."""
    image = xr.Variable.concat([cube[band].variable for band in bands], "band").transpose("time", "band", "y", "x")
    marker, image = get_marker(cube, bands[0]), image.chunk({"band": -1}) if image.chunks else image
    nodata = xr.apply_ufunc(
        lambda values: find_nodata(np.moveaxis(values, -1, 0), marker),
        image,
        input_core_dims=[["band"]],
        dask="parallelized",
        output_dtypes=[bool],
    )
    image = image.astype(np.float32).where(~nodata)
    return (image.coarsen({"y": factor, "x": factor}, "mean", "pad") if factor > 1 else image).data
