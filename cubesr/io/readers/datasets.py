"""NetCDF files and Zarr stores, EOPF's among them, opened through the entrance for cubes in memory."""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox

from cubesr.core.axes import NORTH_UP, orient
from cubesr.core.bands import SCL, find_spectral_bands, get_band_role
from cubesr.core.cube import scale_cube, standardise_axes
from cubesr.core.grid import Grid, Window
from cubesr.core.metadata import find_scalings
from cubesr.core.nodata import MARKER_ATTRS, get_marker
from cubesr.core.provenance import ITEMS
from cubesr.core.radiometry import get_packing, looks_unscaled
from cubesr.core.scaling import convert_binary_mask
from cubesr.core.variables import list_images
from cubesr.errors import InputError, SourceError
from cubesr.io.readers.access import fingerprint_file, read_with_retries, to_path
from cubesr.io.readers.files import ZARR_DOCUMENTS, is_zarr, list_members
from cubesr.io.readers.scene import Asset, Header, NotSentinel2Error, find_named_mask

NETCDF = (".nc", ".nc4")
_EOPF_BANDS = ("measurements/reflectance/r10m", "measurements/reflectance/r20m")
_EOPF_SCL = "conditions/mask/l2a_classification/r20m"  # other groups hold flags that are named as the bands are


def is_dataset(href: str) -> bool:
    return to_path(href).suffix.lower() in NETCDF or is_zarr(href)


def read_dataset_headers(href: str) -> list[Header]:
    """One for each group that holds images. Its bands are the variables."""
    cubes = read_with_retries(lambda *_: _open_cubes(href, fingerprint_file(href)), href, None, to_path(href).name)
    return [_describe_cube(href, group, cube) for group, cube in cubes.items()]


def _describe_cube(href: str, group: str, cube: xr.Dataset) -> Header:
    names = list_images(cube)
    first = next(iter(find_spectral_bands(names)), names[0])
    scales, offsets = zip(*(get_packing(cube.variables[name].attrs) for name in names), strict=True)
    scalars = {name: v.values for name, v in cube.coords.variables.items() if not v.ndim and name != "time"}
    tags = {str(key).upper(): str(value) for key, value in ({"TIME": group} | cube.attrs | scalars).items()}
    is_dated = "time" in cube.coords and cube["time"].dtype.kind == "M"
    times = pd.DatetimeIndex(np.ravel(cube["time"])) if is_dated else [pd.NaT] * cube.sizes.get("time", 1)
    return Header(
        href,
        Grid.of(cube).geobox,
        str(cube[first].dtype),
        tuple(names),
        scales,
        offsets,
        get_marker(cube, first),
        tags | ({ITEMS.upper(): ""} if ITEMS in cube.coords else {}),
        band_tags=({},) * len(names),
        alpha=find_named_mask(names),
        group=group,
        times=tuple(None if pd.isna(time) else time for time in times),
    )


def read_variable(href: str, asset: Asset, window: Window, fill: float) -> NDArray[np.float32]:
    """Stored values, with ``fill`` for each of the variable's no-data values."""
    cube = _open_cubes(href, fingerprint_file(href))[str(asset.group)]
    variable = cube.variables[list_images(cube)[max(asset.index - 1, 0)]]
    part = variable.isel(time=asset.step, y=window[0], x=window[1], missing_dims="ignore")
    values = part.compute(scheduler="sync").values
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


def open_groups(href: str, *, mask_and_scale: bool = False) -> dict[str, xr.Dataset]:
    """The root if it has variables, else the groups that hold images. Nothing is read."""
    source: Any = href
    options: dict[str, Any] = {"mask_and_scale": mask_and_scale, "decode_timedelta": False, "cache": False}
    if is_zarr(href):
        options |= {"engine": "zarr", "consolidated": None if "://" in href else False}
        if href.lower().endswith(".zip"):
            top = min((name for name in list_members(href) if Path(name).name in ZARR_DOCUMENTS), key=len)
            source, options["group"] = zarr.storage.ZipStore(href, mode="r"), top.rpartition("/")[0] or None
    if _has_images(root := xr.open_dataset(source, **options)):
        return {"": root}
    groups = {name.lstrip("./"): group for name, group in xr.open_groups(source, **options).items()}
    kept = [name for name in groups if name.endswith((*_EOPF_BANDS, _EOPF_SCL))] or list(groups)
    attrs = root.attrs | _read_eopf_attrs(root.attrs)
    return {name: groups[name].assign_attrs(attrs | groups[name].attrs) for name in kept if _has_images(groups[name])}


def _has_images(dataset: xr.Dataset) -> bool:
    return any(variable.ndim > 1 for variable in dataset.data_vars.values())


def _read_eopf_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """EOPF keeps the date, the product's type and the CRS in nested attributes of the root."""
    properties = attrs.get("stac_discovery", {}).get("properties", {})
    other = {key.lower(): value for key, value in attrs.get("other_metadata", {}).items()}
    found = {
        "sensing_time": properties.get("start_datetime") or properties.get("datetime"),
        "product_type": properties.get("product:type") or properties.get("eopf:type"),
        "cloudy_pixel_percentage": properties.get("eo:cloud_cover"),
        "crs": other.get("horizontal_crs_code") or properties.get("proj:code") or properties.get("proj:epsg"),
    }
    return {key: value for key, value in found.items() if value is not None}


@lru_cache(32)
def _open_cubes(href: str, _state: object) -> dict[str, xr.Dataset]:
    name = to_path(href).name
    try:
        cubes = {group: _prepare_cube(dataset) for group, dataset in open_groups(href).items()}
    except InputError as error:
        raise SourceError(
            f"{name}: {re.sub('^The cube', 'the cube', str(error))} Open it with xarray for that, and save it again."
        ) from None
    if odd := [cube for cube in cubes.values() if not list_images(cube)]:
        raise NotSentinel2Error(
            f"{name} has the dimensions {odd[0].attrs['dims']}, and only time, y and x are understood. Open it with "
            "xarray, drop the others with `isel`, and save it again."
        )
    return cubes


def _prepare_cube(file: xr.Dataset) -> xr.Dataset:
    """North up, with only the images. The reader applies a plain scale itself, which takes fewer reads."""
    file = file.set_coords([name for name, variable in file.items() if variable.size == 1])
    cube = standardise_axes(file)
    if any(get_packing(cube.variables[name].attrs) == (1, 0) for name in find_scalings(cube)):
        cube = scale_cube(file).assign_coords({ITEMS: "[]"})  # by its items' properties, so no offset is left
    roles = {get_band_role(name): name for name in list_images(cube)}
    if SCL in roles and "blue" in roles and cube[roles[SCL]].dtype.itemsize == 1 and "time" in cube.dims:
        blue = cube.variables[roles["blue"]]
        if blue.dtype.kind == "f" and not looks_unscaled(blue[:1, :32, :32].values):
            pair = xr.Dataset({"blue": blue, SCL: cube.variables[roles[SCL]]})
            cube = cube.assign({roles[SCL]: convert_binary_mask(pair).variables[SCL]})
    odd = [name for name in list_images(cube) if set(cube[name].dims) - {"time", "y", "x"}]
    return orient(cube.drop_vars(odd), NORTH_UP).assign_attrs(dims=tuple(file.dims))
