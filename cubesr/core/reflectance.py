"""``to_reflectance``: the one call for cubes whose numbers do not explain themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from cubesr.core.bands import SCL, band_named
from cubesr.core.cube import LAYERS, Cube, in_form_of, standardise_axes
from cubesr.core.metadata import carried_units, spectral_in, units_from_items
from cubesr.core.units import Units, converted
from cubesr.core.values import SCALE_REMEDY
from cubesr.core.variables import images_of, without_objects
from cubesr.errors import InputError


def to_reflectance(
    cube: Cube,
    *,
    scale: float | None = None,
    offset: float | Sequence[float] | xr.DataArray | None = None,
    items: Any = None,
    has_offset: bool | Mapping[str, bool] | None = None,
) -> Cube:
    """A cube's bands as float32 reflectance, with NaN for no data. Lazy.

    With no option, it applies what the cube carries, as every other call does by itself.

    Parameters
    ----------
    scale, offset
        Reflectance is ``value * scale + offset``, of the values as they are now. ``offset`` may hold one number
        a date. By default the scale is 1, and the offset 0 unless the cube carries another for this scale.
    items
        Instead: the STAC items that the cube was loaded from, as by ``odc.stac.load``. Each date takes its own.
    has_offset
        Whether Sentinel-2's stored values carry the +1000, for all items or by item id. It overrides the metadata.

    Returns
    -------
    The cube under its own band names, with the axes ``time``, ``y`` and ``x``, at pixel centres. A stored 0 is
    no data; of 8-bit imagery, only where all bands are 0. The SCL and other layers are left as they are.
    """
    dataset, stated = standardise_axes(cube), scale is not None or offset is not None
    if stated and (items is not None or has_offset is not None):
        raise InputError("Give scale= and offset=, or items= and has_offset=, but not both.")
    if items is not None:
        units = units_from_items(dataset, items, has_offset)
    else:
        units = carried_units(dataset, has_offset) if offset is None and scale != 1 else {}
    judge = bool(units) and (not stated or all(np.isclose(u.scale, scale or 0) for of in units.values() for u in of))
    if not (judge or stated):
        if not (names := spectral_in(dataset)):
            raise InputError(f"None of {images_of(dataset)} is a band of Sentinel-2. Name them, or give scale=.")
        if any(dataset[name].dtype.kind != "f" for name in names):
            raise InputError(f"The cube does not say what its numbers mean. {SCALE_REMEDY}")
    dataset = converted(dataset, units if judge else _stated(dataset, scale, offset), judge=judge, check=True)
    return in_form_of(without_objects(dataset), cube)


def _stated(dataset: xr.Dataset, scale: float | None, offset: Any) -> dict[str, list[Units]]:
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
    names = spectral_in(dataset) or [n for n in images_of(dataset) if band_named(n) != SCL and n not in LAYERS]
    return {name: [Units(scale, each) for each in np.broadcast_to(offsets, steps)] for name in names}
