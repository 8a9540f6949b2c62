"""Normalising a cube's axes: their names, the CRS, pixel centres and direction."""

import re
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
import rioxarray  # noqa: F401  (registers .rio)
import xarray as xr
from affine import Affine
from rasterio.crs import CRS

from cubesr.core.grid import Grid
from cubesr.core.variables import STACKSTAC_ATTR, drop_attrs, list_images
from cubesr.errors import InputError

Cube = TypeVar("Cube", xr.Dataset, xr.DataArray)
NORTH_UP = {"y": -1, "x": 1}
_ALIASES = {
    "y": ("y", "lat", "latitude", "northing"),
    "x": ("x", "lon", "long", "longitude", "easting"),
    "time": ("time", "t", "date", "datetime", "timestamp"),
    "band": ("band", "bands", "variable", "channel"),
}
_OVERVIEW_AXIS = re.compile(r"^([yx])_\d+$")  # as in the overviews of a store
_GRID_ATTRS = ("transform", "crs", "epsg")  # of stackstac and cubo
_CRS_KEYS = ("epsg", "crs", "crs_wkt", "spatial_ref", "esri_pe_string", "proj:code", "proj:epsg", "proj:wkt2", "proj4")
_CRS_REMEDY = "Set the one its coordinates are in: `cube.rio.write_crs('EPSG:326xx')`."


def find_axis_aliases(image: xr.Dataset | xr.DataArray) -> dict[Hashable, str]:
    """The standard name of each dimension that goes by another."""
    names: dict[Hashable, str] = {}
    for standard, aliases in _ALIASES.items():
        if standard in image.dims or standard in image.coords:
            continue
        found = [
            dim for dim in image.dims if str(dim).lower() in aliases or _OVERVIEW_AXIS.sub(r"\1", str(dim)) == standard
        ]
        if standard == "time" and not found:
            found = [dim for dim, index in image.indexes.items() if dim in image.dims and index.dtype.kind == "M"]
            found = found or [n for n, c in image.coords.items() if str(n).lower() in aliases and c.dtype.kind == "M"]
        if len(found) == 1:
            names[found[0]] = standard
    return names


def rename_axes(image: Cube) -> Cube:
    names = find_axis_aliases(image)
    image = image.rename(names) if names else image
    if (
        "time" in image.coords
        and len(along := image.coords.variables["time"].dims) == 1
        and along[0] not in (*_ALIASES, "revisit")
    ):
        image = image.swap_dims({along[0]: "time"})
    if not {"y", "x"} <= set(image.dims):
        raise InputError(
            f"The dimensions are {list(image.dims)}, and 'y' and 'x' are needed. "
            "Rename them, for example with `cube.rename(row='y', column='x')`."
        )
    return image


def assign_crs(dataset: xr.Dataset, *, in_degrees: bool) -> xr.Dataset:
    """With its CRS in the coordinate ``spatial_ref``. ``in_degrees`` says that the axes were named so."""
    scalars = {name: variable for name, variable in dataset.variables.items() if not variable.ndim}
    holders = [name for name, v in scalars.items() if {"crs_wkt", "spatial_ref", "grid_mapping_name"} & set(v.attrs)]
    mapping = dataset.rio.grid_mapping
    if mapping == "spatial_ref" and mapping in holders and mapping in dataset.coords:
        return dataset
    if mapping not in dataset.variables and len(holders) == 1:
        mapping = holders[0]
    recorded = {mapping: dataset.variables[mapping]} if mapping in dataset.variables else {}
    crs = xr.DataArray(0, recorded, attrs={"grid_mapping": mapping}).rio.crs or _find_crs_attr(dataset)
    if not (crs or in_degrees):
        raise InputError(f"The cube has no CRS. {_CRS_REMEDY}")
    dataset = dataset.drop_vars(recorded).rio.write_crs(crs or 4326, grid_mapping_name="spatial_ref")
    if recorded and "GeoTransform" in recorded[mapping].attrs:
        dataset["spatial_ref"].attrs["GeoTransform"] = recorded[mapping].attrs["GeoTransform"]
    return dataset


def _find_crs_attr(dataset: xr.Dataset) -> CRS | None:
    """The CRS that scalar variables, the cube's attributes or its bands' attributes name."""
    scalars = {name: v.values for name, v in dataset.variables.items() if not v.ndim and str(name).lower() in _CRS_KEYS}
    places: list[Mapping[Any, Any]] = [scalars, dataset.attrs, *(dataset[name].attrs for name in list_images(dataset))]
    for key in _CRS_KEYS:
        texts = {str(value) for place in places for name, value in place.items() if str(name).lower() == key}
        systems: list[CRS] = []
        for text in sorted(texts - {"", "0", "None"}):
            try:
                crs = CRS.from_user_input(int(text) if text.isdigit() else text)
            except ValueError:
                raise InputError(f"The cube's {key} is {text[:80]!r}, which is no CRS. {_CRS_REMEDY}") from None
            systems += [crs] * (crs not in systems)
        if len(systems) > 1:
            raise InputError(f"The cube's attributes name several CRSs: {list(map(str, systems))}. {_CRS_REMEDY}")
        if systems:
            return systems[0]
    return None


