"""``to_zarr``: a store whose grid xarray, rioxarray and GDAL all read, written so that nothing is ever lost."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import xarray as xr
from dask.base import is_dask_collection, tokenize
from tqdm.auto import tqdm
from zarr.storage import FsspecStore

from cubesr.core.cube import check_not_empty, scale_cube
from cubesr.errors import InputError, OutputExistsError
from cubesr.io.writers import append as appending
from cubesr.io.writers import layout
from cubesr.io.writers.cells import find_images, write_images
from cubesr.io.writers.inputs import Inputs
from cubesr.io.writers.metadata import Metadata, is_document, join_path
from cubesr.io.writers.storage import Folder, get_package, open_storage
from cubesr.io.writers.transaction import IcechunkTransaction, Mode, State, Transaction, check_replaceable


def to_zarr(
    image: xr.Dataset | xr.DataArray,
    store: Any,
    *,
    overwrite: bool = False,
    append: bool = False,
    pack: bool = False,
    overviews: bool = False,
    progress: bool = True,
    zarr_format: Literal[2, 3] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Compute an image into a Zarr store, one array a band, with its CRS and attributes.

    What the store held stays whole until the new result is complete. If the same call was interrupted before, only
    the missing chunks are computed. The attribute ``cubesr_complete`` is true only when all are there.

    Parameters
    ----------
    image : xarray.Dataset or xarray.DataArray
        Any result of cubesr, or other data with ``y``, ``x`` and a CRS.
    store : str, path, zarr store, obstore store or icechunk.Session
        A string is a path or an fsspec URL. A session is committed when the write is done.
    overwrite : bool
        Replace a Zarr store that holds something else, even the one that ``image`` is read from. A place that also
        holds other files or groups is never replaced.
    append : bool
        Add later dates to a series, which keeps its own packing, chunks, overviews and format, or start one.
        With ``overwrite``, they replace those of an unfinished append.
    pack : bool
        Store float bands as 16-bit integers in steps of 0.0001, from -0.2 to 6.35. xarray unpacks them.
    overviews : bool
        Add the bands at half, a quarter and so on of the size, as the groups ``overviews/2`` and so on.
    progress : bool
        Show a progress bar.
    zarr_format : {2, 3}, optional
        By default 2, which every GDAL opens, but 3 with ``overviews``, which GDAL attaches only there, and in Icechunk.
    storage_options : dict, optional
        Passed to fsspec for a URL.

    Returns
    -------
    None

    Raises
    ------
    OutputExistsError
        If the place holds something else, or another writer takes it over.
    InputError
        If the image has no valid pixel, comes from an unfinished store, or does not continue the series.

    Examples
    --------
    >>> import cubesr.demo, xarray as xr
    >>> fine = cubesr.demo.make_cube().sr.upscale("bicubic")
    >>> fine.sr.to_zarr("town.zarr", pack=True, progress=False)
    >>> xr.open_zarr("town.zarr").attrs["cubesr_complete"]
    True
    """
    transaction = _open_transaction(store, storage_options)
    zarr_format = _choose_format(zarr_format, overviews, transaction)
    inputs = Inputs(image)
    if recovered := transaction.recover():
        inputs.check_unchanged(transaction.storage)
    inputs.check_finished()
    dataset = scale_cube(image)
    check_not_empty(dataset, dataset.dims, "image")
    if overviews and not layout.list_continuous_bands(dataset):
        raise InputError(
            "overviews are means of bands, and this has only masks or classes. Leave them out, or use to_cog."
        )
    dataset = layout.encode_dataset(appending.as_series(dataset) if append else dataset, pack=pack)
    token = tokenize(dataset, inputs.token, pack, overviews, zarr_format, layout.FORMAT_VERSION)
    if recovered == token:
        return
    write = _Write(dataset, inputs, transaction, token, overwrite, append, pack, overviews, zarr_format, progress)

    # Refusals come before the claim, which would stop a writer that is at work.
    state = State.read(transaction.storage)
    if write.is_stored(state):
        if progress:
            tqdm.write(f"{transaction.storage} holds this result already. Overwrite it to compute it again.")
        return
    if state.job and state.job["token"] != token and not overwrite:
        raise OutputExistsError(
            f"{transaction.storage} has an unfinished write that was begun with other inputs, weights or options. Run "
            "that call again to finish it, choose another place, or pass overwrite=True to give it up."
        )
    mode, series = write.plan(state)
    with transaction.claim(lazy=is_dask_collection(dataset)):
        if (claimed := State.read(transaction.storage)) != state:  # another writer came in between
            transaction.finish_committed()
            claimed = State.read(transaction.storage)
            if write.is_stored(claimed):
                return
            mode, series = write.plan(claimed)
        write.run(claimed, mode, series)


def _open_transaction(place: Any, storage_options: dict[str, Any] | None) -> Transaction:
    is_session = get_package(place) == "icechunk" and hasattr(place, "store")
    place = place.store if is_session else place
    storage = open_storage(place, storage_options)
    if getattr(place, "read_only", False) or not storage.store.supports_deletes:
        remedy = "Open a new writable session" if get_package(place) == "icechunk" else "Write a folder or a URL"
        raise InputError(f"This {type(place).__name__} does not let its contents change. {remedy}.")
    if isinstance(storage.store, FsspecStore) and set("*?[") & set(storage.store.path):
        raise InputError(
            f"The address {storage} has *, ? or [, which fsspec takes for a pattern when it deletes. Choose another "
            "name, and pass any token in storage_options."
        )
    if isinstance(storage, Folder) and storage.root.is_file():
        raise OutputExistsError(f"{storage} is a file, and a store is a folder. Choose another place.")
    return IcechunkTransaction(place.session) if get_package(place) == "icechunk" else Transaction(storage)


