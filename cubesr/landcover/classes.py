"""Maps of classes: uint8 (y, x), numbered from 0, with their names in the attribute ``classes``."""

import json
from collections.abc import Sequence

import dask.array as da
import numpy as np
import xarray as xr
from affine import Affine

from cubesr.core.cube import as_dataset
from cubesr.core.grid import Grid
from cubesr.errors import InputError

CLASSES = ("buildings", "sealed", "water", "forest", "grassland", "cropland", "bare soil")
UNLABELLED = 255
BLOCK_PX = 2048


def class_map(numbers: da.Array, classes: Sequence[str], grid: Grid) -> xr.DataArray:
    attrs = {"long_name": "land cover", "classes": json.dumps(list(classes)), "nodata": UNLABELLED}
    return grid.label(xr.Dataset({"landcover": (("time", "y", "x")[-numbers.ndim :], numbers, attrs)}))["landcover"]


def classes_of(labels: xr.DataArray) -> list[str]:
    if not isinstance(labels, xr.DataArray) or "classes" not in labels.attrs:
        raise InputError("The labels name no classes. Make them with cubesr.landcover.open_labels(..., like=image).")
    return json.loads(labels.attrs["classes"])


def numbers_on(labels: xr.DataArray, grid: Grid) -> da.Array:
    """A map's pixels, which must lie on ``grid``."""
    dataset = as_dataset(labels.rename("landcover"))
    own = Grid.of(dataset)
    if (
        own.shape != grid.shape
        or own.crs != grid.crs
        or not (~grid.transform * own.transform).almost_equals(Affine.identity(), 1e-4)
    ):
        raise InputError("The labels lie on another grid. Use cubesr.landcover.open_labels(labels, like=image).")
    return da.asarray(dataset["landcover"].fillna(UNLABELLED).transpose("y", "x").data).astype(np.uint8)
