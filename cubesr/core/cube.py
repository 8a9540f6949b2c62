"""The one entrance for users' cubes, and the way back out."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import xarray as xr

from cubesr.core.axes import NORTH_UP, axis_names, directions_of, orient, with_centres, with_crs, with_our_axes
from cubesr.core.axes import Cube as Cube
from cubesr.core.bands import LEVEL_2A_BANDS, bands_in_cube, with_scl
from cubesr.core.bands import SCL as SCL
from cubesr.core.metadata import carried_units
from cubesr.core.times import in_utc
from cubesr.core.times import require_dates as require_dates
from cubesr.core.units import converted, without_units
from cubesr.core.values import SCALE_REMEDY, check_reflectance, masked
from cubesr.core.variables import images_of, split, without_objects
from cubesr.errors import InputError
from cubesr.sensors import BANDS as BANDS
from cubesr.sensors import SHOWS_CLOUD as SHOWS_CLOUD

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


def standardise_axes(image: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """One variable a band, on our axes, with a CRS. Its band names, directions and values are still the user's."""
    in_degrees = any(str(name).lower().startswith("lat") for name in axis_names(image))
    dataset = split(with_our_axes(image))  # type: ignore[type-var]
    if isinstance(image, xr.DataArray):
        dataset = dataset.reset_coords([name for name in LAYERS if name in dataset.coords])
    return in_utc(with_centres(with_crs(dataset, in_degrees=in_degrees)))


def as_stored(image: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """``standardise_axes``, and as reflectance where the cube carries its scale."""
    dataset = standardise_axes(image)
    units = carried_units(dataset)
    return without_objects(converted(dataset, units, judge=True, check=False) if units else dataset)


def as_dataset(image: xr.Dataset | xr.DataArray, *, rescale: bool = True) -> xr.Dataset:
    """One variable a band under our names, north up, with a CRS. Only what carries its scale is rescaled."""
    dataset = as_stored(image) if rescale else without_objects(without_units(standardise_axes(image)))
    names = {name: band for band, name in bands_in_cube(images_of(dataset)).items() if name != band}
    return orient(dataset.rename(names) if names else dataset, NORTH_UP)


def restore_form(result: xr.Dataset, original: Cube, bands: Sequence[str]) -> Cube:
    """``result`` in the form that ``original`` came in, with its band names and its directions."""
    given: list[str] = images_of(split(with_our_axes(original)))
    names = {band: name for band, name in bands_in_cube(given).items() if band in bands and band != name}
    result = orient(result.rename(names) if names else result, directions_of(original))
    if isinstance(original, xr.Dataset):
        return result
    own: list[str] = [names.get(band, band) for band in bands]
    return in_form_of(result[[*(n for n in given if n in own), *(n for n in LAYERS if n in result)]], original)


def in_form_of(dataset: xr.Dataset, original: Cube) -> Cube:
    """As a DataArray if ``original`` is one, with the layers as coordinates."""
    if isinstance(original, xr.Dataset):
        return dataset
    names = [name for name in images_of(dataset) if name not in LAYERS]
    if "band" in with_our_axes(original).dims:
        array = dataset[names].to_dataarray("band").transpose(..., "band", "y", "x")
    else:
        array = dataset[names[0]].assign_attrs(dataset.attrs)
    array.encoding["grid_mapping"] = "spatial_ref"
    return array.assign_coords({name: dataset[name].variable for name in LAYERS if name in dataset})


def naming_remedy(dataset: xr.Dataset) -> str:
    """How to give a cube's bands names that are understood."""
    names = images_of(dataset)
    if not all(name.isdigit() for name in names):
        return "Load them, or rename them, as in `cube.rename(infra='nir')`. B04, B4 and Red are understood too."
    example = LEVEL_2A_BANDS if len(names) == len(LEVEL_2A_BANDS) else [*BANDS, *names[len(BANDS) :]][: len(names)]
    return f"Numbers do not tell which is which. Name them in their order, as in `cube.assign_coords(band={example})`."


def check_not_empty(cube: xr.Dataset, dims: Iterable[Hashable], what: str = "cube") -> None:
    if empty := [dim for dim in dims if not cube.sizes[dim]]:
        raise InputError(f"The {what} is empty along {empty}. Check the selection that made it; y usually descends.")


def check_bands(cube: xr.Dataset, bands: Sequence[str], dims: Sequence[str]) -> None:
    """Refuse a cube whose bands are missing, misshapen or plainly not reflectance. Dask arrays are not computed."""
    if missing := [band for band in bands if band not in cube.data_vars]:
        raise InputError(f"The cube lacks the band(s) {missing}; it has {list(cube.data_vars)}. {naming_remedy(cube)}")
    for name in with_scl(bands, cube):
        if set(cube[name].dims) != set(dims):
            raise InputError(
                f"{name!r} has the dimensions {cube[name].dims}, and {tuple(dims)} are needed. "
                "Drop other ones with `isel`, or make one the time axis: `cube.rename(scene='time')`."
            )
    check_not_empty(cube, dims)
    for band in bands:
        if cube[band].dtype.kind != "f":
            raise InputError(f"{band!r} holds unscaled {cube[band].dtype} numbers, not reflectance. {SCALE_REMEDY}")


def as_cube(image: xr.Dataset | xr.DataArray, bands: Sequence[str]) -> xr.Dataset:
    """A checked time series of ``bands`` in reflectance: in order, one step a day, and NaN for no data."""
    cube = as_dataset(image)
    if "time" not in cube.dims:
        cube = cube.expand_dims("time")
    check_bands(cube, bands, ("time", "y", "x"))
    cube = masked(cube, bands)
    for band in bands:
        if cube[band].chunks is None:
            check_reflectance(cube[band].variable[:32, :32, :32].values[:, None])
    return require_dates(cube)


def as_cube_of_white(cube: xr.Dataset, bands: Sequence[str], white: float | None) -> tuple[xr.Dataset, float]:
    """``as_cube`` of values divided by their ``white``, and that value. By default it is 255 for bytes, else 1."""
    present = [band for band in bands if band in cube]
    if white is None:
        white = 255 if all(cube[band].dtype == np.uint8 for band in present) else 1
    if not white > 0:
        raise InputError(f"white={white!r} must be the cube's value of white, such as 255.")
    if white != 1:
        cube = masked(cube, present)
        cube = cube.assign({band: cube[band].astype(np.float32) / np.float32(white) for band in present})
    return as_cube(cube, bands), float(white)
