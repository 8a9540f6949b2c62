"""The threads that download while tasks compute. They only fill caches: a read that misses fetches for itself."""

import heapq
import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from cubesr.blocks.sources import Urgency
from cubesr.io.readers.access import OutageError, count_connections, run_in_background


class _Queue:
    """Runs the most urgent job first, and those of equal urgency in order."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, "cubesr-download")
        self._jobs: list[tuple[Urgency, int, Callable[[], object]]] = []
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def add(self, job: Callable[[], object], urgency: Urgency) -> None:
        with self._lock:
            heapq.heappush(self._jobs, (urgency, next(self._numbers), job))
        with suppress(RuntimeError):  # Python is exiting
            self._pool.submit(self._run_next)

    def _run_next(self) -> None:
        with self._lock:
            if not self._jobs:
                return
            *_, job = heapq.heappop(self._jobs)
        try:
            job()  # any error is met again by the read that needs the file
        except OutageError:  # spare the server
            with self._lock:
                self._jobs.clear()


@cache
def _get_queue(threads: int, _process: int) -> _Queue:
    """A forked process has none of its parent's threads."""
    return _Queue(threads)


def start_download(href: str, job: Callable[[], object], urgency: Urgency) -> None:
    """Run a job that reads ``href`` on one of the threads that its provider allows."""
    _get_queue(count_connections(href), os.getpid()).add(run_in_background(job), urgency)
