"""Remembering what was read, for the tasks that run in one process."""

import threading
from collections.abc import Callable
from typing import Any

import cachetools


def shared_cache(function: Callable[..., Any], size: int) -> Callable[..., Any]:
    """The last ``size`` results, by the first argument. A thread that wants what another is reading waits for it."""
    return cachetools.cached(cachetools.LRUCache(size), lambda key, *_: key, condition=threading.Condition())(function)
