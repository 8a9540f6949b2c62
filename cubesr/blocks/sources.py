"""Lazy arrays over a source that can read any window of any date."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike, NDArray

from cubesr.core.grid import Window


class Urgency(IntEnum):
    """When pixels will be read."""

    NOW = 0
    THIS_TASK = 1
    NEXT_TASK = 2


class WindowSource(Protocol):
    """Pixels on one grid. It must be thread-safe and picklable, and a pixel must not depend on the window."""

    @property
    def is_remote(self) -> bool:
        """Whether any pixels are downloaded."""

    def prefetch(self, name: str, step: int, window: Window, urgency: Urgency) -> None:
        """Start to download what ``read`` will need, and return."""

    def count_download_bytes(self, reads: Iterable[tuple[str, int, Window]]) -> int:
        """What these calls of ``read`` would download together."""

    def read(self, name: str, step: int, window: Window) -> NDArray[Any]:
        """The (y, x) pixels of one variable on one date. The window is not empty, and lies inside the grid."""


@dataclass(frozen=True, eq=False, repr=False)
class SourceArray:
    """One variable of a source, as a (time, y, x) array that Dask can slice."""

    source: WindowSource
    name: str
    shape: tuple[int, int, int]
    dtype: np.dtype[Any]
    token: str
    ndim = 3

    def __dask_tokenize__(self) -> object:
        return self.name, self.token

    def __getitem__(self, index: tuple[int | slice, ...]) -> NDArray[Any]:
        index = (*index, slice(None), slice(None))[:3]
        steps, rows, columns = (np.arange(size)[part] for size, part in zip(self.shape, index, strict=True))
        shape = steps.shape + rows.shape + columns.shape
        if 0 in shape:
            return np.empty(shape, self.dtype)
        window = slice(int(rows.min()), int(rows.max()) + 1), slice(int(columns.min()), int(columns.max()) + 1)
        images = [self.source.read(self.name, int(step), window) for step in steps.flat]
        strides = (slice(None, None, part.step if isinstance(part, slice) else None) for part in index[1:])
        return (np.stack(images) if len(images) > 1 else images[0][None])[:, *strides].reshape(shape)


def make_lazy_arrays(
    source: WindowSource, dtypes: Mapping[str, DTypeLike], shape: tuple[int, int, int], *, chunk_px: int, token: str
) -> dict[str, da.Array]:
    """A (time, y, x) Dask array for each variable in ``dtypes``, in chunks of one date.

    ``token`` must change whenever the pixels do, since it decides whether a write can be resumed.
    """
    return {
        name: da.from_array(
            SourceArray(source, name, shape, np.dtype(dtype), token),
            (1, chunk_px, chunk_px),
            name=f"{name}-{token}",
            meta=np.empty((0, 0, 0), dtype),
            fancy=False,
        )
        for name, dtype in dtypes.items()
    }
