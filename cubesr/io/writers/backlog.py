"""Writes that wait for the disk or the network on threads of their own, while tasks compute what comes next."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


class Backlog:
    """Runs up to ``size`` writes at once. Leaving it waits for them all, and raises the first error.

    With a size of 0, which a copy in another process has, a write runs in its task.
    """

    def __init__(self, size: int) -> None:
        self._pool = ThreadPoolExecutor(size, "cubesr-write") if size else None
        self._writes = deque[Future[Any]](maxlen=size)  # one drops out only after it has succeeded
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Backlog, (0,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._pool:
            self._pool.shutdown()
        for write in () if error else self._writes:
            write.result()

    def add(self, write: Callable[..., Any], *arguments: Any) -> Any:
        """Start a write once there is room, unless an earlier one has failed. Only one in a task gives its result."""
        if not self._pool:
            return write(*arguments)
        with self._lock:
            if len(self._writes) == self._writes.maxlen:
                self._writes[0].result()
            self._writes.append(self._pool.submit(write, *arguments))
        return None
