"""Computing a write, with a progress bar, on whichever scheduler is in use."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from tqdm.dask import TqdmCallback
from zarr.abc.store import Store
from zarr.storage import MemoryStore

from cubesr.errors import InputError


def _client() -> Any:
    """The ``distributed`` client that Dask would use, if any."""
    return getattr(get_scheduler(), "__self__", None)


def check_workers_reach(place: Path | Store) -> None:
    """Workers with a disk or memory of their own would each write a part there, and leave the store empty."""
    if (client := _client()) is None:
        return
    if isinstance(place, MemoryStore):
        raise InputError("Dask workers cannot write into this process's memory. Give a path or a URL.")
    if isinstance(place, Path) and not all(client.run(os.path.isdir, str(place)).values()):
        raise InputError(
            f"Some Dask workers cannot see {place.parent}. Write a Zarr store to a shared disk or to object "
            "storage, or call `.compute()` first if the result fits in memory."
        )


def run(write: Delayed, *, progress: bool) -> None:
    if (client := _client()) is not None:
        import distributed

        future = client.compute(write)
        if progress:
            distributed.progress(future, notebook=False)  # the widget would need displaying, and ipywidgets
        future.result()
        return
    # With a pool of our own, no task is still writing when an error reaches the caller.
    with (
        TqdmCallback(desc="cubesr", unit="task") if progress else nullcontext(),
        ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT) as pool,
    ):
        threaded = get_scheduler() in (None, dask.threaded.get) and not dask.config.get("pool", None)
        write.compute(**{"pool": pool} if threaded else {})
