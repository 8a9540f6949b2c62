"""Sentinel-2's scene classification layer (SCL), in the forms that users have it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubesr.errors import InputError
from cubesr.sensors import SENTINEL2

_CLASSES = SENTINEL2.mask
_IS_GROUND = np.isin(np.arange(256), _CLASSES.ground)
_CLOUD_CONTRAST = 0.1  # by which cloud is brighter than ground in blue, in reflectance
_MASK_REMEDY = (
    "Pass it as `mask=`, true where a pixel must not be used, and drop it: `cube.drop_vars('scl')`. Or turn it into "
    f"classes: `cube.assign(scl=xarray.where(cloudy, {_CLASSES.cloud[0]}, {_CLASSES.unclassified}))`."
)


def decode_scl(scl: NDArray[Any]) -> NDArray[np.uint8]:
    """Any window of an SCL as class numbers, with 0 for no-data, also if it was scaled along with the bands."""
    if scl.dtype == np.uint8:
        return scl
    if scl.dtype == bool:
        raise _ambiguous_mask()
    scl = np.where((scl > -0.5) & (scl < 256), scl, 0)
    if scl.any() and scl.max() < 1:
        stored = np.where(scl < 0, scl - SENTINEL2.offset, scl) / SENTINEL2.scale
        classes = np.rint(stored)
        if (odd := (np.abs(stored - classes) > 0.01) | (classes < 0) | (classes > max(_CLASSES.ground))).any():
            raise InputError(f"The SCL holds {scl[odd][0]:g}, which is no class. Is it a probability? {_MASK_REMEDY}")
        scl = classes
    return scl.astype(np.uint8)


def shows_ground(scl: NDArray[Any]) -> NDArray[np.bool_]:
    return _IS_GROUND.take(decode_scl(scl))


def is_binary_mask(scl: NDArray[Any]) -> bool:
    """Whether whole images, or a sample of them where the bands have data, say only yes or no."""
    values = scl[~np.isnan(scl)]
    return bool(values.size and any(((values == 0) | (values == yes)).all() for yes in (1, 255)))


def find_mask_classes(mask: NDArray[Any], blue: NDArray[np.floating]) -> tuple[int, int]:
    """The classes that no and yes stand for in a binary mask. The side that is far brighter in ``blue`` is cloud.

    Both arrays are samples of the same pixels, which have data.
    """
    no, yes = blue[mask == 0], blue[mask > 0]
    if not (no.size and yes.size) or not abs(contrast := np.median(yes) - np.median(no)) > _CLOUD_CONTRAST:
        raise _ambiguous_mask()
    cloud, clear = _CLASSES.cloud[0], _CLASSES.unclassified
    return (clear, cloud) if contrast > 0 else (cloud, clear)


def _ambiguous_mask() -> InputError:
    return InputError(
        f"The SCL is a yes-or-no mask, not classes, and nothing tells whether yes is cloud or clear. {_MASK_REMEDY}"
    )
