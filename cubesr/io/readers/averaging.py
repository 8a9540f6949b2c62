"""Daily mosaics of high-resolution images, in which a pixel is the area-weighted mean of the data in it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from affine import Affine
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from rasterio.enums import Resampling
from rasterio.warp import reproject
from scipy import sparse

from cubesr.blocks.cache import make_shared_cache
from cubesr.core.caching import cached_property
from cubesr.core.grid import Window, full_window, intersect_windows, iter_blocks_under, relative_window, shape_of
from cubesr.core.nodata import find_nodata
from cubesr.io.readers.block_reader import BlockReader, Part, Raster
from cubesr.io.readers.grids import enclose_grid
from cubesr.io.readers.mosaic import CELL_PX, FileRead, Mosaic, join_cells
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

    def list_files(self, name: str, step: int, window: Window) -> Iterator[FileRead]:
        for _, cell in iter_blocks_under(window, self.grid.shape.yx, CELL_PX):
            for scene in self.find_scenes(step, cell):
                for href, assets in self._group_by_file(scene).items():
                    yield href, partial(self._locate_parts, scene, list(assets.values()), self.grid[cell])
                if scene.geobox and scene.geobox.extent.contains(self.grid[cell].extent.to_crs(str(scene.geobox.crs))):
                    break

    def _locate_parts(self, scene: Scene, assets: Sequence[Asset], cell: GeoBox) -> list[Part]:
        return _locate_cell(self.blocks, assets, cell, f"image {scene.id}").parts

    def _group_by_file(self, scene: Scene) -> dict[str, dict[str, Asset]]:
        files: dict[str, dict[str, Asset]] = defaultdict(dict)
        for role in self.roles:
            files[scene.assets[role].href][role] = scene.assets[role]
        return files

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
        values, shares = {}, []
        for assets in self._group_by_file(scene).values():
            *sums, share = _average_file(self.blocks, list(assets.values()), cell, self.nodata, f"image {scene.id}")
            for (role, asset), summed in zip(assets.items(), sums, strict=True):
                values[role] = summed / share.clip(1e-6) * asset.scale + asset.offset
            shares.append(share)
        return np.stack([values[role] for role in self.roles]), np.min(shares, 0)


class _CellSource(NamedTuple):
    """The pixels of a file under a cell, at the coarsest overview that is fine enough."""

    parts: list[Part]  # the bands, and then any mask; none if the cell lies outside
    grid: GeoBox
    window: Window  # of whole steps; it may reach beyond the file
    fineness: float  # pixels along one of the cell's
    step: int  # pixels that are averaged along each axis before the warp


def _locate_cell(blocks: BlockReader, assets: Sequence[Asset], cell: GeoBox, what: str) -> _CellSource:
    def locate(grid: GeoBox) -> tuple[Window, float]:
        window = enclose_grid(cell, grid, margin=0)
        return window, min(inside / size for inside, size in zip(shape_of(window), cell.shape.yx, strict=True))

    layout = blocks.read_layout(raster := Raster.of(assets[0], what))
    wanted, fineness = locate(layout.grid)
    if level := sum(factor * _OVERSAMPLING <= fineness for factor in layout.overviews):
        layout = blocks.read_layout(raster := replace(raster, overview=level - 1))
        wanted, fineness = locate(layout.grid)
    step = max(int(fineness / _OVERSAMPLING), 1)
    ys, xs = (slice((s.start // step - 2) * step, (s.stop // step + 3) * step) for s in wanted)
    inside, alpha = intersect_windows((ys, xs), full_window(layout.shape)), assets[0].alpha
    masks = [alpha] if alpha not in (None, DATASET_MASK) else [DATASET_MASK] * layout.has_mask
    bands = [*(asset.index or 1 for asset in assets), *masks] if all(shape_of(inside)) else []
    return _CellSource([Part(raster, band, inside) for band in bands], layout.grid, (ys, xs), fineness, step)  # type: ignore[arg-type]


def _average_file(
    blocks: BlockReader, assets: Sequence[Asset], cell: GeoBox, nodata: float | None, what: str
) -> NDArray[np.float32]:
    """The bands, with zero for no data, and then the mask of data, each averaged over the pixels of ``cell``."""
    parts, grid, (ys, xs), fineness, step = _locate_cell(blocks, assets, cell, what)
    output = np.zeros((len(assets) + 1, *cell.shape.yx), np.float32)
    if not parts:
        return output
    raster, _, inside = parts[0]
    stored = blocks.read_bands(raster, [part.band for part in parts[: len(assets)]], inside)
    marker = blocks.read_layout(raster).nodata[0] if nodata is None else nodata
    valid = ~find_nodata(stored, marker)
    if marker is None and len(assets) < 3:  # a file of one band has a black border too
        valid &= stored.any(0)
    for mask in parts[len(assets) :]:
        valid &= blocks.read(mask) > 0
    transform, crs = grid.transform * Affine.translation(xs.start, ys.start) * Affine.scale(step), grid.crs

    source = np.zeros((len(output), *shape_of((ys, xs))), stored.dtype)
    np.copyto(source[:-1, *relative_window(inside, (ys, xs))], stored, where=valid.all() or valid)
    source[-1, *relative_window(inside, (ys, xs))] = valid
    if step > 1:
        rows = source.reshape(len(source), -1, step, source.shape[2]).sum(2, dtype=np.float32)
        source = np.sum([rows[..., column::step] for column in range(step)], 0) / np.float32(step**2)
    source, to_source = source.astype(np.float32, copy=False), ~transform * cell.transform
    if fineness <= 0.9 or cell.crs != crs or to_source.b or to_source.d:
        places = {
            "src_transform": transform,
            "src_crs": str(crs),
            "dst_transform": cell.transform,
            "dst_crs": str(cell.crs),
        }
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
