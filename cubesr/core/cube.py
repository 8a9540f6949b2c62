"""The one entrance for users' cubes, and the way back out.

A cube is recognised, scaled, oriented and masked, lazily and without a copy of its pixels. A result is then given the
form that its input had.
"""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import xarray as xr

from cubesr.core.axes import (
    NORTH_UP,
    Cube,
    assign_crs,
    centre_coordinates,
    find_axis_aliases,
    get_directions,
    orient,
    rename_axes,
    unwrap_longitudes,
)
from cubesr.core.bands import LEVEL_2A_BANDS, find_cube_bands, with_scl
from cubesr.core.metadata import drop_scaling, find_scalings, trace_history
from cubesr.core.radiometry import SCALE_REMEDY, check_reflectance, looks_unscaled
from cubesr.core.scaling import convert_binary_mask, mask_markers, scale_bands
from cubesr.core.times import convert_to_utc, require_dates
from cubesr.core.variables import chunk_by_date, drop_objects, list_images, split_bands
from cubesr.errors import InputError
from cubesr.sensors import RGBN, SENTINEL2

# Layers that say how each pixel of a result was observed, with their types and meanings.
QUALITY = {
    "target_hidden": (np.bool_, "the value is not from the target day or period"),
    "clear_revisits": (np.uint8, "how many of the chosen revisits saw this pixel clearly"),
    "days_from_target": (np.float32, "days from the target to the observation that this pixel shows"),
}
UNCERTAINTY = "uncertainty"
# Where the detail of a gap-filled pixel comes from. A borrowed one holds the year that lent it.
SOURCE = "source"
MISSING, OBSERVED, INFERRED = 0, 1, 2
SENSOR = "sensor"  # which of several coarse cubes a gap-filled pixel was made from
# How an exporter had warped the date that a pixel shows. Nearest neighbour is undone.
EXPORT_KERNEL = "export_kernel"
AS_GIVEN, INTERPOLATED, NEAREST_ASSUMED, NEAREST = range(4)
EXPORT_KERNEL_ATTRS = {
    "long_name": "how the shown date had been resampled off Sentinel-2's grid",
    "flag_values": [AS_GIVEN, INTERPOLATED, NEAREST_ASSUMED, NEAREST],
    "flag_meanings": "none_found interpolated nearest_assumed nearest",
}
# What a result holds beside its bands.
LAYERS = (*QUALITY, UNCERTAINTY, SOURCE, SENSOR, EXPORT_KERNEL)
_CORNER = np.s_[:32, :32, :32]  # of a cube without chunks, which is checked before any work


