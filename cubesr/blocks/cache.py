"""Remembering what was read, for the tasks that run in one process."""

import math
import threading
from collections.abc import Callable, Hashable
from typing import Any

import cachetools
from dask.sizeof import sizeof

# Bytes of whole chunks that are cached for each of up to four threads, so that neighbouring windows share them.
_CHUNK_BYTES, _MAX_THREADS = 512 * 2**20, 4
# Small results are kept apart, since one such as a mean may have taken a pass over the whole cube.
_SMALL_BYTES, _ALL_SMALL_BYTES = 2**16, 2**26


def make_shared_cache(
    function: Callable[..., Any], size: float, size_of: Callable[[Any], float] | None = None
) -> Callable[..., Any]:
    """The last ``size`` results, by the first argument. A thread that wants what another is reading waits for it."""
    kept = cachetools.LRUCache[Hashable, Any](size, size_of)
    return cachetools.cached(kept, lambda key, *_: key, condition=threading.Condition())(function)


class ChunkCache:
    """The results of Dask tasks that were run inside other tasks, by key. A copy in another process starts empty."""

    def __init__(self) -> None:
        self._small = cachetools.LRUCache[Hashable, Any](_ALL_SMALL_BYTES, sizeof)
        self._large = cachetools.LRUCache[Hashable, Any](math.inf, sizeof)
        self._running: set[Hashable] = set()
        self._threads: set[int] = set()
        self._changed = threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, ()

    def get(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: key not in self._running)
            for kept in (self._small, self._large):
                if key in kept:
                    return kept[key]
            self._running.add(key)
            self._threads.add(threading.get_ident())
        try:
            value = compute()
            with self._changed:
                (self._small if sizeof(value) <= _SMALL_BYTES else self._large)[key] = value
                room = _CHUNK_BYTES * min(len(self._threads), _MAX_THREADS)
                while self._large.currsize > room and len(self._large) > 1:
                    self._large.popitem()
            return value
        finally:
            with self._changed:
                self._running.remove(key)
                self._changed.notify_all()
