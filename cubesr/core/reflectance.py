"""``to_reflectance``: the one call for cubes whose numbers do not explain themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from cubesr.core.bands import SCL, get_band_role
from cubesr.core.cube import LAYERS, Cube, match_type, standardise_axes
from cubesr.core.metadata import Scaling, find_item_scalings, find_scalings, list_spectral_bands, trace_history
from cubesr.core.radiometry import SCALE_REMEDY
from cubesr.core.scaling import scale_bands
from cubesr.core.variables import drop_objects, list_images
from cubesr.errors import InputError


def to_reflectance(
    cube: Cube,
    *,
    scale: float | None = None,
    offset: float | Sequence[float] | xr.DataArray | None = None,
    items: Any = None,
    has_offset: bool | Mapping[str, bool] | None = None,
) -> Cube:
    """Convert a cube's bands to float32 reflectance, with NaN for no-data. Lazy.

    With no option, it applies the scale and offset in the cube's metadata, as every other call does by itself.

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray
        Stored numbers or reflectance, in any form of docs/cubes.md.
    scale : float, optional
        Reflectance is ``value * scale + offset``, of the values as they are now. By default 1.
    offset : float, sequence of float or xarray.DataArray, optional
        In reflectance: one number, or one a date. By default 0, unless the cube carries another for this scale.
    items : iterable of pystac.Item or dict, optional
        In place of ``scale`` and ``offset``: the STAC items that the cube was loaded from, as by ``odc.stac.load``.
    has_offset : bool or dict of str to bool, optional
        Whether Sentinel-2's stored values carry the +1000, for all items or by item id. It overrides the metadata.

    Returns
    -------
    xarray.Dataset or xarray.DataArray
        The cube under its own band names, with the axes ``time``, ``y`` and ``x``, at pixel centres. The SCL and
        other layers are left as they are.

    Raises
    ------
    InputError
        If neither the options nor the metadata give the scale and offset; and, on computing, if the result cannot
        be reflectance.

    Examples
    --------
    >>> import cubesr.demo
    >>> red = cubesr.demo.make_cube().red
    >>> stored = (red * 10_000 + 1000).round().fillna(0).astype("uint16")
    >>> reflectance = cubesr.to_reflectance(stored, scale=1 / 10_000, offset=-0.1)
    >>> bool(abs(reflectance - red).max() < 1e-4)
    True
    """
    dataset, stated = standardise_axes(cube), scale is not None or offset is not None
    if stated and (items is not None or has_offset is not None):
        raise InputError("Give scale= and offset=, or items= and has_offset=, but not both.")
    if items is not None:
        scalings = find_item_scalings(dataset, items, has_offset)
    else:
        scalings = find_scalings(dataset, has_offset) if offset is None and scale != 1 else {}
    scales = [each.scale for steps in scalings.values() for each in steps]
    if scalings and (scale is None or np.allclose(scales, scale)):
        dataset = scale_bands(dataset, scalings, trace_history(dataset, scalings), check=True)
    else:
        if not stated:
            if not (names := list_spectral_bands(dataset)):
                raise InputError(f"None of {list_images(dataset)} is a band of Sentinel-2. Name them, or give scale=.")
            if any(dataset[name].dtype.kind != "f" for name in names):
                raise InputError(f"The cube does not say what its numbers mean. {SCALE_REMEDY}")
        dataset = scale_bands(dataset, _build_scalings(dataset, scale, offset), None, check=True)
    return match_type(drop_objects(dataset), cube)


def _build_scalings(dataset: xr.Dataset, scale: float | None, offset: Any) -> dict[str, list[Scaling]]:
    scale, steps = 1 if scale is None else scale, dataset.sizes.get("time", 1)
    if isinstance(offset, xr.DataArray) and "time" in offset.indexes and "time" in dataset.indexes:
        own = offset.indexes["time"].equals(dataset.indexes["time"])
        offset = offset if own else offset.reindex(time=dataset["time"])
    offsets = np.asarray(0 if offset is None else offset, np.float64)
    if not 0 < scale <= 1:
        raise InputError(f"scale={scale!r} multiplies the values, so it lies between 0 and 1, as 1 / 10000 does.")
    if offsets.shape not in ((), (steps,)) or not (np.abs(offsets) <= 1).all():
        raise InputError(
            f"offset={offsets.tolist()} must be in reflectance, such as -0.1 for values that carry +1000: "
            f"one number, or one for each of the {steps} date(s)."
        )
    names = list_spectral_bands(dataset) or [
        n for n in list_images(dataset) if get_band_role(n) != SCL and n not in LAYERS
    ]
    return {name: [Scaling(scale, each) for each in np.broadcast_to(offsets, steps)] for name in names}
