"""Area-weighted mosaics of high-resolution images, a cell of the output grid at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import rasterio
from affine import Affine
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from rasterio.enums import MaskFlags, Resampling
from rasterio.warp import reproject
from rasterio.windows import Window as FileWindow

from cubesr.archive.image import Image, Layer
from cubesr.cube.grid import Grid, Window, overlap, shape_of, whole, within
from cubesr.stac.files import attempt
from cubesr.stac.layout import window_of

# Fixed, since GDAL approximates a warp anew for each window.
CELL_PX = 512
# Source pixels along an output pixel that are kept for the warp. Finer ones are averaged first.
_OVERSAMPLING = 3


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

    def read(self, steps: NDArray[np.int_], rows: NDArray[np.int_], columns: NDArray[np.int_]) -> NDArray[np.float32]:
        """The (1, band, y, x) chunk of a Dask array."""
        return self.cell(steps[0], (slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)))[None]

    def cell(self, step: int, cell: Window) -> NDArray[np.float32]:
        """(band, y, x). Earlier images win, and a pixel that is less than half covered is NaN."""
        total, covered = np.zeros((len(self.bands), *shape_of(cell)), np.float32), np.zeros(shape_of(cell), np.float32)
        for image, extent in zip(self.days[step], self._extents[step], strict=True):
            if all(shape_of(overlap(extent, cell))) and covered.min() < 1:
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
            read = partial(_warp_file, layers=list(layers.values()), cell=cell, nodata=self.nodata)
            *sums, share = attempt(read, href, self.configured, f"image {image.id}")
            for (band, layer), summed in zip(layers.items(), sums, strict=True):
                values[band] = summed / share.clip(1e-6) * layer.scale + layer.offset
            shares.append(share)
        return np.stack([values[band] for band in self.bands]), np.min(shares, 0)


def _warp_file(
    address: str, _: object, *, layers: Sequence[Layer], cell: GeoBox, nodata: float | None
) -> NDArray[np.float32]:
    """The bands, with zero for no data, and then the mask of data, each averaged over the pixels of ``cell``."""

    def locate(file: Any) -> tuple[Window, float]:
        window = window_of(cell, Grid(file.shape, file.transform, file.crs).geobox, margin=0)
        return window, min(inside / size for inside, size in zip(shape_of(window), cell.shape.yx, strict=True))

    with rasterio.open(address) as file:
        fineness = locate(file)[1] if (factors := file.overviews(layers[0].index)) else 0
        level = sum(factor * _OVERSAMPLING <= fineness for factor in factors)
    with rasterio.open(address, **{"overview_level": level - 1} if level else {}) as file:
        wanted, fineness = locate(file)
        step = max(int(fineness / _OVERSAMPLING), 1)
        ys, xs = (slice((s.start // step - 2) * step, (s.stop // step + 3) * step) for s in wanted)
        inside = overlap((ys, xs), whole(file.shape))
        output = np.zeros((len(layers) + 1, *cell.shape.yx), np.float32)
        if not all(shape_of(inside)):
            return output
        stored, valid = _read(file, layers, inside, nodata)
        transform, crs = file.transform * Affine.translation(xs.start, ys.start) * Affine.scale(step), file.crs

    source = np.zeros((len(output), *shape_of((ys, xs))), stored.dtype)
    np.copyto(source[:-1, *within(inside, (ys, xs))], stored, where=valid.all() or valid)
    source[-1, *within(inside, (ys, xs))] = valid
    if step > 1:
        rows = source.reshape(len(source), -1, step, source.shape[2]).sum(2, dtype=np.float32)
        source = np.sum([rows[..., column::step] for column in range(step)], 0) / np.float32(step**2)
    reproject(
        source.astype(np.float32, copy=False),
        output,
        src_transform=transform,
        src_crs=crs,
        dst_transform=cell.transform,
        dst_crs=str(cell.crs),
        resampling=Resampling.average if fineness > 0.9 else Resampling.bilinear,
    )
    return output


def _read(
    file: Any, layers: Sequence[Layer], inside: Window, nodata: float | None
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A pixel is empty if all its bands hold the marker or zero: in one band alone, that is a shadow."""
    window, first = FileWindow.from_slices(*inside), layers[0]
    stored = file.read([layer.index for layer in layers], window=window)
    valid = stored.any(0) & np.isfinite(stored).all(0)
    if (marker := file.nodata if nodata is None else nodata) is not None:
        marked = stored == marker
        valid &= ~(marked.all(0) if stored.dtype == np.uint8 else marked.any(0))
    if first.alpha is not None:
        valid &= file.read(first.alpha, window=window) > 0
    elif file.mask_flag_enums[first.index - 1] == [MaskFlags.per_dataset]:
        valid &= file.read_masks(first.index, window=window) > 0
    return stored, valid
