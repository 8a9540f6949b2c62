"""The one entrance for users' cubes, and the way back out."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import rioxarray  # noqa: F401  (registers .rio)
import xarray as xr
from numpy.typing import NDArray

from cubesr.cube.bands import SCL as SCL
from cubesr.cube.sensor import BANDS as BANDS
from cubesr.errors import InputError

# Look-up tables by scene class. Ground is terrain shadow, vegetation, bare, water, unclassified and snow;
# cloud is cloud shadow, cloud of two grades, and cirrus. The rest is no data or defective.
SHOWS_GROUND = np.isin(np.arange(256), [2, 4, 5, 6, 7, 11])
SHOWS_CLOUD = np.isin(np.arange(256), [3, 8, 9, 10])
CLOUD_SHADOW, VEGETATION, UNCLASSIFIED, SNOW = 3, 4, 7, 11
# Layers that say how each pixel of a result was observed, with their types and meanings.
QUALITY = {
    "target_hidden": (np.bool_, "cloud, shadow or no data hid the target date; the value is from another date"),
    "clear_revisits": (np.uint8, "how many of the chosen revisits saw this pixel clearly"),
    "days_from_target": (np.float32, "days from the target to the observation that this pixel shows"),
}
UNCERTAINTY = "uncertainty"
# Where the detail of a gap-filled pixel comes from. A borrowed one holds the year that lent it.
SOURCE = "source"
MISSING, OBSERVED, INFERRED = 0, 1, 2
# What a result holds beside its bands.
LAYERS = (*QUALITY, UNCERTAINTY, SOURCE)
# Level-2A can store -0.1 to 6.55.
_LOWEST_REFLECTANCE, _HIGHEST_REFLECTANCE = -1, 7
_SCALE_REMEDY = (
    "Convert to float reflectance first: `cube[bands].where(cube[bands] > 0) / 10000`, less 0.1 where the "
    "processing baseline is 04.00 or later and the provider has not removed that offset. "
    "cubesr.open_sentinel2 does this for you. To fill_gaps, give the value of white instead: white=255 (--white)."
)

Cube = TypeVar("Cube", xr.Dataset, xr.DataArray)


def as_dataset(image: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """One variable a band, with a CRS."""
    if not {"y", "x"} <= set(image.dims):
        raise InputError(
            f"The dimensions are {list(image.dims)}, and 'y' and 'x' are needed. "
            "Rename them, for example with `cube.rename(latitude='y', longitude='x')`."
        )
    crs = image.rio.crs
    if crs is None:
        raise InputError("The cube has no CRS. Set the one its coordinates are in: `cube.rio.write_crs('EPSG:326xx')`.")
    if isinstance(image, xr.DataArray):
        if "band" in image.dims:
            image = image.assign_coords(band=[str(name) for name in image["band"].values]).to_dataset("band")
        else:
            image = image.to_dataset(name=image.name or "value")
        image = image.reset_coords([name for name in LAYERS if name in image.coords])
    return image if "spatial_ref" in image.coords else image.rio.write_crs(crs, grid_mapping_name="spatial_ref")  # type: ignore[no-any-return]


def like(result: xr.Dataset, original: Cube, bands: Sequence[str]) -> Cube:
    """``result`` in the form that ``original`` came in."""
    if isinstance(original, xr.Dataset):
        return result
    order = [name for name in map(str, original["band"].values) if name in bands]
    array = result[order].to_dataarray("band").transpose(..., "band", "y", "x")
    array.encoding["grid_mapping"] = "spatial_ref"
    return array.assign_coords({name: result[name].variable for name in LAYERS if name in result})


def check_bands(cube: xr.Dataset, bands: Sequence[str], dims: Sequence[str]) -> None:
    """Refuse a cube whose bands are missing, misshapen or plainly not reflectance. Dask arrays are not computed."""
    if missing := [band for band in bands if band not in cube.data_vars]:
        raise InputError(
            f"The cube lacks the band(s) {missing}; it has {list(cube.data_vars)}. Load them, or rename them: "
            "`cube.rename(B04='red', B03='green', B02='blue', B08='nir')`."
        )
    for name in [*bands, *([SCL] if SCL in cube else [])]:
        if set(cube[name].dims) != set(dims):
            raise InputError(
                f"{name!r} has the dimensions {cube[name].dims}, and {tuple(dims)} are needed. "
                "Drop other ones with `isel`; give a single image a date with `expand_dims(time=[...])`."
            )
    if empty := [dim for dim in dims if not cube.sizes[dim]]:
        raise InputError(f"The cube is empty along {empty}. Check the selection that made it; y usually descends.")
    for band in bands:
        if cube[band].dtype.kind != "f":
            raise InputError(f"{band!r} holds unscaled {cube[band].dtype} numbers, not reflectance. {_SCALE_REMEDY}")
        if cube[band].chunks is None:
            check_reflectance(cube[band].variable.isel(dict.fromkeys(dims, slice(32))).values)


def check_reflectance(values: NDArray[np.floating]) -> None:
    """Refuse raw numbers and undeclared no-data markers, which a network would turn into noise."""
    if ((values < _LOWEST_REFLECTANCE) & (values > -np.inf)).any():
        lowest = values[np.isfinite(values)].min()
        raise InputError(
            f"The cube holds {lowest:g}, which is no reflectance. If it marks no data, use "
            f"`cube.where(cube != {lowest:g})`. If the numbers are unscaled: {_SCALE_REMEDY}"
        )
    high = (values > _HIGHEST_REFLECTANCE) & (values < np.inf)
    if high.any() and (values[high].max() > 100 or 2 * high.sum() > (values > 0).sum()):
        raise InputError(
            f"The cube holds values up to {values[high].max():g}: unscaled numbers, not reflectance. {_SCALE_REMEDY}"
        )


def as_cube(image: xr.Dataset | xr.DataArray, bands: Sequence[str]) -> xr.Dataset:
    """A checked time series of ``bands``."""
    cube = as_dataset(image)
    if "time" in cube.coords and cube["time"].ndim == 0:
        cube = cube.expand_dims("time")
    check_bands(cube, bands, ("time", "y", "x"))
    return dated(cube)


def dated(cube: xr.Dataset) -> xr.Dataset:
    """With a time dimension of dates in UTC."""
    if "time" not in cube.coords:
        raise InputError("The images have no dates. Set them: `cube.expand_dims(time=[numpy.datetime64(day)])`.")
    if cube["time"].ndim == 0:
        cube = cube.expand_dims("time")
    if getattr(cube.indexes.get("time"), "tz", None) is not None:
        cube = cube.assign_coords(time=cube.indexes["time"].tz_convert(None))
    if cube["time"].dtype.kind != "M" or cube["time"].isnull().any():
        raise InputError(
            f"The time coordinate must hold a date for every image; it is {cube['time'].values[:3]}. "
            "Set it with `cube.assign_coords(time=pandas.to_datetime(dates))`."
        )
    return cube
