"""Dates and periods as users write them, and a cube's time axis: in UTC, in order, with one step a solar day."""

import datetime as dt
import re
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from rasterio.warp import transform

from cubesr.core.area import LON_LAT
from cubesr.core.bands import SCL
from cubesr.core.grid import Grid
from cubesr.core.nodata import find_nodata, get_marker
from cubesr.core.scl import shows_ground
from cubesr.core.variables import chunk_by_date, list_images
from cubesr.errors import InputError
from cubesr.sensors import RGBN

Date = str | dt.date | np.datetime64
Period = Date | tuple[Date | None, Date | None]
_ISO = re.compile(r"\d{4}(-\d\d?(-\d\d?([T ].+)?)?)?")

_COMPACT = re.compile(r"^((?:19|20)\d\d)/?([01]\d)/?([0-3]\d)(?=$|[T ])")


def _extent(value: Any) -> tuple[pd.Timestamp, pd.Timestamp]:
    """The first and last instant, in UTC, of a year, month, day or moment."""
    if isinstance(value, np.datetime64) and value.dtype == "M8[ns]" and not np.isnat(value):
        return pd.Timestamp(value), pd.Timestamp(value)
    text = str(value.values if hasattr(value, "values") else value).strip()
    text = _COMPACT.sub(r"\1-\2-\3", text)
    try:
        if not _ISO.fullmatch(text):
            raise ValueError("not ISO 8601")
        if len(text) <= len("2023-06-15"):
            period = pd.Period(text)
            return period.start_time, period.end_time.floor("us")
        moment = pd.to_datetime(text, utc=True).tz_localize(None)
    except ValueError as error:
        raise InputError(f"{value!r} is not a date ({error}). Write it year first, as in '2023-06-15'.") from None
    return moment, moment


def parse_date(value: Any) -> np.datetime64:
    """One day or moment, in UTC."""
    first, last = _extent(value)
    if last - first > pd.Timedelta(days=1):
        raise InputError(f"{value!r} is a period, and one day is needed, such as '{first + (last - first) / 2:%F}'.")
    return np.datetime64(first.to_datetime64(), "ns")


def is_period(value: Any) -> bool:
    """Whether it is a year, a month, a range or a slice, and not one day or moment."""
    if isinstance(value, slice | pd.Period) or (isinstance(value, str) and "/" in _COMPACT.sub("", value.strip())):
        return True
    first, last = _extent(value)
    return bool(last - first > pd.Timedelta(days=1))


def utc_offset(value: Any) -> np.timedelta64:
    """How far the zone that a date was given in is ahead of UTC."""
    zoned = re.search(r":.*([+-])(\d\d):?(\d\d)$", str(value))
    return np.timedelta64(int(zoned[1] + "1") * (60 * int(zoned[2]) + int(zoned[3])) if zoned else 0, "m")


def parse_period(period: Any) -> tuple[pd.Timestamp | None, pd.Timestamp | None]:
    """The ends, in UTC, of ``"2023"``, ``"2023-06/2023-08-15"``, ``"2023/.."``, a pair or a slice. Both count."""
    if isinstance(period, pd.Period):
        return period.start_time, period.end_time.floor("us")
    if isinstance(period, slice):
        if period.step is not None:
            raise InputError(f"{period!r} has a step. For a series of periods, pass every='MS' or the like.")
        period = period.start, period.stop
    ends = period.split("/") if isinstance(period, str) else period if isinstance(period, tuple | list) else [period]
    if len(ends) not in (1, 2):
        raise InputError(
            f"{period!r} is no date or period. Write it year first, as '2023-06' or '2023-06-01/2023-08-31'."
        )
    start = None if ends[0] in (None, "", "..") else _extent(ends[0])[0]
    end = None if ends[-1] in (None, "", "..") else _extent(ends[-1])[1]
    if start is not None and end is not None and start > end:
        raise InputError(f"The period {period!r} ends before it starts. Give the earlier date first.")
    return start, end


