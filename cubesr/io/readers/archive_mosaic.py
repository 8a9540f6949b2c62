"""Area-weighted mosaics of high-resolution images, a cell of the output grid at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox

from cubesr.blocks.cache import shared_cache
from cubesr.core.grid import Window, blocks_under, intersect_windows, relative_window, shape_of
from cubesr.io.readers.access import attempt
from cubesr.io.readers.archive_image import Image
from cubesr.io.readers.grids import window_of
from cubesr.io.readers.warp import warp_file

# Fixed, since GDAL approximates a warp anew for each window.
CELL_PX = 512
# The margins of tasks reach into their neighbours' cells, so these are kept, at 4 MB each.
_KEPT_CELLS = 48


@dataclass(frozen=True)
class Mosaics:
    days: Sequence[Sequence[Image]]
    bands: Sequence[str]
    grid: GeoBox
    nodata: float | None
    configured: Mapping[str, Any] = field(repr=False)  # GDAL settings, which may hold keys

    @cached_property
    def _extents(self) -> list[list[Window]]:
        return [[window_of(image.grid, self.grid) for image in day] for day in self.days]

    @cached_property
    def _kept(self) -> Callable[..., NDArray[np.float32]]:
        return shared_cache(lambda _, mosaics, step, cell: mosaics.cell(step, cell), _KEPT_CELLS)

    def __getstate__(self) -> dict[str, Any]:
        """Another worker starts with nothing remembered."""
        return {name: value for name, value in vars(self).items() if name != "_kept"}

    def window(self, step: int, window: Window) -> NDArray[np.float32]:
        """(band, y, x) of any window, from whole cells."""
        image = np.empty((len(self.bands), *shape_of(window)), np.float32)
        for index, cell in blocks_under(window, self.grid.shape.yx, CELL_PX):
            shared, values = intersect_windows(cell, window), self._kept((step, index), self, step, cell)
            image[:, *relative_window(shared, window)] = values[:, *relative_window(shared, cell)]
        return image

    def read(self, steps: NDArray[np.int_], rows: NDArray[np.int_], columns: NDArray[np.int_]) -> NDArray[np.float32]:
        """The (1, band, y, x) chunk of a Dask array."""
        return self.cell(steps[0], (slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)))[None]

    def cell(self, step: int, cell: Window) -> NDArray[np.float32]:
        """(band, y, x). Earlier images win, and a pixel that is less than half covered is NaN."""
        total, covered = np.zeros((len(self.bands), *shape_of(cell)), np.float32), np.zeros(shape_of(cell), np.float32)
        for image, extent in zip(self.days[step], self._extents[step], strict=True):
            if all(shape_of(intersect_windows(extent, cell))) and covered.min() < 1:
                values, share = self._warped(image, self.grid[cell])
                taken = np.minimum(share, 1 - covered)
                total += taken * values
                covered += taken
        return np.where(covered >= 0.5, total / covered.clip(0.5), np.nan)

    def _warped(self, image: Image, cell: GeoBox) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The mean of the image's data in each pixel of ``cell``, and the share of the pixel that has any."""
        values, shares = {}, []
        for href in dict.fromkeys(image.layers[band].href for band in self.bands):
            layers = {band: image.layers[band] for band in self.bands if image.layers[band].href == href}
            read = partial(warp_file, layers=list(layers.values()), cell=cell, nodata=self.nodata)
            *sums, share = attempt(read, href, self.configured, f"image {image.id}")
            for (band, layer), summed in zip(layers.items(), sums, strict=True):
                values[band] = summed / share.clip(1e-6) * layer.scale + layer.offset
            shares.append(share)
        return np.stack([values[band] for band in self.bands]), np.min(shares, 0)
