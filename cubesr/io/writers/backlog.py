"""Writes that wait for the disk or the network on threads of their own, while tasks compute what comes next."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


class Backlog:
    """Runs up to ``size`` writes at once. Leaving it waits for them all, and raises the first error.

    With a size of 0, which a copy in another process has, a write runs in its task.
    """

    def __init__(self, size: int) -> None:
        self._pool = ThreadPoolExecutor(size, "cubesr-write") if size else None
        self._room = threading.Semaphore(size)
        self._error: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Backlog, (0,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._pool:
            self._pool.shutdown()
        if self._error and not error:
            raise self._error

    def add(self, write: Callable[..., Any], *arguments: Any) -> Any:
        """Start a write once there is room, unless an earlier one has failed. Only one in a task gives its result."""
        if not self._pool:
            return write(*arguments)
        self._room.acquire()
        if self._error:
            self._room.release()
            raise self._error
        self._pool.submit(write, *arguments).add_done_callback(self._finish)
        return None

    def _finish(self, future: Future[Any]) -> None:
        self._error = self._error or future.exception()
        self._room.release()
