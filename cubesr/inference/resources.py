"""What a task may use of its machine: a device, a share of the cores, and memory that is already mapped."""

import ctypes
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import dask
import torch
from dask.system import CPU_COUNT

from cubesr.nn.hardware import device_named

_TORCH_THREADS = torch.get_num_threads()
# The numbers of mallopt's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, and their values in MiB.
_MALLOC_SETTINGS = {-1: 256, -2: 64, -3: 32}


def _worker() -> Any:
    """The ``distributed`` worker that runs this task, if any."""
    with suppress(KeyError, ValueError):
        return sys.modules["distributed"].get_worker()
    return None


def own_device(name: str | None) -> torch.device:
    """dask-cuda numbers its workers and puts each one's GPU first. Workers of a plain cluster take turns."""
    gpus = torch.cuda.device_count()
    if name in (None, "cuda") and gpus > 1 and "dask_cuda" not in sys.modules:
        number = getattr(_worker(), "name", None)
        name = f"cuda:{number % gpus}" if isinstance(number, int) else name
    return device_named(name)


def threads_per_task(tasks: int | None) -> int:
    """An even share of the cores among the tasks that Dask can run at once. None stands for very many."""
    if tasks is None or _worker() is not None:  # other workers may have the machine's other cores
        return 1
    alone = threading.current_thread() is threading.main_thread()
    concurrent = 1 if alone else min(tasks, dask.config.get("num_workers", None) or CPU_COUNT)
    return max(1, min(_TORCH_THREADS, CPU_COUNT // concurrent))


@contextmanager
def share_of_cores(tasks: int | None) -> Iterator[None]:
    _reuse_freed_memory()
    torch.set_num_threads(threads_per_task(tasks))
    try:
        yield
    finally:
        torch.set_num_threads(_TORCH_THREADS)


@cache
def _reuse_freed_memory() -> None:
    """glibc would hand each layer's tensors back to the kernel, and clearing new pages costs as much as the layer."""
    if platform.libc_ver()[0] == "glibc":
        for setting, mebibytes in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, mebibytes * 2**20)
