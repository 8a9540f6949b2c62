"""A user's own mask, brought onto a cube's grid and dates."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.core.axes import rename_axes
from cubesr.errors import InputError
from cubesr.revisits.frames import USER_MASK

MaskLike = xr.DataArray | None
_AXES = ("time", "y", "x")


def label_mask(mask: xr.DataArray | NDArray[Any] | None, cube: xr.Dataset | xr.DataArray) -> MaskLike:
    """A bare array takes the axes of ``cube``, as the user gave it."""
    if mask is None or isinstance(mask, xr.DataArray):
        return mask
    if not hasattr(mask, "dtype"):
        raise InputError(f"mask= must be one boolean array, such as `cube.cloud > 0`, not a {type(mask).__name__}.")
    cube = rename_axes(cube)  # type: ignore[type-var]
    dims = [dim for dim in _AXES if dim in cube.dims][-mask.ndim :] if mask.ndim > 1 else ["time"]
    if mask.shape != tuple(cube.sizes.get(dim) for dim in dims):
        raise InputError(f"The mask's shape {mask.shape} is not the (time, y, x) or (y, x) of {dict(cube.sizes)}.")
    return xr.DataArray(mask, {dim: cube[dim].values for dim in dims if dim in cube.coords}, dims)


def assign_mask(cube: xr.Dataset, mask: MaskLike) -> xr.Dataset:
    """``cube`` with the mask as a (time, y, x) variable. It may leave out axes or dates, and cover more ground."""
    if mask is None:
        return cube
    if mask.dtype.kind not in "biu":
        raise InputError(f"The mask holds {mask.dtype}, and must be true or false. Pass such as `mask > 0.5`.")
    mask = mask.squeeze([dim for dim in mask.dims if dim == "band" and mask.sizes[dim] == 1], drop=True)
    mask = rename_axes(mask) if mask.ndim > 1 else mask
    if other := set(mask.dims) - set(_AXES):
        raise InputError(f"The mask has the dimensions {other} beside {_AXES}. Reduce them, as with `mask.any(...)`.")
    if (crs := mask.rio.crs if mask.ndim > 1 else None) and crs != cube.rio.crs:
        raise InputError(f"The mask is in {crs}, and the cube in {cube.rio.crs}. Use `rio.reproject_match` on it.")
    mask = mask.expand_dims("time") if "time" in mask.coords and "time" not in mask.dims else mask
    mask = mask.astype(bool, copy=False).reset_coords(drop=True)
    for dim in ("y", "x"):
        mask = _match_axis(mask, cube[dim]) if dim in mask.dims else mask
    mask = _match_days(mask, cube["time"]) if "time" in mask.dims else mask
    return cube.assign({USER_MASK: mask.variable.set_dims({dim: cube.sizes[dim] for dim in _AXES})})


def _match_axis(mask: xr.DataArray, axis: xr.DataArray) -> xr.DataArray:
    """Coordinates may run the other way, and be pixel corners as stackstac's are."""
    dim, wanted = axis.name, axis.values
    if dim not in mask.coords:
        raise InputError(f"The mask has no {dim} coordinates. Give it the cube's, or pass its bare `.values`.")
    given, pixel = mask[dim].values, abs(wanted[-1] - wanted[0]) / max(len(wanted) - 1, 1) or np.inf
    if (given[-1] - given[0]) * (wanted[-1] - wanted[0]) < 0:
        mask, given = mask.isel({dim: slice(None, None, -1)}), given[::-1]
    first = 0 if len(given) == len(wanted) else int(np.abs(given - wanted[0]).argmin())
    part = slice(first, first + len(wanted))
    slack = 0.51 if len(given) == len(wanted) else 0.05
    if len(given[part]) != len(wanted) or np.abs(given[part] - wanted).max() > slack * pixel:
        raise InputError(
            f"The mask's {dim} ({given[0]:g} to {given[-1]:g}, {len(given)} px) does not cover the cube's "
            f"({wanted[0]:g} to {wanted[-1]:g}, {len(wanted)} px) with the same pixels. Use `rio.reproject_match`."
        )
    return mask.isel({dim: part})


def _match_days(mask: xr.DataArray, time: xr.DataArray) -> xr.DataArray:
    """Each step of the mask counts for the cube's image of that day. Other images are left unmasked."""
    if mask.sizes["time"] == time.size == 1 and "time" not in mask.coords:
        return mask
    if "time" not in mask.coords or mask["time"].dtype.kind != "M":
        raise InputError("The mask has no dates. Give it some: `mask.assign_coords(time=cube.time)`.")
    given, wanted = mask["time"].values[:, None], time.values
    if np.array_equal(given[:, 0], wanted):
        return mask
    # Passes of one solar day, which the cube has merged, may straddle midnight in UTC.
    matches = (given.astype("M8[D]") == wanted.astype("M8[D]")) | (abs(given - wanted) < np.timedelta64(6, "h"))
    if not matches.any():
        raise InputError(f"None of the mask's dates, from {given.min()} to {given.max()}, is one of the cube's.")
    mask = mask.drop_vars("time")
    return xr.concat([mask.isel(time=np.flatnonzero(steps)).any("time") for steps in matches.T], "time")
