"""One write to one store, in steps that can each be killed and done again."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import xarray as xr
import zarr
from dask.base import is_dask_collection
from dask.highlevelgraph import HighLevelGraph
from zarr.abc.store import Store
from zarr.core.sync import sync
from zarr.storage import LocalStore

from cubesr.blocks.scheduler import run
from cubesr.core.grid import Grid
from cubesr.io.writers import layout
from cubesr.io.writers.append import axes_from
from cubesr.io.writers.cells import plan_cells
from cubesr.io.writers.journal import Journal
from cubesr.io.writers.layout import COMPLETE, JOB, images_of

_METADATA = (".zgroup", ".zattrs", ".zmetadata", ".zarray", "zarr.json")


@dataclass(frozen=True)
class Job:
    """All that decides what a store holds. The journal keeps it, to recognise the same write."""

    token: str
    pack: bool
    overviews: bool
    zarr_format: int
    first_step: int = 0  # how many dates an append leaves as they are
    attrs: dict[str, Any] = field(default_factory=dict)  # what an append changes of the root's
    axes: dict[str, Any] = field(default_factory=dict)  # the small variables along time, after an append


class Writer:
    def __init__(self, dataset: xr.Dataset, store: Store, job: Job, progress: bool) -> None:
        self.dataset, self.store, self.job, self.progress = dataset, store, job, progress
        self.journal, self.in_memory = Journal(store), not is_dask_collection(dataset)

    def write(self) -> None:
        """The journal must hold the job."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            warnings.filterwarnings("ignore", "Object at .* is not recognized")
            self._write_group(self.dataset, "")
            grid, finer = Grid.of(self.dataset), ""
            for group, level in layout.overview_groups(grid).items() if self.job.overviews else []:
                source = self._open(finer).isel(time=slice(self.job.first_step, None), missing_dims="ignore")
                self._write_group(layout.prepared(layout.halved(source, level), pack=self.job.pack), group)
                finer = group
            self._sweep()
            levels = layout.multiscales(grid) if finer else {}
            self._publish({COMPLETE: True, JOB: self.job.token} | self.job.attrs | levels)
        self.journal.end()

    def _open(self, group: str) -> xr.Dataset:
        return xr.open_zarr(self.store, group=group or None, consolidated=False)  # type: ignore[no-any-return]

    def _group(self, group: str) -> zarr.Group:
        return zarr.open_group(self.store, path=group, mode="r+", use_consolidated=False)

    def _store(self, dataset: xr.Dataset, group: str, **options: Any) -> None:
        options = {"mode": "a", "consolidated": False, "zarr_format": self.job.zarr_format, **options}
        dataset.to_zarr(self.store, group=group or None, **options)

    def _sweep(self) -> None:
        """Delete the files that were being written when a process died."""
        for scrap in list(self.store.root.rglob("*.partial")) if isinstance(self.store, LocalStore) else []:
            scrap.unlink()

    def _remove(self, name: str) -> None:
        sync(self.store.delete(name) if name in _METADATA else self.store.delete_dir(name))

    def _publish(self, attrs: dict[str, Any]) -> None:
        self._group("").update_attributes(attrs)
        zarr.consolidate_metadata(self.store)

    def _write_group(self, dataset: xr.Dataset, group: str) -> None:
        dataset, images = dataset.copy(), images_of(dataset)
        for name in images:
            if dataset.variables[name].chunks is None:
                variable = dataset.variables[name]
                variable.data = da.from_array(variable.data, variable.encoding["chunks"], name=False)
        ready = f"ready-{group.rpartition('/')[2]}"
        if ready not in self.journal.done():
            (self._lengthen if self.job.first_step else self._create)(dataset, group)
            self._publish({COMPLETE: False})
            self.journal.record(ready)

        graph, cells = plan_cells(dataset, self._group(group), self.job.first_step, self.journal)
        # A date that is chosen on the fly, and the like, come from the same computation as the images.
        small = {name: v for name, v in dataset.variables.items() if name not in images and v.chunks is not None}
        arrays = [variable.data.rechunk(-1) for variable in small.values()] if not self.job.first_step else []
        keys = [(array.name, *[0] * array.ndim) for array in arrays]
        graph = HighLevelGraph.merge(graph, *(array.dask for array in arrays))
        label = (group or "cubesr") if self.progress else None
        values = run(graph, [*keys, *cells], here=self.in_memory, label=label)
        if keys:
            known = {name: (v.dims, values[key]) for (name, v), key in zip(small.items(), keys, strict=True)}
            self._store(xr.Dataset(known), group, mode="r+")

    def _create(self, dataset: xr.Dataset, group: str) -> None:
        """The metadata and the coordinates. Whatever was there before goes."""
        self._sweep()
        for name in [group] if group else self.journal.others():
            self._remove(name)
        template = dataset.assign_attrs({} if group else {COMPLETE: False}).copy()
        for variable in template.variables.values():
            if variable.chunks is not None:
                variable.data = da.zeros(variable.shape, dtype=variable.dtype, chunks=-1)
                if self.job.zarr_format == 3 and "_FillValue" in variable.encoding:
                    variable.encoding["fill_value"] = variable.encoding["_FillValue"]
        self._store(template, group, compute=False)

    def _lengthen(self, dataset: xr.Dataset, group: str) -> None:
        """The small variables along time are written anew, since new dates may not fit their old encoding."""
        self._publish({COMPLETE: False})
        axes, arrays = axes_from(self.job.axes), self._group(group)
        for name in images_of(dataset):
            array, dims = arrays[name], dataset[name].dims
            assert isinstance(array, zarr.Array)
            for steps in (self.job.first_step, axes.sizes["time"]) if "time" in dims else ():
                array.resize([steps if dim == "time" else size for dim, size in zip(dims, array.shape, strict=True)])
        axes = axes.drop_vars([name for name in axes.variables if name not in dataset.variables])
        for name in map(str, axes.variables):
            self._remove(f"{group}/{name}".lstrip("/"))
        self._store(axes.assign_attrs(arrays.attrs.asdict()), group)
