"""Splitting a cube into one variable a band, each with its name and its attributes."""

import re
from collections.abc import Container, Hashable, Mapping
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import xxhash
from numpy.typing import NDArray

from cubesr.core.bands import split_band_name
from cubesr.core.grid import split_axis
from cubesr.core.nodata import MARKER_ATTRS
from cubesr.errors import InputError
from cubesr.sensors import RGB

CHUNK_PX = 1024
_BAND_ATTRS = ("scale_factor", "add_offset", *MARKER_ATTRS)
# rioxarray's attributes where they differ by band.
_LISTED_ATTRS = {"scales": "scale_factor", "offsets": "add_offset"}
RASTER_BANDS = "raster:bands"
STACKSTAC_ATTR = "spec"  # an attribute that only its cubes have
_DAY = re.compile(r"(?<!\d)((?:19|20)\d\d)_?(0[1-9]|1[0-2])_?(0[1-9]|[12]\d|3[01])(?!\d)")


def list_images(dataset: xr.Dataset) -> list[str]:
    """The data variables that lie on the grid."""
    return [str(name) for name in dataset.data_vars if {"y", "x"} <= set(dataset.variables[name].dims)]


def drop_attrs(attrs: Mapping[Any, Any], keys: Container[str]) -> dict[Any, Any]:
    return {key: value for key, value in attrs.items() if key not in keys}


def chunk_by_date(dataset: xr.Dataset, names: list[str]) -> xr.Dataset:
    """With these variables in Dask, one date a chunk. Nothing is computed, loaded or copied."""
    chunked = {}
    for name in names:
        variable = dataset.variables[name]
        steps = {dim: CHUNK_PX if dim in ("y", "x") else 1 for dim in variable.dims}
        if variable.chunks is not None:
            dates = {variable.get_axis_num("time"): 1} if "time" in steps else {}
            chunked[name] = variable.copy(deep=False, data=variable.data.rechunk(dates, method="tasks"))
        elif is_in_memory(variable) and variable.size:
            chunked[name] = variable.copy(deep=False, data=_chunk_views(variable.values, list(steps.values())))
        else:
            chunked[name] = dataset[name].chunk(steps).variable
    return dataset.assign(chunked)


def is_in_memory(variable: xr.Variable) -> bool:
    """A variable without chunks may still be on disk. xarray has no public way to tell."""
    return bool(variable._in_memory)


def _chunk_views(values: NDArray[Any], steps: list[int]) -> Any:
    """As ``dask.array.from_array``, which copies the whole array. Named by content, so a write can be resumed."""
    cuts = [split_axis(size, step) for size, step in zip(values.shape, steps, strict=True)]
    views = dict(zip(np.ndindex(*map(len, cuts)), (values[window] for window in product(*cuts)), strict=True))
    digest = xxhash.xxh3_128(repr((values.shape, values.dtype, steps)).encode())
    for view in views.values():
        digest.update(view.tobytes())
    name, chunks = f"array-{digest.hexdigest()}", [[span.stop - span.start for span in axis] for axis in cuts]
    return da.Array({(name, *index): view for index, view in views.items()}, name, chunks, dtype=values.dtype)


