"""``to_zarr``: a store whose grid xarray, rioxarray and GDAL all read."""

import os
import warnings
from pathlib import Path
from typing import Any, Literal

import fsspec
import xarray as xr
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore

from cubesr.cube.conventions import as_dataset
from cubesr.cube.grid import Grid
from cubesr.store.compute import check_workers_reach, run
from cubesr.store.staging import ZARR_MARKS, check_overwrite, staged

FORMAT_VERSION = 1
CHUNK_PX = 1024


def to_zarr(
    image: xr.Dataset | xr.DataArray,
    store: str | os.PathLike[str] | Store,
    *,
    overwrite: bool = False,
    progress: bool = True,
    zarr_format: Literal[2, 3] = 2,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Compute ``image`` into a Zarr store, one array a band, with its CRS and attributes.

    Parameters
    ----------
    image
        Any result of cubesr, or other data with ``y``, ``x`` and a CRS.
    store
        A path, an fsspec URL or a Zarr store. A path appears only once it is complete.
    overwrite
        Replace an existing Zarr store. Nothing else is ever replaced.
    progress
        Show a progress bar.
    zarr_format
        2 opens in every GDAL; 3 needs a recent one.
    storage_options
        Passed to fsspec for a URL.
    """
    dataset = _prepared(as_dataset(image))
    if isinstance(store, str) and "://" in store:
        filesystem, path = fsspec.url_to_fs(store, **storage_options or {})
        local = isinstance(filesystem, LocalFileSystem)
        store = path if local else FsspecStore.from_url(store, storage_options=storage_options)
    if isinstance(store, LocalStore):
        store = store.root
    if isinstance(store, Store):
        check_overwrite("The store", overwrite, taken=not sync(store.is_empty("")), replaceable=_holds_zarr(store))
        if dataset.chunks:
            check_workers_reach(store)
        _write(dataset, store, progress, zarr_format)
    else:
        with staged(store, overwrite=overwrite, store=True) as path:
            if dataset.chunks:
                check_workers_reach(path.parent)
            _write(dataset, path, progress, zarr_format)


def _holds_zarr(store: Store) -> bool:
    return any(sync(store.exists(mark)) for mark in ZARR_MARKS)


def _prepared(dataset: xr.Dataset) -> xr.Dataset:
    """The dataset in even chunks, with no stale encoding, and with its CRS where each reader looks."""
    grid = Grid.of(dataset)
    dataset = grid.label(dataset.drop_encoding()).drop_encoding().assign_attrs(cubesr_format=FORMAT_VERSION)
    for array in dataset.data_vars.values():
        if {"y", "x"} <= set(array.dims):
            # In the attributes, since xarray applies an encoded grid_mapping only with decode_coords="all".
            array.attrs |= {"grid_mapping": "spatial_ref", "_CRS": {"wkt": grid.crs.to_wkt()}}
    dataset = dataset.transpose(..., "y", "x")
    for variable in dataset.variables.values():
        chunks = {
            dim: min(CHUNK_PX, size) if dim in ("y", "x") else 1 if dim == "time" else size
            for dim, size in variable.sizes.items()
        }
        if "y" in variable.dims and "x" in variable.dims:
            variable.encoding["chunks"] = tuple(chunks.values())
        if variable.chunks is not None:
            variable.data = variable.chunk(chunks).data
    return dataset


def _write(dataset: xr.Dataset, store: Path | Store, progress: bool, zarr_format: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        write = dataset.to_zarr(store, mode="w", compute=False, zarr_format=zarr_format)
    run(write, progress=progress)
