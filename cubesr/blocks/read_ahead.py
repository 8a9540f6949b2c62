"""Telling a task's reader which windows come next, which only the code that schedules a write knows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dask.task_spec import Task

from cubesr.core.grid import Window

Windows = Mapping[str, Sequence[Window]]  # by the name of a cube

_next_windows: ContextVar[Windows] = ContextVar("next_windows")


def make_read_ahead_task(cube: str, window: Window) -> Task:
    """A task that marks ``window`` as downloaded, and gives the windows of the same cube that come next."""
    return Task(None, _get_next_windows, cube, window)


def _get_next_windows(cube: str, _: Window) -> Sequence[Window]:
    return _next_windows.get({}).get(cube, ())


def find_windows(tasks: Mapping[Any, Any]) -> Windows:
    """The windows that these tasks download, also if they have been fused."""
    found, waiting = defaultdict(list), list(tasks.values())
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            waiting += node.values()
        elif isinstance(node, Task) and node.func is _get_next_windows:
            found[node.args[0]].append(node.args[1])
        elif isinstance(node, Task):
            waiting += node.args
    return dict(found)


@contextmanager
def read_ahead(windows: Windows) -> Iterator[None]:
    """Readers that are made meanwhile in this thread also download for ``windows``."""
    previous = _next_windows.set(windows)
    try:
        yield
    finally:
        _next_windows.reset(previous)
