"""Lanczos resampling between two grids that are turned against each other by a small angle."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from cubesr.core.caching import cached_property
from cubesr.imaging import Image
from cubesr.imaging.resample import REACH, lanczos

Positions = NDArray[np.float64]  # (2, y, x): each pixel's row and column in another grid, whole at pixel centres
Mask = NDArray[np.bool_]
_PHASES = 512
_ALIGNED_PX = 0.04  # covers coordinates that were rounded to float32


@dataclass(frozen=True, eq=False)
class PixelMap:
    """Where the pixels of one grid lie in another.

    It is quadratic along each axis, which follows a map projection to a thousandth of a pixel over 10 km.
    """

    shape: tuple[int, int]
    knots: Positions  # (2, 3, 3), at ``list_knots`` of each axis

    def locate(self, rows: ArrayLike | None = None, columns: ArrayLike | None = None) -> Positions:
        """The positions of these rows and columns; by default, of all."""
        along_y, along_x = (
            _weigh_knots(np.arange(size) if at is None else np.asarray(at), list_knots(size))
            for at, size in zip((rows, columns), self.shape, strict=True)
        )
        return along_y.T @ self.knots @ along_x

    def sample(self) -> Positions:
        """The positions of 9 x 9 pixels, from corner to corner."""
        return self.locate(*(np.linspace(0, size - 1, 9).round() for size in self.shape))

    @property
    def jacobian(self) -> NDArray[np.float64]:
        """The change of position from one row to the next, and from one column to the next, as columns."""
        knots = self.knots
        return np.stack([knots[:, 2, 1] - knots[:, 0, 1], knots[:, 1, 2] - knots[:, 1, 0]], 1) / np.array(self.shape)

    @cached_property
    def is_aligned(self) -> bool:
        """Whether the pixels are the other grid's own."""
        offsets = self.knots - np.array(np.meshgrid(*map(list_knots, self.shape), indexing="ij"))
        return bool(np.abs(offsets - np.rint(offsets[:, :1, :1])).max() < _ALIGNED_PX)


def list_knots(size: int) -> NDArray[np.float64]:
    """Both outer edges and the middle of an axis."""
    return np.array([-0.5, (size - 1) / 2, size - 0.5])


def _weigh_knots(at: NDArray[np.number], knots: NDArray[np.float64]) -> NDArray[np.float64]:
    """Lagrange's weights of three knots, along a new first axis."""
    rotations = ((knots[i], knots[i - 1], knots[i - 2]) for i in range(3))
    return np.array([(at - one) * (at - other) / ((own - one) * (own - other)) for own, one, other in rotations])


def round_positions(positions: Positions) -> Positions:
    """To the pixels that hold them. One on an edge goes to the next pixel, as in GDAL."""
    return np.floor(positions + (0.5 + 1e-6))


def find_nearest_pixels(positions: Positions, shape: tuple[int, ...]) -> NDArray[np.intp]:
    """Flat indices into an image of ``shape``. Beyond its edges they are of the outer pixels."""
    return np.asarray(np.ravel_multi_index(tuple(round_positions(positions).astype(np.intp)), shape, mode="clip"))


class Resampler:
    """Samples images of ``shape`` at some positions. Beyond the edges, the outer pixels repeat.

    Indices and weights are found once, for any number of bands and dates.
    """

    def __init__(self, pixels: PixelMap, shape: tuple[int, int], lobes: int = REACH) -> None:
        self._pixels, self._shape, self._lobes = pixels, shape, lobes

    @cached_property
    def _nearest(self) -> NDArray[np.intp]:
        return find_nearest_pixels(self._pixels.locate(), self._shape)

    def take_nearest(self, values: NDArray[Any]) -> NDArray[Any]:
        """Of (..., y, x), of any type."""
        return values.reshape(*values.shape[:-2], -1).take(self._nearest, -1)

    @cached_property
    def _passes(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Along the image's rows, to where the new columns cross them, and then along those columns."""
        (height, width), (rows, columns) = self._shape, self._pixels.shape
        knot_rows, knot_columns = self._pixels.locate(rows=list_knots(rows))
        source_rows = np.arange(height)[:, None]
        crossings = (_weigh_knots(source_rows, knot_rows) * knot_columns[:, None]).sum(0)
        return (
            _build_matrix(crossings, self._lobes, width, source_rows * width, 1),
            _build_matrix(self._pixels.locate()[0], self._lobes, height, np.arange(columns), columns),
        )

    def interpolate(self, image: Image) -> Image:
        """Of (band, y, x), by Lanczos's kernel."""
        if self._pixels.is_aligned:
            return self.take_nearest(image)
        along_rows, along_columns = self._passes
        pixels = along_columns @ (along_rows @ image.reshape(len(image), -1).T)
        result: Image = np.ascontiguousarray(pixels.T).reshape(-1, *self._pixels.shape)
        return keep_positive(result, self.take_nearest(image)) if (result <= 0).any() else result


def keep_positive(altered: Image, measured: Image) -> Image:
    """A kernel rings beside bright pixels, but must not take a measured value to zero or below."""
    return np.where((altered <= 0) & (measured >= 0), measured / 2, altered)


def _build_matrix(
    at: NDArray[np.float64], lobes: int, size: int, firsts: NDArray[np.intp], stride: int
) -> sparse.csr_array:
    """Interpolation within lines of ``size`` values, which begin at ``firsts`` and are ``stride`` apart."""
    whole, phase = np.divmod(np.rint(at * _PHASES).astype(np.int32), _PHASES)
    offsets = np.arange(1 - lobes, lobes + 1, dtype=np.int32)
    taps = (np.arange(-lobes, size + lobes, dtype=np.int32)[:, None] + offsets).clip(0, size - 1) * stride
    indices = taps.take(whole + lobes, 0, mode="clip") + firsts.astype(np.int32)[..., None]
    starts = np.arange(0, indices.size + 1, len(offsets), dtype=np.int32)
    weights = _tabulate_weights(lobes).take(phase, 0)
    return sparse.csr_array((weights.ravel(), indices.ravel(), starts), (at.size, size * firsts.size))


@cache
def _tabulate_weights(lobes: int) -> NDArray[np.float32]:
    weights = lanczos(np.arange(1 - lobes, lobes + 1) - np.arange(_PHASES)[:, None] / _PHASES, lobes)
    weights[0] = weights[0].round()  # so that a whole position gives its pixel exactly
    return weights
