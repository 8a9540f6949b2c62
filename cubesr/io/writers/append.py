"""Adding dates to a series: whether they belong in it, and its metadata once they are added."""

import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from cubesr.core.cube import standardise_axes
from cubesr.core.grid import Grid
from cubesr.core.nodata import get_marker
from cubesr.errors import InputError
from cubesr.io.writers.cells import find_common_chunks, find_images
from cubesr.io.writers.layout import encode_small_variable, list_gridded
from cubesr.io.writers.metadata import Metadata, find_changes, is_document, join_path

_SERIES_OPTIONS = ("revisits", "area")  # all dates must share these
_DATE_OPTIONS = ("max_days", "mask")  # recorded for each date, if they differ
_MAX_CELL_VALUES = 2**29


def as_series(dataset: xr.Dataset) -> xr.Dataset:
    """With its dates in order along a ``time`` dimension, even if there is only one."""
    if "time" not in dataset.coords or dataset["time"].dtype.kind != "M":
        raise InputError("append=True adds dates, and this has no time coordinate of dates.")
    if "time" not in dataset.dims:
        time = dataset["time"].variable.compute()
        dataset = dataset.drop_vars("time").assign_coords(time=time).expand_dims("time")
        dated = {name: v for name, v in dataset.coords.variables.items() if name not in (*dataset.dims, "spatial_ref")}
        dataset = dataset.assign_coords({name: v.set_dims(["time", *v.dims]) for name, v in dated.items()})
    days, counts = np.unique(dataset["time"].values.astype("M8[D]"), return_counts=True)
    if np.isnat(days).any() or counts.max() > 1:
        given = np.datetime_as_string(dataset["time"].values, "auto").tolist()
        raise InputError(f"A series has one image a day, and the new dates are {given}. Keep one of each day.")
    if dataset.indexes["time"].is_monotonic_increasing:
        return dataset
    order, options = dataset["time"].values.argsort(), _parse_options(dataset)
    if options:
        options["target"] = np.take(_list_targets(dataset), order).tolist()
    return dataset.isel(time=order).assign_attrs({"cubesr_options": json.dumps(options)} if options else {})


def check_appendable(new: xr.Dataset, series: Metadata) -> None:
    """Refuse dates that do not continue the series."""
    old = series.open_dataset(mask_and_scale=False)
    if not {"time", "y", "x"} <= set(old.indexes) or old["time"].dtype.kind != "M":
        raise InputError(
            f"The store has {list(old.dims)}, and no time dimension of dates over y and x, so nothing can be appended. "
            "Start a series with append=True, or with a list of targets."
        )
    grid, old_grid = Grid.of(new), Grid.of(standardise_axes(old))
    options, old_options = _parse_options(new), _parse_options(old)
    kinds, old_kinds = _describe_variables(new), _describe_variables(old)
    _check_same_images(list_gridded(new), list_gridded(old))
    unlike = sorted({name for name, _ in kinds.items() ^ old_kinds.items()})
    differences = {
        "grid": (grid.shape, grid.crs) != (old_grid.shape, old_grid.crs)
        or not (~grid.transform * old_grid.transform).almost_equals(grid.transform.identity(), 1e-6),
        f"variables {unlike}": unlike,
        "weights": new.attrs.get("model_sha256") != old.attrs.get("model_sha256"),
    } | {name: options.get(name) != old_options.get(name) for name in _SERIES_OPTIONS}
    if differing := [name for name, differs in differences.items() if differs]:
        raise InputError(f"The new dates differ from the store in their {', '.join(differing)}. Use another store.")
    _check_dates(*(dataset["time"].values.astype("M8[D]") for dataset in (new, old)))
    images = find_images(series, "")
    cell = {dim: min(side, old.sizes[dim]) for dim, side in find_common_chunks(images).items()}
    if len(images) * math.prod(cell.values()) > _MAX_CELL_VALUES:
        raise InputError(
            f"The store's chunks can only be written in blocks of {cell}, which is too large. Rewrite it first: "
            "`xr.open_zarr(store).sr.to_zarr(store, overwrite=True)`."
        )
    if (day := old_options.get("geometry")) not in (None, options.get("geometry")):
        warnings.warn(f"The new dates may jitter against the series. Make them with geometry={day!r}.", stacklevel=4)


def _check_same_images(names: list[str], old_names: list[str]) -> None:
    if missing := [name for name in old_names if name not in names]:
        raise InputError(
            f"The new dates lack the store's variables {missing}, so nothing was added. Make them with the same bands "
            "and layers as the series, or use another store."
        )
    if extra := [name for name in names if name not in old_names]:
        raise InputError(
            f"The store lacks the new dates' variables {extra}, so nothing was added. Write them to another store, or "
            f"leave those out, as in `image.drop_vars({extra})`."
        )