def convert_to_utc(dataset: xr.Dataset) -> xr.Dataset:
    """Times with a zone, and strings and objects that are dates, as ``datetime64``. Other labels stay."""
    if "time" not in dataset.coords:
        return dataset
    time = dataset.variables["time"]
    if time.dtype.kind not in "OUS" and getattr(time.dtype, "tz", None) is None:
        return dataset
    values = np.asarray(time.values)
    try:
        dates = [parse_date(value.decode() if isinstance(value, bytes) else value) for value in values.flat]
    except InputError:
        return dataset
    return dataset.assign_coords(time=(time.dims, np.array(dates, "M8[ns]").reshape(values.shape)))


def require_dates(cube: xr.Dataset) -> xr.Dataset:
    """With a time dimension of dates, in order and one a day."""
    if "time" not in cube.coords:
        several = cube.sizes.get("time", 0)
        call = (
            "assign_coords(time=pandas.to_datetime(dates))" if several else "expand_dims(time=[numpy.datetime64(day)])"
        )
        raise InputError(f"The images have no dates. Set them: `cube.{call}`.")
    if (time := cube.variables["time"]).ndim == 0:
        cube = cube.expand_dims("time")
    if time.dtype.kind != "M" or np.isnat(time.values).any():
        raise InputError(
            f"The time coordinate must hold a date for every image, year first; it is {cube['time'].values[:3]}. "
            "Set it with `cube.assign_coords(time=pandas.to_datetime(dates, format=...))`."
        )
    return merge_same_day(cube)


def merge_same_day(cube: xr.Dataset) -> xr.Dataset:
    """In order, with the images of one solar day as one. Each pixel is from the first that shows it best."""
    if cube.sizes.get("time", 1) < 2 or (times := cube.variables["time"].values).dtype.kind != "M":
        return cube
    if (np.diff(times) >= np.timedelta64(1, "D")).all():
        return cube
    order = np.argsort(times, kind="stable")
    _, firsts, counts = np.unique(_compute_solar_days(cube)[order], return_index=True, return_counts=True)
    if len(firsts) == len(times) and (np.diff(order) == 1).all():
        return cube
    names = [name for name in list_images(cube) if cube[name].dims == ("time", "y", "x")]
    cube = chunk_by_date(cube, names).isel(time=order)
    if len(firsts) == len(times) or not names:
        return cube

    bands = [name for name in RGBN if name in names] or [name for name in names if name != SCL] or names
    chunks = (tuple(counts.tolist()), *cube[bands[0]].data.chunks[1:])
    arrays = {name: cube[name].data.rechunk(chunks, method="tasks") for name in names}
    daily = ((1,) * len(firsts), *chunks[1:])
    marker = get_marker(cube, bands[0])
    evidence = [arrays.get(SCL), *(arrays[band] for band in bands)]
    best = da.map_blocks(_pick_images, *evidence, marker=marker, chunks=daily, meta=np.empty((0, 0, 0), np.uint16))
    merged = cube.isel(time=firsts)
    for name, array in arrays.items():
        data = da.map_blocks(
            np.take_along_axis, array, best, axis=0, chunks=daily, meta=np.empty((0, 0, 0), array.dtype)
        )
        merged[name] = merged.variables[name].copy(data=data)
    return merged


def _compute_solar_days(cube: xr.Dataset) -> NDArray[np.datetime64]:
    grid = Grid.of(cube)
    x, y = grid.transform * (grid.shape[1] / 2, grid.shape[0] / 2)
    (longitude,), _ = transform(grid.crs, LON_LAT, [x], [y])
    return (cube["time"].values + np.timedelta64(round(4 * ((longitude + 180) % 360 - 180)), "m")).astype("M8[D]")


def _pick_images(scl: NDArray[Any] | None, *bands: NDArray[Any], marker: float | None) -> NDArray[np.uint16]:
    """Which of a day's (time, y, x) images each pixel takes: the first clear one, else the first with data."""
    if len(bands[0]) == 1:
        return np.broadcast_to(np.uint16(0), bands[0].shape)
    # Whatever the units are, an image that has all its bands is preferred to one with a 0.
    merit = ~find_nodata(bands, marker) * (1 + np.all(bands, 0) + (0 if scl is None else 2 * shows_ground(scl)))
    return merit.argmax(0)[None].astype(np.uint16)