def standardise_axes(image: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """One variable a band on (time, y, x), with a CRS. Band names, directions and values are still the user's."""
    in_degrees = any(str(name).lower().startswith("lat") for name in find_axis_aliases(image))
    dataset = split_bands(rename_axes(image))  # type: ignore[type-var]
    if layers := [name for name in LAYERS if name in dataset.coords and dataset[name].ndim > 1]:
        dataset = dataset.reset_coords(layers)
    return convert_to_utc(centre_coordinates(unwrap_longitudes(assign_crs(dataset, in_degrees=in_degrees))))


def scale_cube(image: xr.Dataset | xr.DataArray, *, rescale: bool = True) -> xr.Dataset:
    """``standardise_axes``, and as reflectance where the cube carries its scale, unless ``rescale`` is off."""
    dataset = standardise_axes(image)
    if not rescale:
        dataset = drop_scaling(dataset)
    elif scalings := find_scalings(dataset):
        dataset = scale_bands(dataset, scalings, trace_history(dataset, scalings), check=False)
    return drop_objects(dataset)


def normalise_cube(image: xr.Dataset | xr.DataArray, *, rescale: bool = True) -> xr.Dataset:
    """``scale_cube``, north up and with each band named by its role."""
    dataset = scale_cube(image, rescale=rescale)
    roles = {name: role for role, name in find_cube_bands(list_images(dataset)).items() if name != role}
    return orient(dataset.rename(roles) if roles else dataset, NORTH_UP)


def prepare_series(image: xr.Dataset | xr.DataArray, bands: Sequence[str]) -> xr.Dataset:
    """A checked time series in reflectance that has ``bands``: in order, one step a day, with markers masked.

    The sensor's other bands stay only if they are reflectance too. Pixels that are 0 or a fill value are left for
    ``find_nodata``, which costs nothing once a task has read them.
    """
    cube = normalise_cube(image)
    if "time" not in cube.dims:
        cube = cube.expand_dims("time")
    check_bands(cube, bands, ("time", "y", "x"))
    others = [role for role in SENTINEL2.all_roles if role in cube and role not in bands]
    cube = cube.drop_vars([role for role in others if not _may_be_reflectance(cube.variables[role])])
    cube = mask_markers(mask_markers(cube, bands), [role for role in others if role in cube])
    if unchunked := [cube.variables[band] for band in bands if cube.variables[band].chunks is None]:
        check_reflectance(np.stack([band[_CORNER].values for band in unchunked], 1))
    return require_dates(convert_binary_mask(cube))


def _may_be_reflectance(band: xr.Variable) -> bool:
    if band.dims != ("time", "y", "x") or band.dtype.kind != "f":
        return False
    return band.chunks is not None or not looks_unscaled(band[_CORNER].values)


def prepare_display_series(cube: xr.Dataset, bands: Sequence[str], white: float | None) -> tuple[xr.Dataset, float]:
    """``prepare_series`` of values divided by ``white``, and that value: by default 255 for bytes, else 1."""
    if white is None:
        white = 255 if all(cube.variables[band].dtype == np.uint8 for band in bands if band in cube) else 1
    if not white > 0:
        raise InputError(f"white={white!r} must be the cube's value of white, such as 255.")
    if white != 1:
        present = [band for band in dict.fromkeys([*bands, *SENTINEL2.all_roles]) if band in cube]
        cube = chunk_by_date(mask_markers(cube, present), present)
        attrs = {"nodata": np.nan} if white <= 255 else {}  # in display values, one band may well be 0
        scaled = {band: cube[band].astype(np.float32) / np.float32(white) for band in present}
        cube = cube.assign({band: values.assign_attrs(attrs) for band, values in scaled.items()})
    return prepare_series(cube, bands), float(white)


def restore_form(result: xr.Dataset, original: Cube, bands: Sequence[str]) -> Cube:
    """``result`` in the form that ``original`` came in, with its band names and its directions."""
    given = standardise_axes(original)
    names = {role: name for role, name in find_cube_bands(list_images(given)).items() if role in bands and role != name}
    result = orient(result.rename(names) if names else result, get_directions(given))
    if isinstance(original, xr.Dataset):
        return result
    own = [names.get(band, band) for band in bands]
    kept = [name for name in list_images(given) if name in own] + [name for name in LAYERS if name in result]
    return match_type(result[kept], original)


def match_type(dataset: xr.Dataset, original: Cube) -> Cube:
    """As a DataArray if ``original`` is one, with the layers as coordinates."""
    if isinstance(original, xr.Dataset):
        return dataset
    names = [name for name in list_images(dataset) if name not in LAYERS]
    if "band" in rename_axes(original).dims:
        array = dataset[names].to_dataarray("band").transpose(..., "band", "y", "x")
        array = array.assign_attrs({key: value for key, value in dataset[names[0]].attrs.items() if key == "nodata"})
    else:
        array = dataset[names[0]].assign_attrs(dataset.attrs)
    array.encoding["grid_mapping"] = "spatial_ref"
    return array.assign_coords({name: dataset[name].variable for name in LAYERS if name in dataset})


def suggest_band_names(dataset: xr.Dataset) -> str:
    """How to give a cube's bands names that are understood."""
    names = list_images(dataset)
    if not all(name.isdigit() for name in names):
        return "Load them, or rename them, as in `cube.rename(infra='nir')`. B04, B4 and Red are understood too."
    example = LEVEL_2A_BANDS if len(names) == len(LEVEL_2A_BANDS) else [*RGBN, *names[len(RGBN) :]][: len(names)]
    return f"Numbers do not tell which is which. Name them in their order, as in `cube.assign_coords(band={example})`."


def check_not_empty(cube: xr.Dataset, dims: Iterable[Hashable], what: str = "cube") -> None:
    if empty := [dim for dim in dims if not cube.sizes[dim]]:
        raise InputError(f"The {what} is empty along {empty}. Check the selection that made it; y usually descends.")


def check_bands(cube: xr.Dataset, bands: Sequence[str], dims: Sequence[str]) -> None:
    """Refuse a cube whose bands are missing, misshapen or plainly not reflectance. Dask arrays are not computed."""
    if missing := [band for band in bands if band not in cube.data_vars]:
        raise InputError(
            f"The cube lacks the band(s) {missing}; it has {list(cube.data_vars)}. {suggest_band_names(cube)}"
        )
    for name in with_scl(bands, cube):
        if set(cube.variables[name].dims) != set(dims):
            raise InputError(
                f"{name!r} has the dimensions {cube[name].dims}, and {tuple(dims)} are needed. "
                "Drop other ones with `isel`, or make one the time axis: `cube.rename(scene='time')`."
            )
    check_not_empty(cube, dims)
    for band in bands:
        if cube.variables[band].dtype.kind != "f":
            raise InputError(f"{band!r} holds unscaled {cube[band].dtype} numbers, not reflectance. {SCALE_REMEDY}")
