"""Sentinel-2 in chunked arrays: NetCDF files that hold a variable a band, and the bands of EOPF's Zarr products."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
import zarr
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox

from cubesr.core.bands import SCL, find_bands
from cubesr.core.cube import standardise_axes
from cubesr.core.grid import Grid, Window
from cubesr.core.nodata import MARKER_ATTRS, get_marker
from cubesr.core.provenance import ITEMS
from cubesr.core.radiometry import get_packing
from cubesr.errors import SourceError
from cubesr.io.readers.access import fingerprint_file, read_with_retries
from cubesr.io.readers.files import make_undated_error, parse_day
from cubesr.io.readers.scene import Asset, Scene, with_packing
from cubesr.sensors import SENTINEL2

SUFFIXES = (".nc", ".nc4")


def parse_netcdf(href: str, date: pd.Timestamp | None, scale: float | None) -> list[Scene]:
    """One scene a time step. ``date`` is for a file that has no time."""
    name = Path(href).name
    bands = read_with_retries(lambda *_: _open_bands(href, fingerprint_file(href)), href, None, name)
    times = list(pd.DatetimeIndex(np.ravel(bands["time"]))) if "time" in bands.coords else [date or parse_day(name)]
    if None in times:
        raise make_undated_error(name)
    geobox, assets = Grid.of(bands).geobox, {}
    offset = 0.0 if ITEMS in bands.coords else None  # a saved cube of ours has none
    for role in (role for role in (*SENTINEL2.roles, SCL) if role in bands):
        asset = Asset(href, geobox, offset=offset, nodata=get_marker(bands, role))
        packing = str(bands[role].dtype), *get_packing(bands[role].attrs)
        assets[role] = asset if role == SCL else with_packing(asset, name, *packing, scale)
    return [
        Scene(
            f"{name}#{step}",
            time,
            {role: replace(asset, index=step + 1) for role, asset in assets.items()},
            tile=f"{href}#{step}",
            engine="xarray",
        )
        for step, time in enumerate(times)
    ]


def read_netcdf(href: str, role: str, index: int, window: Window, fill: float) -> NDArray[np.float32]:
    """Stored values, with ``fill`` for each of the file's no-data values."""
    variable = _open_bands(href, fingerprint_file(href))[role].variable
    part = variable.isel(time=index - 1, y=window[0], x=window[1], missing_dims="ignore")
    values = part.compute().transpose("y", "x").values
    markers = [variable.attrs[key] for key in MARKER_ATTRS if key in variable.attrs]
    return np.where(np.isin(values, markers), np.float32(fill), values).astype(np.float32, copy=False)


@lru_cache(256)
def read_eopf_grid(href: str, crs: str | None) -> GeoBox:
    """EOPF's items give no transform: the coordinates lie beside each band's array."""
    if crs is None:
        raise SourceError("An item of Zarr arrays must give its CRS in proj:code or proj:epsg. Add it to the item.")
    group = href.rstrip("/").rpartition("/")[0]
    coordinates = {axis: np.asarray(zarr.open_array(f"{group}/{axis}", mode="r")[:]) for axis in ("y", "x")}
    return Grid.of(xr.Dataset(coords=coordinates).rio.write_crs(crs)).geobox


@lru_cache(32)
def _open_bands(href: str, _state: object) -> xr.Dataset:
    """The stored numbers of our bands, unread, with the axes and the CRS found as for a cube in memory."""
    file, name = xr.open_dataset(href, mask_and_scale=False, cache=False), Path(href).name
    cube = standardise_axes(file.set_coords([key for key, values in file.items() if values.size == 1]))
    if "red" not in (found := find_bands(cube.data_vars)):
        raise SourceError(
            f"{name} has no variable for red, such as B04: it has {list(file.data_vars)}. "
            "Open it with xarray, and call upscale on that."
        )
    bands = cube[list(found.values())].rename({key: role for role, key in found.items()})
    if set(bands.dims) - {"time"} != {"y", "x"} or ("time" in bands.coords and bands["time"].dtype.kind != "M"):
        raise SourceError(
            f"{name} has the dimensions {tuple(file.dims)}, and dates, y and x are needed. "
            "Open it with xarray, set what it lacks, and call upscale on that."
        )
    return bands