def _choose_format(given: int | None, overviews: bool, transaction: Transaction) -> Any:
    possible = [3] if isinstance(transaction, IcechunkTransaction) else [3, 2] if overviews else [2, 3]
    if given not in (None, *possible):
        raise InputError(f"zarr_format={given!r} is not possible in this store. Use one of {sorted(possible)}.")
    return given or possible[0]


@dataclass(frozen=True)
class _Write:
    """One call of ``to_zarr``. ``token`` identifies its pixels and options."""

    dataset: xr.Dataset
    inputs: Inputs
    transaction: Transaction
    token: str
    overwrite: bool
    append: bool
    pack: bool
    overviews: bool
    zarr_format: int
    progress: bool

    def is_stored(self, state: State) -> bool:
        """Whether the store's last write was this one, and need not be repeated."""
        is_same = state.is_finished and (state.attrs or {}).get(layout.JOB) == self.token
        return is_same and self.inputs.are_listed and (self.append or not self.overwrite)

    def plan(self, state: State) -> tuple[Mode, Metadata]:
        """How to write, and the series that is appended to, if any. Raises if the place must not be written."""
        storage = self.transaction.storage
        if self.append and state.is_finished:
            series = Metadata.read(storage)
            appending.check_appendable(self.dataset, series)
            return "append", series
        is_unfinished_start = state.job.get("mode") == "create"
        if not (state.names or state.job) or (is_unfinished_start and state.job["token"] == self.token):
            return "create", Metadata({})
        check_replaceable(storage, state)
        if self.append and "mode" not in state.job:
            raise OutputExistsError(
                f"{storage} is unfinished, and may hold dates that would be lost. Finish it with the release that "
                "began it, or replace it with overwrite=True and without append."
            )
        if not self.overwrite:
            raise OutputExistsError(f"{storage} exists. Choose another place, or pass overwrite=True.")
        if isinstance(self.transaction, IcechunkTransaction) and self.inputs.reads_session(self.transaction.session):
            raise InputError("The image is read from the session that it replaces. Read it from a readonly_session.")
        return "replace", Metadata({})

    def run(self, state: State, mode: Mode, series: Metadata) -> None:
        """Write the chunks, check them, and commit."""
        dataset, first_step = self.dataset, 0
        groups = layout.plan_groups(dataset, pack=self.pack, overviews=self.overviews and mode != "append")
        if mode == "append":
            old = series.open_dataset()
            first_step = old.sizes["time"]
            metadata = appending.lengthen_arrays(series, first_step + dataset.sizes["time"])
            metadata.open_group().update_attributes(appending.join_provenance(old, dataset))
        else:
            metadata = Metadata({})
            for group, template in groups.items():
                metadata.add_group(template, group, self.zarr_format)
        metadata.open_group().update_attributes({layout.JOB: self.token})
        job = {"token": self.token, "mode": mode, "series": tokenize(series.files)}
        self.transaction.begin(state, job, series, metadata)

        lazy = {str(name): v for name, v in groups[""].variables.items() if v.chunks is not None}
        computed = self._write_levels(lazy, metadata, first_step)
        rewritten = []
        if mode == "append":
            rewritten = appending.extend_small_variables(series, metadata, {**dataset.variables, **computed})
        else:
            self._check_has_data()
            metadata.set_values(computed)
        self.transaction.commit(metadata, rewritten)

    def _write_levels(self, lazy: dict[str, xr.Variable], metadata: Metadata, first_step: int) -> dict[str, Any]:
        """Write the images, then each overview from the level before. Returns the other lazy variables, computed."""
        computed: dict[str, xr.Variable] = {}
        finer, transaction = None, self.transaction
        for group in metadata.groups:
            images = find_images(metadata, group, transaction.prefix)
            if finer is not None:
                stored = {name: finer[name].read_lazily(transaction.storage.store, first_step) for name in images}
                lazy = {name: layout.halve_image(variable) for name, variable in stored.items()}
            # An append leaves the images without dates as they are.
            undated = [name for name, image in images.items() if first_step and "time" not in image.dims]
            computed |= write_images(
                {name: variable for name, variable in lazy.items() if name not in undated},
                {name: image for name, image in images.items() if name not in undated},
                transaction,
                level=group.rpartition("/")[2] or "1",
                first_step=first_step,
                here=not is_dask_collection(self.dataset),
                label=(group or "cubesr") if self.progress else None,
            )
            finer = images
        return computed

    def _check_has_data(self) -> None:
        """Chunks without a valid pixel are not stored, so an empty result has no chunk of any band."""
        bands, transaction = layout.list_float_bands(self.dataset), self.transaction
        keys = (key for band in bands for key in transaction.storage.list_keys(join_path(transaction.prefix, band)))
        if not bands or not all(map(is_document, keys)):
            return
        transaction.abandon()
        raise InputError(f"The result has no valid pixel, so nothing was stored. {_explain_empty(self.dataset)}")


def _explain_empty(dataset: xr.Dataset) -> str:
    """Why an image may have no valid pixel, and what to do about it."""
    options = json.loads(dataset.attrs.get("cubesr_options", "{}"))
    if "revisits" not in options:
        return "Every band is NaN or its no-data value. Check the area, the dates and any mask that made it."
    return (
        f"The cube has no clear observation within max_days={options.get('max_days')} of "
        f"{options.get('target') or 'the target'}, or no data in the area. Choose another target, raise max_days, "
        "or check the area and any mask."
    )
