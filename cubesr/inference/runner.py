"""One loaded network a process, and the cores that each task may give it."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache

import dask
import numpy as np
import torch
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from cubesr.models import load
from cubesr.models.foreign import Wrapped
from cubesr.models.registry import Model
from cubesr.nn.hardware import device_named, fast_dtype

_TORCH_THREADS = torch.get_num_threads()
_LOADING = threading.Lock()
_CUDA_TURN = threading.Lock()


@contextmanager
def _cuda_in_full_float32() -> Iterator[None]:
    """cuDNN rounds float32 to 10 bits unless told not to. The switch is global, so tasks take turns."""
    with _CUDA_TURN, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Runner:
    def __init__(self, model: Model, device: str | None, precision: str) -> None:
        self.device, self.model = device_named(device), model
        if isinstance(model, Wrapped):
            self.network = copy.deepcopy(model.module).to(self.device)
        else:
            dtype = fast_dtype(self.device) if precision == "auto" else torch.float32
            self.network = load(model).to(self.device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # A CPU is fastest on what fits its cache; an accelerator wants more at once.
        self.batch = 1 if self.device.type == "cpu" else 4

    @torch.inference_mode()
    def __call__(self, tiles: NDArray[np.float32], with_error: bool) -> NDArray[np.float32]:
        """(tile, revisit, band, y, x) reflectance to (tile, band, Y, X)."""
        spec = self.model.spec
        with _cuda_in_full_float32() if self.device.type == "cuda" else nullcontext():
            frames = torch.from_numpy(tiles).to(self.device).mul_(spec.reflectance_scale)
            if isinstance(self.model, Wrapped):
                output = self.model.call(self.network, frames)
            else:
                output = self.network(frames, with_error=with_error)
        return output.div_(spec.reflectance_scale).cpu().numpy()


_cached = lru_cache(maxsize=4)(Runner)


def runner_for(model: Model, device: str | None, precision: str) -> Runner:
    with _LOADING:
        return _cached(model, device, precision)


def threads_per_task(tasks: int) -> int:
    """An even share of the cores among the tasks that Dask can run at once."""
    alone = threading.current_thread() is threading.main_thread()
    concurrent = 1 if alone else min(tasks, dask.config.get("num_workers", None) or CPU_COUNT)
    return max(1, min(_TORCH_THREADS, CPU_COUNT // concurrent))


@contextmanager
def share_of_cores(tasks: int) -> Iterator[None]:
    torch.set_num_threads(threads_per_task(tasks))
    try:
        yield
    finally:
        torch.set_num_threads(_TORCH_THREADS)