def unwrap_longitudes(dataset: xr.Dataset) -> xr.Dataset:
    """With longitudes that run on past 180 degrees, where they jumped at the antimeridian."""
    if not all(dim in dataset.indexes and dataset.sizes[dim] for dim in NORTH_UP):
        return dataset
    y, x = dataset.variables["y"].values, dataset.variables["x"].values
    is_metric, jumps = np.abs(y).max() > 90, np.abs(np.diff(x)).max(initial=0) > 180
    if not (is_metric or jumps) or not dataset.rio.crs.is_geographic:
        return dataset
    if is_metric:
        raise InputError(f"The cube's CRS is in degrees, but its y reaches {np.abs(y).max():g}. {_CRS_REMEDY}")
    return dataset.assign_coords(x=dataset["x"].copy(data=x % 360))


def _get_epsg(dataset: xr.Dataset) -> int | None:
    """Where stackstac and cubo keep the CRS."""
    code = str(dataset["epsg"].values if "epsg" in dataset.variables else dataset.attrs.get("epsg"))
    return int(code) if code.isdigit() else None


def centre_coordinates(dataset: xr.Dataset) -> xr.Dataset:
    """stackstac labels a pixel by its top left corner unless told otherwise."""
    if not ("transform" in dataset.attrs or "epsg" in dataset.variables):
        return dataset
    if all(dim in dataset.indexes and dataset.sizes[dim] for dim in NORTH_UP) and (
        pixel := _find_corner_offset(dataset)
    ):
        dataset = dataset.assign_coords({d: dataset[d].copy(data=dataset[d].values + pixel[d] / 2) for d in pixel})
    dataset = dataset.drop_vars("epsg", errors="ignore")
    dataset.attrs = drop_attrs(dataset.attrs, _GRID_ATTRS)
    return dataset


def _find_corner_offset(dataset: xr.Dataset) -> dict[str, float] | None:
    """The signed pixel size along y and x if the coordinates are top left corners; None if they are centres."""
    grid, given = Grid.of(dataset), dataset.attrs.get("transform")
    own = Affine.scale(abs(grid.transform.a), -abs(grid.transform.e))
    if isinstance(given, Affine | tuple | list | np.ndarray) and len(tuple(given)) in (6, 9):
        lattice, from_stackstac = Affine(*tuple(given)[:6]), STACKSTAC_ATTR in dataset.attrs
    elif _get_epsg(dataset) == grid.crs.to_epsg():
        lattice, from_stackstac = own, True  # it snaps corners to multiples of the pixel
    else:
        return None  # reprojected since
    pixel, corner = {"y": lattice.e, "x": lattice.a}, {"y": lattice.f, "x": lattice.c}
    steps = {"y": own.e, "x": own.a}
    if all(dataset.sizes[dim] == 1 or np.isclose(steps[dim], pixel[dim], 1e-3, 0) for dim in pixel):
        phases = np.array([(dataset[dim].values[0] - corner[dim]) / pixel[dim] for dim in pixel])
        off = np.abs(phases - phases.round())
        if (off < 0.05).all() or (off > 0.45).all():
            return pixel if off[0] < 0.05 else None
    if not from_stackstac:
        return None
    raise InputError(
        "The cube has left the grid that stackstac gave it, so its coordinates may be pixel corners or centres. Call "
        "`cube.sr.to_reflectance()` straight after stackstac.stack: it gives centres. If they are centres, say so with "
        "`cube.rio.write_crs(int(cube.epsg)).drop_vars('epsg').drop_attrs(deep=False)`."
    )


def get_directions(image: xr.Dataset | xr.DataArray) -> dict[str, int]:
    """Whether y and x rise, 1, or fall, -1. An axis of one pixel does neither."""
    names = find_axis_aliases(image)
    indexes = {str(names.get(dim, dim)): index for dim, index in image.indexes.items() if len(index) > 1}
    return {dim: 1 if index[-1] > index[0] else -1 for dim, index in indexes.items() if dim in NORTH_UP}


def orient(image: Cube, directions: Mapping[str, int]) -> Cube:
    """Mirrored where it runs against ``directions``."""
    against = [dim for dim, direction in get_directions(image).items() if direction != directions.get(dim, direction)]
    if not against:
        return image
    image = image.isel(dict.fromkeys(against, slice(None, None, -1)))
    return image.rio.write_transform(Grid.of(image).transform, grid_mapping_name="spatial_ref")
