"""The stores and files that a lazy image reads, which a writer must know before it trusts the image."""

import gc
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import xarray as xr
import zarr

from cubesr.errors import InputError
from cubesr.io.writers.layout import COMPLETE

# The objects of other packages are not searched: a future or a client leads to everything else in the process.
_GRAPH_PACKAGES = {"cubesr", "dask", "rioxarray", "xarray"}


def find_inputs(image: xr.Dataset | xr.DataArray) -> Iterator[Any]:
    """The Zarr arrays, and the paths of the files opened by xarray, that computing ``image`` would read."""
    waiting: list[Any] = [image]
    seen = set()
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, zarr.Array):
            yield item
        elif isinstance(item, xr.backends.CachingFileManager):
            _, arguments, *_ = item.__getstate__()
            yield from (path for path in arguments[:1] if isinstance(path, str | os.PathLike))
        elif isinstance(item, dict | list | tuple | partial) or _package_of(item) in _GRAPH_PACKAGES:
            waiting += gc.get_referents(item)


def _package_of(item: object) -> str:
    return str(type(item).__module__).partition(".")[0]


def check_finished(image: xr.Dataset | xr.DataArray) -> None:
    """Refuse an image that is read, or computed, from an unfinished store: its holes would pass as no data."""
    variables = image.variables.values() if isinstance(image, xr.Dataset) else []
    arrays = [array for array in find_inputs(image) if isinstance(array, zarr.Array)]
    if any(part.attrs.get(COMPLETE) is False for part in (image, *variables, *arrays)):
        raise InputError(
            f"The image comes from a store that was unfinished when it was opened ({COMPLETE} is false). "
            "Run the call that wrote the store again, then open it anew."
        )