def _check_dates(days: np.ndarray, old_days: np.ndarray) -> None:
    if len(repeated := np.intersect1d(days, old_days)):
        raise InputError(f"The store has {repeated.astype(str).tolist()} already. Leave them out.")
    if (old_days > days[0]).any():
        raise InputError(
            f"{days[0]} is before the series ends, on {old_days.max()}. To insert it, write "
            "`xr.concat([xr.open_zarr(store), new], 'time').sortby('time')` to the store with overwrite=True."
        )


def _describe_variables(dataset: xr.Dataset) -> dict[str, tuple[Any, ...]]:
    """What the images and the variables along time must have in common with those of the series."""
    described, images = {}, list_gridded(dataset)
    for name, variable in dataset.variables.items():
        if "time" in variable.dims or name in images:
            kind = {"O": "U", "T": "U", "u": "i"}.get(variable.dtype.kind, variable.dtype.kind)
            kind = "f" if {"scale_factor", "add_offset"} & set(variable.attrs) else kind
            marker = repr(get_marker(dataset, str(name))) if kind == "i" else None
            sizes = frozenset((dim, size) for dim, size in variable.sizes.items() if dim != "time")
            described[str(name)] = "time" in variable.dims, sizes, kind, marker, variable.attrs.get("_Unsigned")
    return described


def lengthen_arrays(series: Metadata, steps: int) -> Metadata:
    """A copy in which the arrays along time have room for ``steps`` dates in all."""
    longer = Metadata(series.files)
    for group in series.groups:
        arrays: Any = longer.open_group(group)
        for name, variable in series.open_dataset(group, decode_cf=False).variables.items():
            if "time" in variable.dims:
                arrays[name].resize([steps if dim == "time" else size for dim, size in variable.sizes.items()])
    return longer


def extend_small_variables(series: Metadata, longer: Metadata, new: Mapping[Any, xr.Variable]) -> list[str]:
    """Add the new dates to the other variables along time. Returns the paths of those that changed their encoding."""
    rewritten, files, zarr_format = [], series.files, series.open_group().metadata.zarr_format
    for group in series.groups:
        dataset = series.open_dataset(group, decode_coords=False)
        for name, variable in dataset.variables.items():
            if "time" in variable.dims and name not in list_gridded(dataset):
                path = join_path(group, str(name))
                old = {key: content for key, content in files.items() if key.startswith(f"{path}/")}
                encoded = _encode_joined(variable, new[name].transpose(*variable.dims), zarr_format)
                joined = {path + key.removeprefix("joined"): content for key, content in encoded.items()}
                longer.update(find_changes(old, joined))
                rewritten += [path] * (_describe_encoding(old) != _describe_encoding(joined))
    return rewritten


def _encode_joined(old: xr.Variable, new: xr.Variable, zarr_format: int) -> dict[str, bytes]:
    """The files of an array "joined" with both sets of values, in the old encoding if that holds them exactly."""
    values = np.concatenate([old.values, new.values], old.get_axis_num("time"))
    kept = xr.Variable(old.dims, values, old.attrs, old.encoding)
    if values.dtype.kind in "OT":  # xarray cannot write text of any length with the codec that it read
        kept = encode_small_variable(kept.astype(object))
    for variable in (kept, encode_small_variable(kept)):
        metadata = Metadata({})
        with warnings.catch_warnings(action="ignore"):  # of values that do not fit
            metadata.add_group(xr.Dataset({"joined": variable}), "", zarr_format)
            if metadata.open_dataset(decode_coords=False).variables["joined"].equals(variable):
                break
    return {key: content for key, content in metadata.files.items() if key.startswith("joined/")}


def _describe_encoding(files: Mapping[str, bytes]) -> dict[str, Any]:
    return {key: json.loads(content) | {"shape": None} for key, content in files.items() if is_document(key)}


def join_provenance(old: xr.Dataset, new: xr.Dataset) -> dict[str, Any]:
    """The attributes of the series that an append changes."""
    attrs, options = {}, _parse_options(old)
    if "source_items" in new.attrs:
        items = (item for dataset in (old, new) for item in json.loads(dataset.attrs.get("source_items", "[]")))
        attrs["source_items"] = json.dumps(list(dict.fromkeys(items)))
    if options:
        options["target"] = _list_targets(old) + _list_targets(new)
        for name in _DATE_OPTIONS:
            if len(set(values := _list_by_date(old, name) + _list_by_date(new, name))) > 1:
                options[name] = values
        attrs["cubesr_options"] = json.dumps(options)
    return attrs


def _parse_options(dataset: xr.Dataset) -> dict[str, Any]:
    return json.loads(dataset.attrs.get("cubesr_options", "{}"))


def _list_by_date(dataset: xr.Dataset, option: str) -> list[Any]:
    value = _parse_options(dataset).get(option)
    return value if isinstance(value, list) else [value] * dataset.sizes["time"]


def _list_targets(dataset: xr.Dataset) -> list[str]:
    """The recorded day or period of each step, or else its date."""
    recorded = [target for target in _list_by_date(dataset, "target") if isinstance(target, str)]
    dates = np.datetime_as_string(dataset["time"].values, "auto").tolist()
    return recorded if len(set(recorded)) == len(dates) else dates