def split_bands(image: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """One variable a band, under the user's names, with y and x last."""
    if isinstance(image, xr.DataArray):
        dataset = _split_array(image)
    elif "band" not in image.dims:
        dataset = image
    else:
        dataset = _split_stacked(image)
    if numbered := [name for name in dataset.data_vars if re.fullmatch(r"[Bb]and_?\d+", str(name))]:
        described = {name: str(dataset[name].attrs.get("long_name", name)) for name in numbered}
        dataset = dataset.rename(described) if len(set(described.values())) == len(described) else dataset
    if turned := [name for name in list_images(dataset) if dataset.variables[name].dims[-2:] != ("y", "x")]:
        dataset = chunk_by_date(dataset, [name for name in turned if not is_in_memory(dataset.variables[name])])
        dataset = dataset.assign({name: dataset.variables[name].transpose(..., "y", "x") for name in turned})
    return dataset if "time" in dataset.dims else _stack_dated_bands(dataset)


def _stack_dated_bands(dataset: xr.Dataset) -> xr.Dataset:
    """Bands named with their dates, as from Earth Engine's ``toBands``, as a series."""
    scenes: dict[tuple[str, str], dict[str, str]] = {}
    for name in list_images(dataset):
        if (part := split_band_name(name)) and (day := _DAY.search(part[1])):
            scenes.setdefault(("-".join(day.groups()), part[1]), {})[part[0]] = name
    if len(scenes) < 2 or len({frozenset(scene) for scene in scenes.values()}) > 1:
        return dataset
    names = [name for scene in scenes.values() for name in scene.values()]
    dataset = chunk_by_date(dataset, names)
    series = {
        role: xr.Variable.concat([dataset.variables[scene[role]] for scene in scenes.values()], "time")
        for role in next(iter(scenes.values()))
    }
    times = np.array([day for day, _ in scenes], "M8[ns]")
    return dataset.drop_vars(names).drop_vars("time", errors="ignore").assign(series).assign_coords(time=times)


def _split_stacked(dataset: xr.Dataset) -> xr.Dataset:
    """A saved DataArray, files of one band each, or what is left of the dimension after ``to_dataset``."""
    stacked = [name for name in list_images(dataset) if "band" in dataset[name].dims]
    if stacked and dataset.sizes["band"] == 1 and "band_data" not in stacked:
        return dataset.isel(band=0, drop=True)
    if len(stacked) > 1:
        return dataset
    if stacked:
        bands = _split_array(dataset[stacked[0]])
        rest = dataset.drop_dims("band")
        return rest.assign({name: bands.variables[name] for name in bands.data_vars}).assign_attrs(bands.attrs)
    names = list_images(dataset)
    if RASTER_BANDS in dataset.coords and dataset[RASTER_BANDS].shape == (len(names),):
        declared = zip(names, dataset[RASTER_BANDS].values, strict=True)
        dataset = dataset.assign({name: dataset[name].assign_attrs({RASTER_BANDS: value}) for name, value in declared})
    return dataset.drop_dims("band")


def _split_array(array: xr.DataArray) -> xr.Dataset:
    band_attrs = {key: value for key, value in array.attrs.items() if key in _BAND_ATTRS}
    if (band_attrs.get("scale_factor"), band_attrs.get("add_offset")) == (1, 0):  # rioxarray's way to say none
        del band_attrs["scale_factor"], band_attrs["add_offset"]
    attrs = drop_attrs(array.attrs, (*_BAND_ATTRS, *_LISTED_ATTRS, "long_name"))
    if "band" not in array.dims:
        label = array["band"].item() if "band" in array.coords else None
        name = label if isinstance(label, str) else array.name or "value"
        grid_attrs = {key: attrs[key] for key in ("transform", STACKSTAC_ATTR, "epsg") if key in attrs}
        alone = array.drop_vars("band", errors="ignore").drop_attrs(deep=False)
        return alone.assign_attrs(drop_attrs(array.attrs, grid_attrs)).to_dataset(name=name).assign_attrs(grid_attrs)
    names, variables = _get_band_names(array), {}
    for index, name in enumerate(names):
        band = variables[name] = array.variable.isel(band=index)
        band.attrs = band_attrs | {
            ours: of[index] for key, ours in _LISTED_ATTRS.items() if (of := _get_band_attr(array, key))
        }
        band.encoding = {key: array.encoding[key] for key in (*_BAND_ATTRS, "grid_mapping") if key in array.encoding}
        if RASTER_BANDS in array.coords and array[RASTER_BANDS].dims == ("band",):
            band.attrs[RASTER_BANDS] = array[RASTER_BANDS].values[index]
    return array.coords.to_dataset().drop_dims("band", errors="ignore").assign(variables).assign_attrs(attrs)


def _get_band_names(array: xr.DataArray) -> list[str]:
    """Its labels; or for rioxarray's numbers, the descriptions in the file."""
    labels: list[Hashable] = array["band"].values.tolist()
    if array["band"].dtype.kind in "iu":
        colours = list(RGB) if labels == [1, 2, 3] and array.dtype == np.uint8 else labels
        described = _get_band_attr(array, "long_name") or colours
        labels = [name or label for name, label in zip(described, labels, strict=True)]
    names = [label.decode() if isinstance(label, bytes) else str(label) for label in labels]
    if len(set(names)) < len(names):
        raise InputError(
            f"The bands {names} have names that repeat. Name them in their order: `cube.assign_coords(band=[...])`."
        )
    return names


def _get_band_attr(array: xr.DataArray, key: str) -> list[Any] | None:
    """An attribute that lists all of a file's bands, for those that are left of them."""
    given, labels = array.attrs.get(key), array["band"].values
    if not isinstance(given, tuple | list | np.ndarray):
        return None
    if labels.dtype.kind in "iu" and labels.min() >= 1 and labels.max() <= len(given):
        return [given[number - 1] for number in labels]
    if len(given) != len(labels) and key in _LISTED_ATTRS:
        raise InputError(
            f"The attribute {key}={given} does not match the bands {labels.tolist()}. "
            "Open the file with `rioxarray.open_rasterio(path, mask_and_scale=True)`."
        )
    return list(given) if len(given) == len(labels) else None


def drop_objects(dataset: xr.Dataset) -> xr.Dataset:
    """Without the objects that stackstac makes coordinates and attributes of, which nothing can store."""
    if STACKSTAC_ATTR in dataset.attrs and not isinstance(dataset.attrs[STACKSTAC_ATTR], str):
        dataset = dataset.copy()
        del dataset.attrs[STACKSTAC_ATTR]
    held = {name: v for name, v in dataset.coords.variables.items() if v.dtype == object and name not in dataset.dims}
    odd = [name for name, v in held.items() if not all(isinstance(value, str) for value in v.values.flat)]
    return dataset.drop_vars(odd) if odd else dataset
