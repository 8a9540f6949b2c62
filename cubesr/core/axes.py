"""A user's axes as ours: their names, the CRS, pixel centres and direction."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

import numpy as np
import rioxarray  # noqa: F401  (registers .rio)
import xarray as xr
from affine import Affine

from cubesr.core.grid import Grid
from cubesr.core.variables import STACKSTAC
from cubesr.errors import InputError

Cube = TypeVar("Cube", xr.Dataset, xr.DataArray)
NORTH_UP = {"y": -1, "x": 1}
_ALIASES = {
    "y": ("y", "lat", "latitude", "northing"),
    "x": ("x", "lon", "long", "longitude", "easting"),
    "time": ("time", "t", "date", "datetime", "timestamp"),
    "band": ("band", "bands", "variable", "channel"),
}
_STACKSTAC_ATTRS = ("transform", "crs", "epsg")


def axis_names(image: xr.Dataset | xr.DataArray) -> dict[Hashable, str]:
    """The dimensions that go by another name than ours, each with ours."""
    names: dict[Hashable, str] = {}
    for ours, aliases in _ALIASES.items():
        if ours in image.dims or ours in image.coords:
            continue
        found = [dim for dim in image.dims if str(dim).lower() in aliases]
        if ours == "time" and not found:
            found = [dim for dim, index in image.indexes.items() if dim in image.dims and index.dtype.kind == "M"]
            found = found or [n for n, c in image.coords.items() if str(n).lower() in aliases and c.dtype.kind == "M"]
        if len(found) == 1:
            names[found[0]] = ours
    return names


def with_our_axes(image: Cube) -> Cube:
    names = axis_names(image)
    image = image.rename(names) if names else image
    if "time" in image.coords and len(along := image["time"].dims) == 1 and along[0] not in (*_ALIASES, "revisit"):
        image = image.swap_dims({along[0]: "time"})
    if not {"y", "x"} <= set(image.dims):
        raise InputError(
            f"The dimensions are {list(image.dims)}, and 'y' and 'x' are needed. "
            "Rename them, for example with `cube.rename(row='y', column='x')`."
        )
    return image


def with_crs(dataset: xr.Dataset, *, in_degrees: bool) -> xr.Dataset:
    """With its CRS in the coordinate ``spatial_ref``. ``in_degrees`` says that the axes were named so."""
    holders = [
        name for name, v in dataset.variables.items() if {"crs_wkt", "spatial_ref"} & set(v.attrs) and not v.ndim
    ]
    mapping = dataset.rio.grid_mapping
    if mapping == "spatial_ref" and mapping in holders and mapping in dataset.coords:
        return dataset
    if mapping not in dataset.variables and len(holders) == 1:
        mapping = holders[0]
    recorded = {mapping: dataset.variables[mapping]} if mapping in dataset.variables else {}
    crs = xr.DataArray(0, recorded, attrs={"grid_mapping": mapping}).rio.crs or dataset.rio.crs
    crs = crs or _epsg(dataset) or dataset.attrs.get("proj:code") or (in_degrees and 4326)
    if not crs:
        raise InputError("The cube has no CRS. Set the one its coordinates are in: `cube.rio.write_crs('EPSG:326xx')`.")
    dataset = dataset.drop_vars(recorded).rio.write_crs(crs, grid_mapping_name="spatial_ref")
    if recorded and "GeoTransform" in recorded[mapping].attrs:
        dataset["spatial_ref"].attrs["GeoTransform"] = recorded[mapping].attrs["GeoTransform"]
    return dataset


def _epsg(dataset: xr.Dataset) -> int | None:
    """Where stackstac and cubo keep the CRS."""
    code = str(dataset["epsg"].values if "epsg" in dataset.variables else dataset.attrs.get("epsg"))
    return int(code) if code.isdigit() else None


def with_centres(dataset: xr.Dataset) -> xr.Dataset:
    """stackstac labels a pixel by its top left corner unless told otherwise."""
    if not ("transform" in dataset.attrs or "epsg" in dataset.variables):
        return dataset
    if all(dim in dataset.indexes and dataset.sizes[dim] for dim in NORTH_UP) and (pixel := _cornered(dataset)):
        dataset = dataset.assign_coords({d: dataset[d].copy(data=dataset[d].values + pixel[d] / 2) for d in pixel})
    dataset = dataset.drop_vars("epsg", errors="ignore")
    dataset.attrs = {key: value for key, value in dataset.attrs.items() if key not in _STACKSTAC_ATTRS}
    return dataset


def _cornered(dataset: xr.Dataset) -> dict[str, float] | None:
    """The step from a pixel's coordinates to its far corner, if they are those of its near one."""
    grid, given = Grid.of(dataset), dataset.attrs.get("transform")
    own = Affine.scale(abs(grid.transform.a), -abs(grid.transform.e))
    if isinstance(given, Affine | tuple | list | np.ndarray) and len(tuple(given)) in (6, 9):
        lattice, from_stackstac = Affine(*tuple(given)[:6]), STACKSTAC in dataset.attrs
    elif _epsg(dataset) == grid.crs.to_epsg():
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


def directions_of(image: xr.Dataset | xr.DataArray) -> dict[str, int]:
    """Whether y and x rise, 1, or fall, -1. An axis of one pixel does neither."""
    names = axis_names(image)
    indexes = {str(names.get(dim, dim)): index for dim, index in image.indexes.items() if len(index) > 1}
    return {dim: 1 if index[-1] > index[0] else -1 for dim, index in indexes.items() if dim in NORTH_UP}


def orient(image: Cube, directions: Mapping[str, int]) -> Cube:
    """Mirrored where it runs against ``directions``."""
    against = [dim for dim, direction in directions_of(image).items() if direction != directions.get(dim, direction)]
    if not against:
        return image
    image = image.isel(dict.fromkeys(against, slice(None, None, -1)))
    return image.rio.write_transform(Grid.of(image).transform, grid_mapping_name="spatial_ref")
