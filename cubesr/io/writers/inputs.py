"""The stores and files that a lazy image reads, which a writer must know before it trusts the image."""

import gc
import os
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

import xarray as xr
import zarr
from dask.base import tokenize

from cubesr.errors import InputError
from cubesr.io.writers.layout import COMPLETE
from cubesr.io.writers.storage import describe_file, open_storage, package_of

# The objects of other packages are not searched: a future or a client leads to everything else in the process.
_GRAPH_PACKAGES = {"cubesr", "dask", "rioxarray", "xarray"}


def _find_inputs(image: xr.Dataset | xr.DataArray) -> Iterator[Any]:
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
        elif isinstance(item, dict | list | tuple | partial) or package_of(item) in _GRAPH_PACKAGES:
            waiting += gc.get_referents(item)


def describe_inputs(image: xr.Dataset | xr.DataArray) -> list[str]:
    """Tokens that change when an input is edited in place, which the names of Dask's arrays do not."""
    return sorted({tokenize(_describe_input(source)) for source in _find_inputs(image)})


def _describe_input(source: Any) -> Any:
    if not isinstance(source, zarr.Array):
        return describe_file(source)
    store: Any = source.store
    if package_of(store) == "icechunk":
        return uuid.uuid4() if store.session.has_uncommitted_changes else store.session.snapshot_id
    return open_storage(store).describe_files(source.path)


def reads_session(image: xr.Dataset, store: Any) -> bool:
    """Whether the image is read from the same Icechunk session as ``store``, and so would see its changes."""
    stores: list[Any] = [array.store for array in _find_inputs(image) if isinstance(array, zarr.Array)]
    return any(package_of(other) == "icechunk" and other.session == store.session for other in stores)


def check_finished(image: xr.Dataset | xr.DataArray) -> None:
    """Refuse an image that is read, or computed, from an unfinished store: its holes would pass as no data."""
    variables = image.variables.values() if isinstance(image, xr.Dataset) else []
    arrays = [array for array in _find_inputs(image) if isinstance(array, zarr.Array)]
    if any(part.attrs.get(COMPLETE) is False for part in (image, *variables, *arrays)):
        raise InputError(
            f"The image comes from a store that was unfinished when it was opened ({COMPLETE} is false). "
            "Run the call that wrote the store again, then open it anew."
        )
