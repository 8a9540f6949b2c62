"""Whether new dates belong in a store."""

import json
import warnings
from typing import Any

import numpy as np
import xarray as xr

from cubesr.core.grid import Grid
from cubesr.errors import InputError
from cubesr.io.writers.layout import images_of


def as_series(dataset: xr.Dataset) -> xr.Dataset:
    """One date as a series of one."""
    if "time" not in dataset.coords:
        raise InputError("append=True adds dates, and this has no time coordinate.")
    if "time" in dataset.dims:
        return dataset
    time = dataset["time"].variable.compute()
    series = dataset.drop_vars("time").assign_coords(time=time).expand_dims("time")
    dated = [name for name in series.coords if name not in (*series.dims, "spatial_ref")]
    return series.assign_coords({name: series.variables[name].set_dims(["time", *series[name].dims]) for name in dated})


def check_belongs(new: xr.Dataset, old: xr.Dataset) -> None:
    if "time" not in old.dims:
        raise InputError(
            "The store holds one image with no time dimension, so nothing can be appended. "
            "Start a series with append=True, or with a list of targets."
        )
    grids = Grid.of(new), Grid.of(old)
    differences = {
        "grid": (grids[0].shape, grids[0].crs) != (grids[1].shape, grids[1].crs)
        or not (~grids[0].transform * grids[1].transform).almost_equals(grids[0].transform.identity(), 1e-6),
        "variables": _shapes(new) != _shapes(old),
        "weights": new.attrs.get("model_sha256") != old.attrs.get("model_sha256"),
    }
    options = [json.loads(dataset.attrs.get("cubesr_options", "{}")) for dataset in (new, old)]
    differences |= {name: options[0].get(name) != options[1].get(name) for name in ("revisits", "area")}
    if differing := [name for name, differs in differences.items() if differs]:
        raise InputError(f"The new dates differ from the store in their {', '.join(differing)}. Use another store.")
    if len(twice := np.intersect1d(new["time"].values, old["time"].values)):
        raise InputError(f"The store has {np.datetime_as_string(twice, 'auto').tolist()} already. Leave them out.")
    if (day := options[1].get("geometry")) not in (None, options[0].get("geometry")):
        warnings.warn(f"The new dates may jitter against the series. Make them with geometry={day!r}.", stacklevel=4)


def _shapes(dataset: xr.Dataset) -> dict[Any, Any]:
    return {
        name: (
            [dim if dim == "time" else (dim, size) for dim, size in v.sizes.items()],
            v.dtype.kind in "OTU" or v.dtype.kind,
        )
        for name, v in dataset.variables.items()
        if "time" in v.dims or name in images_of(dataset)
    }


def joined_axes(new: xr.Dataset, old: xr.Dataset) -> dict[str, Any]:
    """The small variables along time of the longer store, as JSON for its journal."""
    axes = {}
    for name, variable in old.variables.items():
        if "time" in variable.dims and name not in images_of(old):
            values = np.concatenate([variable.values, new.variables[name].values], variable.get_axis_num("time"))
            values = np.array(values.tolist()) if values.dtype.kind in "OT" else values
            plain = values.astype(str) if values.dtype.kind in "mM" else values
            axes[str(name)] = variable.dims, plain.tolist(), values.dtype.str, variable.attrs, name in old.coords
    return axes


def axes_from(axes: dict[str, Any]) -> xr.Dataset:
    variables = {name: (dims, np.array(values, dtype), attrs) for name, (dims, values, dtype, attrs, _) in axes.items()}
    return xr.Dataset(variables).set_coords([name for name, (*_, is_coordinate) in axes.items() if is_coordinate])


def joined_provenance(new: xr.Dataset, old: xr.Dataset) -> dict[str, Any]:
    """The store's attributes that an append changes."""
    attrs = {}
    if "source_items" in new.attrs:
        items = (item for dataset in (old, new) for item in json.loads(dataset.attrs.get("source_items", "[]")))
        attrs["source_items"] = json.dumps(list(dict.fromkeys(items)))
    if "cubesr_options" in old.attrs:
        dates = np.datetime_as_string(np.concatenate([old["time"].values, new["time"].values]), "auto").tolist()
        attrs["cubesr_options"] = json.dumps(json.loads(old.attrs["cubesr_options"]) | {"target": dates})
    return attrs
