"""Sentinel-2 scenes from NetCDF files that hold a variable a band."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from cubesr.core.bands import SCL, find_bands
from cubesr.core.dates import parse_date
from cubesr.core.grid import Grid, Window
from cubesr.core.provenance import ITEMS
from cubesr.core.radiometry import packing_in
from cubesr.core.variables import MARKER_ATTRS
from cubesr.core.vectors import LON_LAT
from cubesr.errors import SourceError
from cubesr.io.readers.access import attempt, fingerprint
from cubesr.io.readers.local import day_in, undated
from cubesr.io.readers.scene import Asset, Scene, scene_of, stored_as

SUFFIXES = (".nc", ".nc4")
_AXES = {"lon": "x", "longitude": "x", "lat": "y", "latitude": "y"}


def scenes_of_netcdf(href: str, date: Any, scale: float | None) -> list[Scene]:
    """One a time step. ``date`` is for a file that has no time."""
    name, bands = Path(href).name, attempt(lambda *_: _opened(href, fingerprint(href)), href, {}, Path(href).name)
    if "time" in bands.coords:
        times = list(bands.indexes["time"])
    elif time := day_in(name) if date is None else pd.Timestamp(parse_date(str(date))):
        times = [time]
    else:
        raise undated(name)
    geobox, assets = Grid.of(bands).geobox, {}
    for band, values in bands.items():
        asset = Asset(href, None, 0.0 if ITEMS in bands.attrs else None, geobox)
        factor, offset = packing_in(values.attrs)
        assets[str(band)] = asset if band == SCL else stored_as(asset, name, str(values.dtype), factor, offset, scale)
    return [
        scene_of(
            f"{name}#{step}",
            time,
            {band: replace(a, index=step + 1) for band, a in assets.items()},
            tile=f"{href}#{step}",
            engine="xarray",
        )
        for step, time in enumerate(times)
    ]


def read_netcdf(href: str, band: str, index: int, window: Window) -> NDArray[Any]:
    variable = _opened(href, fingerprint(href))[band]
    part = variable.variable.isel(time=index - 1, y=window[0], x=window[1], missing_dims="ignore")
    values = part.compute().transpose("y", "x").values
    markers = [variable.attrs[key] for key in MARKER_ATTRS if key in variable.attrs]
    return np.where(np.isin(values, markers), 0, values)


@lru_cache(32)
def _opened(href: str, _state: object) -> xr.Dataset:
    """The stored numbers of our bands, unread, with the dimensions named as a cube's."""
    file, name = xr.open_dataset(href, mask_and_scale=False, cache=False), Path(href).name
    file = file.set_coords([key for key, values in file.items() if values.size == 1])  # such as the CRS
    if "red" not in (found := find_bands(file.data_vars)):
        raise SourceError(
            f"{name} has no variable for red, such as B04: it has {list(file.data_vars)}. "
            "Open it with xarray, and call upscale on that."
        )
    axes = {dim: _AXES[str(dim).lower()] for dim in file.dims if str(dim).lower() in _AXES}
    crs, dims = file[found["red"]].rio.crs or (LON_LAT if axes else None), file[found["red"]].dims
    dated = [dim for dim in dims if file[dim].dtype.kind == "M"]
    bands = xr.Dataset({band: file[key].reset_coords(drop=True) for band, key in found.items()})
    bands.attrs = {ITEMS: True} if ITEMS in file else {}  # a saved cube of ours has no offset
    bands = bands.rename(axes | dict.fromkeys(dated[:1], "time"))
    if crs is None or set(bands.dims) != {"y", "x", *["time"] * len(dated)}:
        raise SourceError(
            f"{name} has the dimensions {dims} and the CRS {crs}, and dates, y, x and a CRS are needed. "
            "Open it with xarray, set what it lacks, and call upscale on that."
        )
    if not dated:
        scalars = [coord.values for coord in file.coords.values() if coord.dtype.kind == "M" and coord.size == 1]
        bands = bands.assign_coords(time=np.ravel(scalars[0])) if scalars else bands
    return bands.rio.write_crs(crs, grid_mapping_name="spatial_ref")  # type: ignore[no-any-return]
