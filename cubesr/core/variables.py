"""A user's bands as variables of their own, each with its name and what is declared of it."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from cubesr.errors import InputError
from cubesr.sensors import BANDS

CHUNK_PX = 1024
MARKER_ATTRS = ("_FillValue", "nodata", "missing_value")
_OF_EACH_BAND = ("scale_factor", "add_offset", *MARKER_ATTRS)
# rioxarray's attributes where they differ by band.
_BY_BAND = {"scales": "scale_factor", "offsets": "add_offset"}
DECLARED = "raster:bands"
STACKSTAC = "spec"  # an attribute that only its cubes have


def images_of(dataset: xr.Dataset) -> list[str]:
    """The data variables that lie on the grid."""
    return [str(name) for name in dataset.data_vars if {"y", "x"} <= set(dataset.variables[name].dims)]


def in_chunks(dataset: xr.Dataset, names: list[str]) -> xr.Dataset:
    """With these variables in Dask, so that nothing done to them is computed or loaded."""
    unchunked = {name: dataset[name] for name in names if dataset[name].chunks is None}
    return dataset.assign({name: band.chunk(y=CHUNK_PX, x=CHUNK_PX).variable for name, band in unchunked.items()})


def split(image: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """One variable a band, under the user's names, with y and x last."""
    if isinstance(image, xr.DataArray):
        dataset = _from_array(image)
    elif "band" not in image.dims:
        dataset = image
    else:
        dataset = _from_stacked(image)
    if numbered := [name for name in dataset.data_vars if re.fullmatch(r"[Bb]and_?\d+", str(name))]:
        described = {name: str(dataset[name].attrs.get("long_name", name)) for name in numbered}
        dataset = dataset.rename(described) if len(set(described.values())) == len(described) else dataset
    if turned := [name for name in images_of(dataset) if dataset.variables[name].dims[-2:] != ("y", "x")]:
        dataset = in_chunks(dataset, [name for name in turned if not dataset.variables[name]._in_memory])
        dataset = dataset.assign({name: dataset.variables[name].transpose(..., "y", "x") for name in turned})
    return dataset


def _from_stacked(dataset: xr.Dataset) -> xr.Dataset:
    """A saved DataArray, files of one band each, or what is left of the dimension after ``to_dataset``."""
    stacked = [name for name in images_of(dataset) if "band" in dataset[name].dims]
    if stacked and dataset.sizes["band"] == 1 and "band_data" not in stacked:
        return dataset.isel(band=0, drop=True)
    if len(stacked) > 1:
        return dataset
    if stacked:
        bands = _from_array(dataset[stacked[0]])
        rest = dataset.drop_dims("band")
        return rest.assign({name: bands.variables[name] for name in bands.data_vars}).assign_attrs(bands.attrs)
    names = images_of(dataset)
    if DECLARED in dataset.coords and dataset[DECLARED].shape == (len(names),):
        declared = zip(names, dataset[DECLARED].values, strict=True)
        dataset = dataset.assign({name: dataset[name].assign_attrs({DECLARED: value}) for name, value in declared})
    return dataset.drop_dims("band")


def _from_array(array: xr.DataArray) -> xr.Dataset:
    of_bands = {key: value for key, value in array.attrs.items() if key in _OF_EACH_BAND}
    if (of_bands.get("scale_factor"), of_bands.get("add_offset")) == (1, 0):  # rioxarray's way to say none
        del of_bands["scale_factor"], of_bands["add_offset"]
    attrs = {k: value for k, value in array.attrs.items() if k not in (*_OF_EACH_BAND, *_BY_BAND, "long_name")}
    if "band" not in array.dims:
        label = array["band"].item() if "band" in array.coords else None
        name = label if isinstance(label, str) else array.name or "value"
        of_grid = {key: attrs[key] for key in ("transform", STACKSTAC, "epsg") if key in attrs}
        alone = array.drop_vars("band", errors="ignore").drop_attrs(deep=False)
        own = {key: value for key, value in array.attrs.items() if key not in of_grid}
        return alone.assign_attrs(own).to_dataset(name=name).assign_attrs(of_grid)
    names, variables = band_names(array), {}
    for index, name in enumerate(names):
        band = variables[name] = array.variable.isel(band=index)
        band.attrs = of_bands | {ours: of[index] for key, ours in _BY_BAND.items() if (of := _by_band(array, key))}
        band.encoding = {key: array.encoding[key] for key in (*_OF_EACH_BAND, "grid_mapping") if key in array.encoding}
        if DECLARED in array.coords and array[DECLARED].dims == ("band",):
            band.attrs[DECLARED] = array[DECLARED].values[index]
    return array.coords.to_dataset().drop_dims("band", errors="ignore").assign(variables).assign_attrs(attrs)


def band_names(array: xr.DataArray) -> list[str]:
    """Its labels; or for rioxarray's numbers, the descriptions in the file."""
    labels: list[Hashable] = array["band"].values.tolist()
    if array["band"].dtype.kind in "iu":
        colours = list(BANDS[:3]) if labels == [1, 2, 3] and array.dtype == np.uint8 else labels
        described = _by_band(array, "long_name") or colours
        labels = [name or label for name, label in zip(described, labels, strict=True)]
    names = [label.decode() if isinstance(label, bytes) else str(label) for label in labels]
    if len(set(names)) < len(names):
        raise InputError(
            f"The bands {names} are not named apart. Name them in their order: `cube.assign_coords(band=[...])`."
        )
    return names


def _by_band(array: xr.DataArray, key: str) -> list[Any] | None:
    """An attribute that lists all of a file's bands, for those that are left of them."""
    given, labels = array.attrs.get(key), array["band"].values
    if not isinstance(given, tuple | list | np.ndarray):
        return None
    if labels.dtype.kind in "iu" and labels.min() >= 1 and labels.max() <= len(given):
        return [given[number - 1] for number in labels]
    if len(given) != len(labels) and key in _BY_BAND:
        raise InputError(
            f"The attribute {key}={given} is not of the bands {labels.tolist()}. "
            "Open the file with `rioxarray.open_rasterio(path, mask_and_scale=True)`."
        )
    return list(given) if len(given) == len(labels) else None


def without_objects(dataset: xr.Dataset) -> xr.Dataset:
    """Without the objects that stackstac makes coordinates and attributes of, which nothing can store."""
    if STACKSTAC in dataset.attrs and not isinstance(dataset.attrs[STACKSTAC], str):
        dataset = dataset.copy()
        del dataset.attrs[STACKSTAC]
    held = {name: v for name, v in dataset.coords.variables.items() if v.dtype == object and name not in dataset.dims}
    odd = [name for name, v in held.items() if not all(isinstance(value, str) for value in v.values.flat)]
    return dataset.drop_vars(odd) if odd else dataset
