"""Decoded blocks of files on the temporary disk, where the threads and processes of a machine share them.

In memory, the blocks that wait for the next row of tasks would grow with the width of the job. Any block may be
deleted at any time, and a disk that cannot be written only costs speed.
"""

import os
import shutil
import tempfile
import threading
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask
import numpy as np
import psutil
from numpy.typing import NDArray

_PREFIX = "cubesr-blocks-"
_MAX_BYTES, _MAX_SHARE = 8 * 2**30, 0.25  # of all cubes together; the share is of the disk's free space
_MAX_AGE_S = 6 * 3600  # this clears what killed processes have left
_SWEEPS = 16  # while a full cache's worth is written
_POLL_S, _MAX_CLAIM_S = 0.005, 300


class BlockCache:
    """Arrays by name, in a private folder that is deleted along with this object. Copies use the same folder."""

    _until_sweep = 0.0  # bytes
    _sweeping = threading.Lock()

    def __init__(self, name: str | None = None) -> None:
        self._name = name or uuid.uuid4().hex
        self._folder = Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir(), _PREFIX + self._name)
        self.is_writable = True  # when it was last tried
        _caches[self._name] = self
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_cache, (self._name,)

    def __contains__(self, name: str) -> bool:
        return os.access(self._folder / name, os.R_OK)

    def load(self, name: str, dtype: np.dtype[Any], start: int, count: int) -> NDArray[Any] | None:
        """``count`` values of the flattened array from ``start`` on, or None if it is not there."""
        try:
            values = np.fromfile(self._folder / name, dtype, count, offset=start * dtype.itemsize)
        except FileNotFoundError:
            return None
        except OSError:
            values = np.empty(0, dtype)
        if len(values) == count:
            return values
        self._remove(name)  # it is damaged
        return None

    def claim(self, name: str) -> bool:
        """Whether the caller is to make this array, as nobody else is at it. It must then ``release`` the name."""
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with (self._folder / f"{name}.claim").open("x") as file:
                file.write(str(os.getpid()))
        except OSError as error:
            return not (isinstance(error, FileExistsError) and self._folder.is_dir())
        return True

    def release(self, name: str) -> None:
        self._remove(f"{name}.claim")

    def _remove(self, file: str) -> None:
        with suppress(OSError):
            (self._folder / file).unlink()

    def wait(self, name: str) -> None:
        """Until the name is released, or its claimant has died."""
        claim = self._folder / f"{name}.claim"
        with suppress(OSError):
            while time.time() - claim.stat().st_mtime < _MAX_CLAIM_S:
                if (owner := claim.read_text()) and not psutil.pid_exists(int(owner)):
                    break
                time.sleep(_POLL_S)
            self.release(name)

    def save(self, name: str, values: NDArray[Any]) -> None:
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(np.ascontiguousarray(values).data)
            partial.replace(self._folder / name)
            self.is_writable = True
        except OSError:
            self.is_writable = False
            self._remove(partial.name)
        with BlockCache._sweeping, suppress(OSError):
            BlockCache._until_sweep -= values.nbytes
            if BlockCache._until_sweep < 0:
                BlockCache._until_sweep = _sweep(self._folder.parent) / _SWEEPS


_caches = weakref.WeakValueDictionary[str, BlockCache]()


def _find_cache(name: str) -> BlockCache:
    """One object a process, since the first to go would delete the folder."""
    return _caches.get(name) or BlockCache(name)


def _sweep(root: Path) -> float:
    """Delete the oldest blocks of all cubes until the rest fit, and return the bytes that they may take."""
    blocks, oldest = [], time.time() - _MAX_AGE_S
    for folder in root.glob(f"{_PREFIX}*"):
        if folder.is_symlink():  # anyone may put one in a shared temporary folder
            continue
        with suppress(OSError):  # another user's
            if folder.stat().st_mtime < oldest:
                shutil.rmtree(folder)
            for entry in list(os.scandir(folder)):
                with suppress(FileNotFoundError):
                    blocks.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    used = sum(size for _, size, _ in blocks)
    room = min(_MAX_BYTES, _MAX_SHARE * (shutil.disk_usage(root).free + used))
    for _, size, path in sorted(blocks):
        if used <= room:
            break
        used -= size
        with suppress(OSError):
            Path(path).unlink()
    return room
