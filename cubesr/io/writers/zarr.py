"""``to_zarr``: a store whose grid xarray, rioxarray and GDAL all read, and a write that can be resumed."""

import os
import shutil
from dataclasses import asdict, replace
from typing import Any, Literal

import fsspec
import xarray as xr
import zarr
from dask.base import is_dask_collection, tokenize
from fsspec.implementations.local import LocalFileSystem
from tqdm.auto import tqdm
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore

from cubesr.blocks.scheduler import check_workers_reach
from cubesr.core.cube import as_stored
from cubesr.errors import InputError, OutputExistsError
from cubesr.io.writers import layout
from cubesr.io.writers.append import as_series, axes_from, check_belongs, joined_axes, joined_provenance
from cubesr.io.writers.inputs import check_finished
from cubesr.io.writers.journal import Journal
from cubesr.io.writers.staging import check_overwrite, local, scratch_of, staged
from cubesr.io.writers.writer import Job, Writer

Place = str | os.PathLike[str] | Store


def to_zarr(
    image: xr.Dataset | xr.DataArray,
    store: Place,
    *,
    overwrite: bool = False,
    append: bool = False,
    pack: bool = False,
    overviews: bool = False,
    progress: bool = True,
    zarr_format: Literal[2, 3] = 2,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Compute ``image`` into a Zarr store, one array a band, with its CRS and attributes.

    If the same call was interrupted before, only the missing chunks are computed. The attribute
    ``cubesr_complete`` is false until all are there.

    Parameters
    ----------
    image
        Any result of cubesr, or other data with ``y``, ``x`` and a CRS.
    store
        A path, an fsspec URL or a Zarr store.
    overwrite
        Replace a Zarr store that holds something else. Nothing but a Zarr store is ever replaced.
    append
        Add the image's dates to a series, which keeps its own packing, overviews and format, or start one.
        With ``overwrite``, they replace those of an unfinished append.
    pack
        Store the bands as 16-bit integers in steps of 0.0001, from -0.2 to 6.35. xarray unpacks them.
    overviews
        Add the bands at half, a quarter and so on of the size, as the groups ``overviews/2`` and so on.
    progress
        Show a progress bar.
    zarr_format
        2 opens in every GDAL; 3 needs a recent one.
    storage_options
        Passed to fsspec for a URL.
    """
    if zarr_format not in (2, 3):
        raise InputError(f"zarr_format={zarr_format!r} is unknown. Use 2 or 3.")
    check_finished(image)
    dataset = as_stored(image)
    if overviews and not layout.bands_of(dataset):
        raise InputError("overviews are means of float bands, and this has none. Leave them out, or use to_cog.")
    dataset = layout.prepared(as_series(dataset) if append else dataset, pack=pack)
    token = tokenize(dataset, pack, overviews, zarr_format, layout.FORMAT_VERSION)
    job, target = Job(token, pack, overviews, zarr_format), _as_store(store, storage_options)
    if is_dask_collection(dataset):
        check_workers_reach(target)
    name = getattr(target, "root", "The store")
    journal = Journal(target)
    contents, pending = journal.others(), journal.job()
    is_zarr = bool({".zgroup", "zarr.json"} & set(contents))

    if pending and pending["token"] == token:
        _finish(dataset, target, pending, progress)
    elif is_zarr and not pending and (append or not overwrite) and _attributes(target).get(layout.JOB) == token:
        journal.end()
        if progress:
            tqdm.write(f"{name} holds this result already. Pass overwrite=True to compute it again.")
    elif pending and not overwrite:
        raise OutputExistsError(
            f"{name} is unfinished, and was begun with other inputs, weights or options. Run that call again to "
            "finish it, choose another place, or pass overwrite=True (--overwrite) to start afresh."
        )
    elif append and (pending["first_step"] if pending else is_zarr):
        _append(dataset, target, job, pending, progress)
    else:
        check_overwrite(name, overwrite, taken=bool(contents), replaceable=is_zarr or bool(pending))
        _start(dataset, target, job, bool(contents), progress)


def _as_store(place: Place, storage_options: dict[str, Any] | None) -> Store:
    if isinstance(place, str) and "://" in place:
        try:
            filesystem, path = fsspec.url_to_fs(place, **storage_options or {})
        except ImportError as error:
            raise InputError(f"A package is missing for {place.partition(':')[0]}:// addresses: {error}") from None
        if not isinstance(filesystem, LocalFileSystem):
            # Workers write behind the back of any cached listing.
            return FsspecStore.from_url(place, {"use_listings_cache": False} | (storage_options or {}))
        place = path
    if isinstance(place, Store) and not isinstance(place, LocalStore):
        if place.read_only or not place.supports_deletes:
            raise InputError(f"This {type(place).__name__} does not let its contents change. Write a folder or a URL.")
        return place
    root = local(place.root if isinstance(place, LocalStore) else place)
    check_overwrite(root, False, taken=root.is_file(), replaceable=False)
    return LocalStore(root)


def _attributes(store: Store) -> dict[str, Any]:
    try:
        return zarr.open_group(store, mode="r", use_consolidated=False).attrs.asdict()
    except zarr.errors.ContainsArrayError:
        return {}


def _finish(dataset: xr.Dataset, store: Store, entry: dict[str, Any], progress: bool) -> None:
    Writer(dataset, store, Job(**entry), progress).write()


def _start(dataset: xr.Dataset, store: Store, job: Job, replacing: bool, progress: bool) -> None:
    if isinstance(store, LocalStore) and (replacing or (scratch_of(store.root) / "new").exists()):
        with staged(store.root) as path:
            aside = LocalStore(path)
            journal = Journal(aside)
            pending = journal.job()
            if pending == asdict(job):
                _finish(dataset, aside, pending, progress)
            elif pending or not journal.others() or _attributes(aside).get(layout.JOB) != job.token:
                shutil.rmtree(path, ignore_errors=True)
                _start(dataset, aside, job, False, progress)
            journal.end()
    else:
        Journal(store).begin(asdict(job))
        _finish(dataset, store, asdict(job), progress)


def _append(dataset: xr.Dataset, store: Store, job: Job, abandoned: dict[str, Any] | None, progress: bool) -> None:
    if abandoned:  # it may have stopped while it rewrote the dates, so they are taken from its journal
        kept, axes = {"time": slice(abandoned["first_step"])}, axes_from(abandoned["axes"])
        old = xr.open_zarr(store, drop_variables=list(axes.variables)).isel(kept).merge(axes.isel(kept))
    else:
        old = xr.open_zarr(store)
    check_belongs(dataset, old.transpose(..., "y", "x"))
    job = replace(
        job,
        pack=any("scale_factor" in old[name].encoding for name in layout.bands_of(old)),
        overviews="multiscales" in old.attrs,
        zarr_format=zarr.open_group(store, mode="r").metadata.zarr_format,
        first_step=old.sizes["time"],
        axes=joined_axes(dataset, old),
        attrs=joined_provenance(dataset, old),
    )
    Journal(store).begin(asdict(job))
    _finish(dataset, store, asdict(job), progress)
