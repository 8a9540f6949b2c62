"""Daily mosaics of high-resolution images, in which a pixel is the area-weighted mean of the data in it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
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
from scipy import sparse

from cubesr.blocks.cache import make_shared_cache
from cubesr.core.grid import Grid, Window, full_window, intersect_windows, relative_window, shape_of
from cubesr.core.nodata import find_nodata
from cubesr.io.readers.access import read_with_retries
from cubesr.io.readers.assets import address_raster
from cubesr.io.readers.grids import enclose_grid
from cubesr.io.readers.mosaic import Mosaic, join_cells
from cubesr.io.readers.scene import DATASET_MASK, Asset, Scene

# Source pixels along an output pixel that are kept for the warp. Finer ones are averaged first.
_OVERSAMPLING = 3
# A file gives all its bands at once, and the margins of tasks reach into their neighbours' cells. Each takes 4 MB.
_CACHED_CELLS = 48


@dataclass(frozen=True, eq=False, repr=False)
class AveragedMosaic(Mosaic):
    """Bands as float32 in the files' own units, with NaN for no data."""

    nodata: float | None  # in place of the files' own

    def read(self, name: str, step: int, window: Window) -> NDArray[np.float32]:
        def read_cell(cell: Window) -> NDArray[np.float32]:
            return self._read_cached((step, cell[0].start, cell[1].start), step, cell)[self.roles.index(name)]

        return join_cells(self.grid, window, read_cell, np.float32)

    @cached_property
    def _read_cached(self) -> Callable[..., NDArray[np.float32]]:
        return make_shared_cache(lambda _, step, cell: self._read_cell(step, cell), _CACHED_CELLS)

    def _read_cell(self, step: int, cell: Window) -> NDArray[np.float32]:
        """(band, y, x). Earlier images win, and a pixel that is less than half covered is NaN."""
        total, covered = np.zeros((len(self.roles), *shape_of(cell)), np.float32), np.zeros(shape_of(cell), np.float32)
        for scene in self.find_scenes(step, cell):
            if covered.min() < 1:
                values, share = self._average_scene(scene, self.grid[cell])
                taken = np.minimum(share, 1 - covered)
                total += taken * values
                covered += taken
        return np.where(covered >= 0.5, total / covered.clip(0.5), np.nan)

    def _average_scene(self, scene: Scene, cell: GeoBox) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The mean of the scene's data in each pixel of ``cell``, and the share of the pixel that has any."""
        files: dict[str, dict[str, Asset]] = defaultdict(dict)
        for role in self.roles:
            files[scene.assets[role].reveal_href()][role] = scene.assets[role]
        values, shares = {}, []
        for href, assets in files.items():
            read = partial(_average_file, assets=list(assets.values()), cell=cell, nodata=self.nodata)
            *sums, share = read_with_retries(read, href, self.settings, f"image {scene.id}")
            for (role, asset), summed in zip(assets.items(), sums, strict=True):
                values[role] = summed / share.clip(1e-6) * asset.scale + asset.offset
            shares.append(share)
        return np.stack([values[role] for role in self.roles]), np.min(shares, 0)


def _average_file(
    address: str, _: object, *, assets: Sequence[Asset], cell: GeoBox, nodata: float | None
) -> NDArray[np.float32]:
    """The bands, with zero for no data, and then the mask of data, each averaged over the pixels of ``cell``."""

    def locate(file: Any) -> tuple[Window, float]:
        window = enclose_grid(cell, Grid(file.shape, file.transform, file.crs).geobox, margin=0)
        return window, min(inside / size for inside, size in zip(shape_of(window), cell.shape.yx, strict=True))

    address = address_raster(address, assets[0])
    with ExitStack() as opened:
        file = opened.enter_context(rasterio.open(address))
        wanted, fineness = locate(file)
        if level := sum(factor * _OVERSAMPLING <= fineness for factor in file.overviews(assets[0].index)):
            file = opened.enter_context(rasterio.open(address, overview_level=level - 1))
            wanted, fineness = locate(file)
        step = max(int(fineness / _OVERSAMPLING), 1)
        ys, xs = (slice((s.start // step - 2) * step, (s.stop // step + 3) * step) for s in wanted)
        inside = intersect_windows((ys, xs), full_window(file.shape))
        output = np.zeros((len(assets) + 1, *cell.shape.yx), np.float32)
        if not all(shape_of(inside)):
            return output
        stored, valid = _read_valid(file, assets, inside, nodata)
        transform, crs = file.transform * Affine.translation(xs.start, ys.start) * Affine.scale(step), file.crs

    source = np.zeros((len(output), *shape_of((ys, xs))), stored.dtype)
    np.copyto(source[:-1, *relative_window(inside, (ys, xs))], stored, where=valid.all() or valid)
    source[-1, *relative_window(inside, (ys, xs))] = valid
    if step > 1:
        rows = source.reshape(len(source), -1, step, source.shape[2]).sum(2, dtype=np.float32)
        source = np.sum([rows[..., column::step] for column in range(step)], 0) / np.float32(step**2)
    source, to_source = source.astype(np.float32, copy=False), ~transform * cell.transform
    if fineness <= 0.9 or cell.crs != crs.to_wkt() or to_source.b or to_source.d:
        places = {"src_transform": transform, "src_crs": crs, "dst_transform": cell.transform, "dst_crs": str(cell.crs)}
        reproject(source, output, resampling=Resampling.average if fineness > 0.9 else Resampling.bilinear, **places)
        return output
    # The same means, one axis at a time, in a fifth of the time.
    along_y = _weigh_pixels(to_source.f, to_source.e, cell.height, source.shape[1])
    along_x = _weigh_pixels(to_source.c, to_source.a, cell.width, source.shape[2])
    for plane, values in zip(output, source, strict=True):
        plane[:] = (along_x @ (along_y @ values).T).T
    return output


def _weigh_pixels(start: float, step: float, count: int, size: int) -> sparse.csr_array:
    """(count, size): how much each source pixel fills of each output pixel, which is ``step`` of them long."""
    edges = (start + step * np.arange(count + 1)).round(6)[:, None]
    low, high = np.minimum(edges[:-1], edges[1:]), np.maximum(edges[:-1], edges[1:])
    sources = np.floor(low).astype(int) + np.arange(int(abs(step)) + 2)
    shares = (np.minimum(high, sources + 1) - np.maximum(low, sources)) / (high - low)
    rows, _ = used = np.nonzero(shares > 0)
    return sparse.csr_array((shares[used], (rows, sources[used])), (count, size))


def _read_valid(
    file: Any, assets: Sequence[Asset], inside: Window, nodata: float | None
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The stored bands of a window, and which of its pixels hold data."""
    window, first = FileWindow.from_slices(*inside), assets[0]
    stored = file.read([asset.index for asset in assets], window=window)
    marker = file.nodata if nodata is None else nodata
    valid = ~find_nodata(stored, marker)
    if marker is None and len(assets) < 3:  # a file of one band has a black border too
        valid &= stored.any(0)
    if first.alpha not in (None, DATASET_MASK):
        valid &= file.read(first.alpha, window=window) > 0
    elif file.mask_flag_enums[first.index - 1] == [MaskFlags.per_dataset]:
        valid &= file.read_masks(first.index, window=window) > 0
    return stored, valid
