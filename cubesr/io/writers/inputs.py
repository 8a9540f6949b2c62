"""The stores and files that a lazy image reads, which a writer must know before it trusts the image."""

import gc
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import xarray as xr
import zarr
from dask.base import tokenize

from cubesr.core.provenance import COMPLETE
from cubesr.errors import InputError
from cubesr.io.writers.metadata import read_root_attrs
from cubesr.io.writers.storage import describe_file, get_package, open_storage

# The objects of other packages are not searched: a future or a client leads to everything else in the process.
_GRAPH_PACKAGES = {"cubesr", "dask", "rioxarray", "xarray"}
_MAX_LISTED_CHUNKS = 20_000  # of one array. A job may read a small part of a continent's store.


class Inputs:
    """What computing an image would read, and the state that it is in now.

    ``token`` changes when an input is edited in place, which the names of Dask's arrays do not. Unless ``are_listed``,
    some edits go unnoticed.
    """

    def __init__(self, image: xr.Dataset | xr.DataArray) -> None:
        self._image = image
        sources = list(_find_sources(image))
        self._arrays = [source for source in sources if isinstance(source, zarr.Array)]
        self._stores: list[Any] = list({id(array.store): array.store for array in self._arrays}.values())
        self._root_attrs = list(map(_try_root_attrs, self._stores))
        states = list(map(_describe_source, sources))
        self.are_listed = None not in states
        self.token = tokenize(sorted(set(map(tokenize, [*states, *self._root_attrs]))))

    def check_finished(self) -> None:
        """Refuse an image that is read, or computed, from an unfinished store: its holes would pass as no data."""
        image = self._image
        variables = (image.variables if isinstance(image, xr.Dataset) else image.coords.variables).values()
        marks = [*self._root_attrs, *(part.attrs for part in (image, *variables, *self._arrays))]
        if any(attrs.get(COMPLETE) is False for attrs in marks):
            raise InputError(
                f"The image comes from a store that was unfinished when it was opened ({COMPLETE} is false). "
                "Run the call that wrote the store again, then open it anew."
            )

    def check_unchanged(self, place: object) -> None:
        """Refuse an image whose input was replaced when an interrupted write to ``place`` was finished."""
        if Inputs(self._image).token != self.token:
            raise InputError(
                f"An interrupted write to {place} was finished just now, and the image is read from there. If this "
                "call was that write, nothing is left to do. Otherwise open the image anew."
            )

    def reads_session(self, session: Any) -> bool:
        """Whether the image is read from this Icechunk session, and so would see its changes."""
        return any(get_package(store) == "icechunk" and store.session == session for store in self._stores)


def _find_sources(image: xr.Dataset | xr.DataArray) -> Iterator[Any]:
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
        elif isinstance(item, dict | list | tuple | partial) or get_package(item) in _GRAPH_PACKAGES:
            waiting += gc.get_referents(item)


def _try_root_attrs(store: Any) -> dict[str, Any]:
    with suppress(Exception):  # public buckets and web servers refuse a missing key, each client with its own error
        return read_root_attrs(open_storage(store)) or {}
    return {}


def _describe_source(source: Any) -> Any:
    """Something that changes whenever the source does, or None if there is no such thing to be had."""
    if not isinstance(source, zarr.Array):
        return describe_file(source)
    store: Any = source.store
    if get_package(store) == "icechunk":
        return uuid.uuid4() if store.session.has_uncommitted_changes else store.session.snapshot_id
    if isinstance(store, zarr.storage.ZipStore):
        return describe_file(store.path)
    return open_storage(store).describe_files(source.path) if source.nchunks <= _MAX_LISTED_CHUNKS else None
