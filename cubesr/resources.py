"""What a task may use of its machine: a device, a share of the cores, and memory that is already mapped."""

import ctypes
import os
import platform
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import dask
import torch
from dask.system import CPU_COUNT
from filelock import BaseFileLock, FileLock, Timeout

from cubesr.errors import InputError
from cubesr.nn.hardware import parse_device

T = TypeVar("T")

# Two threads on MPS abort the process. On CUDA each thread would plan cuDNN's convolutions anew, for seconds.
_DEVICE_THREAD = ThreadPoolExecutor(1, "cubesr-device")
_CHOOSING = threading.Lock()


def call_on(device: torch.device, function: Callable[..., T], *args: Any) -> T:
    """Call a function that uses ``device``: here for a CPU, else in the one thread that drives accelerators.

    It must take and return only what is on the host, and must not call this function or ``choose_device`` again.
    """
    return function(*args) if device.type == "cpu" else _DEVICE_THREAD.submit(function, *args).result()


def _get_worker() -> Any:
    """The ``distributed`` worker that runs this task, if any."""
    with suppress(KeyError, ValueError):
        return sys.modules["distributed"].get_worker()
    return None


def choose_device(name: str | None) -> torch.device:
    """dask-cuda puts each worker's GPU first. The workers of any other cluster take a machine's GPUs in turn."""
    gpus, worker = torch.cuda.device_count(), _get_worker()
    with _CHOOSING:
        index = None
        if name in (None, "cuda") and gpus > 1 and worker is not None and "dask_cuda" not in sys.modules:
            index = _claim_turn(worker.local_directory)[0] % gpus
        return _try_device(name and str(name), index)


@cache
def _claim_turn(worker_folder: str) -> tuple[int, BaseFileLock]:
    """The lowest number that no other worker of this machine holds. Names may be anything, so a lock decides."""
    for turn in count():
        lock = FileLock(Path(worker_folder).with_name(f"cubesr-{platform.node()}-{turn}.lock"), thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            break
    return turn, lock


@cache
def _try_device(name: str | None, index: int | None) -> torch.device:
    """A GPU is found even if this build of torch has no kernels for it, so one is run."""
    device = _DEVICE_THREAD.submit(parse_device, name if index is None else f"cuda:{index}").result()
    if device.type == "cuda":
        try:
            torch.ones(1, device=device).sum().item()
        except torch.AcceleratorError as error:
            if "no kernel image" not in str(error):
                raise
            problem = f"torch {torch.__version__} has no kernels for this GPU. Install a build for an older CUDA"
            if name is not None:
                raise InputError(f"device={name!r} cannot be used: {problem}, or leave it out.") from None
            warnings.warn(f"Running on the CPU: {problem} to use it.", stacklevel=1)
            return torch.device("cpu")
    return device


def count_task_threads(tasks: int | None) -> int:
    """An even share of the cores among the tasks that Dask can run at once. None stands for very many."""
    if tasks is None or _get_worker() is not None:  # other workers may have the machine's other cores
        return 1
    alone = threading.current_thread() is threading.main_thread()
    concurrent = 1 if alone else min(tasks, dask.config.get("num_workers", None) or CPU_COUNT)
    return max(1, CPU_COUNT // concurrent)


class _MallocOption(NamedTuple):
    number: int  # for mallopt
    variable: str  # of the environment
    busy_bytes: int
    idle_bytes: int  # where glibc's own adaptation settles in a process that frees large arrays


# glibc would hand each layer's tensors back to the kernel, and clearing new pages costs as much as the layer.
_MALLOC_OPTIONS = (
    _MallocOption(-1, "MALLOC_TRIM_THRESHOLD_", 256 * 2**20, 64 * 2**20),
    _MallocOption(-2, "MALLOC_TOP_PAD_", 64 * 2**20, 128 * 2**10),
    _MallocOption(-3, "MALLOC_MMAP_THRESHOLD_", 32 * 2**20, 32 * 2**20),
)
_IDLE_SECONDS = 3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _tune_allocator(*, busy: bool) -> None:
    if _GLIBC is not None:
        for option in _MALLOC_OPTIONS:
            own = os.environ.get(option.variable, "")
            idle = min(int(own), 2**31 - 1) if own.isdigit() else option.idle_bytes
            _GLIBC.mallopt(option.number, option.busy_bytes if busy else idle)
        if not busy:
            _GLIBC.malloc_trim(0)


class _RunningTasks:
    """The first task notes the process's settings and changes them, and the last one puts them back."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running = self._torch_threads = 0
        self._timer: threading.Timer | None = None

    def start(self) -> int:
        """Give the user's limit on torch's threads."""
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            if not self._running:
                # A thread keeps the value that it first saw, so only a new one knows the latest.
                with ThreadPoolExecutor(1) as new_thread:
                    self._torch_threads = new_thread.submit(torch.get_num_threads).result()
                _tune_allocator(busy=True)
            self._running += 1
            return self._torch_threads

    def finish(self) -> None:
        """The allocator waits a moment, or the next task or call would have to map all its pages again."""
        with self._lock:
            torch.set_num_threads(self._torch_threads)
            self._running -= 1
            if not self._running:
                self._timer = threading.Timer(_IDLE_SECONDS, self._restore_allocator)
                self._timer.daemon = True
                self._timer.start()

    def _restore_allocator(self) -> None:
        with self._lock:
            if not self._running:
                _tune_allocator(busy=False)


_TASKS = _RunningTasks()


@contextmanager
def limit_threads(tasks: int | None) -> Iterator[None]:
    """Set torch's threads and the allocator for one of ``tasks`` tasks, and leave no change behind."""
    limit = _TASKS.start()
    try:
        torch.get_num_threads()  # or this thread's first operation would take up another task's value
        torch.set_num_threads(min(limit, count_task_threads(tasks)))
        yield
    finally:
        _TASKS.finish()
