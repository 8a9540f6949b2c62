"""The pixels behind a cube from ``open_archive``, as Dask arrays or a window at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.windows import Read, origin_in
from cubesr.core.grid import Window, shift_window
from cubesr.io.readers.archive_mosaic import CELL_PX, Mosaics


@dataclass(frozen=True)
class ArchiveReader:
    mosaics: Mosaics
    times: NDArray[np.datetime64]
    token: str
    origin: tuple[int, int, int] = (0, 0, 0)  # of a slice, in (time, y, x)

    def __dask_tokenize__(self) -> object:
        return self.token, self.origin

    def array(self, name: str) -> da.Array:
        height, width = self.mosaics.grid.shape.yx
        bands = da.blockwise(
            self.mosaics.read,
            "tbyx",
            *(da.arange(len(self.times), chunks=1), "t"),
            *(da.arange(height, chunks=CELL_PX), "y"),
            *(da.arange(width, chunks=CELL_PX), "x"),
            align_arrays=False,
            new_axes={"b": len(self.mosaics.bands)},
            name=f"archive-{self.token}",
            meta=np.empty((0, 0, 0, 0), np.float32),
        )
        return bands[:, list(self.mosaics.bands).index(name)]

    def behind(self, cube: xr.Dataset, names: Sequence[str]) -> "ArchiveReader | None":
        if not set(names) <= set(self.mosaics.bands):
            return None
        origin = origin_in(self, self.times, self.mosaics.grid, cube, names)
        return origin and replace(self, origin=origin)

    def open(self, window: Window) -> Read:
        return _Bands(self.mosaics, shift_window(window, *self.origin[1:]), self.origin[0])


@dataclass
class _Bands:
    """A file gives all its bands at once, so those of the last date are kept."""

    mosaics: Mosaics
    window: Window
    first_step: int
    last: tuple[int, NDArray[np.float32]] | None = None

    def __call__(self, name: str, step: int) -> NDArray[Any]:
        if (last := self.last) is None or last[0] != step:
            self.last = last = step, self.mosaics.window(step + self.first_step, self.window)
        return last[1][list(self.mosaics.bands).index(name)]
