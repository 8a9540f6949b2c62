"""Windows of raster files, put together from whole blocks, so that each is fetched and decoded once."""

import math
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import rasterio
import xxhash
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from rasterio.enums import MaskFlags
from rasterio.windows import Window as FileWindow

from cubesr.blocks.cache import make_shared_cache
from cubesr.blocks.sources import Urgency
from cubesr.core.grid import Grid, Window, full_window, intersect_windows, join_windows, relative_window, shape_of
from cubesr.io.readers.access import Settings, fingerprint_file, is_remote, open_raster, read_with_retries
from cubesr.io.readers.block_cache import BlockCache
from cubesr.io.readers.downloads import start_download
from cubesr.io.readers.scene import DATASET_MASK, Asset

_RUN_BYTES = 2 * 2**20  # of decoded blocks that are fetched in one request
_MIN_BLOCK_PX = 256  # smaller tiles are grouped
_BLOCKED_DRIVERS = ("GTiff", "JP2OpenJPEG")  # the others do not decode one block at a time
_CACHED_LAYOUTS = 4096


@dataclass(frozen=True)
class Raster:
    """A file, or one of its overviews."""

    href: str = field(repr=False)  # with its token
    state: Hashable  # changes when a local file does
    crs: str | None  # of a file that does not hold its own
    what: str = field(compare=False, repr=False)  # its name in errors
    overview: int | None = None  # from 0

    @classmethod
    def of(cls, asset: Asset, what: str) -> "Raster":
        return cls(asset.reveal_href(), fingerprint_file(asset.href), asset.crs, what)


@dataclass(frozen=True)
class Layout:
    """How a raster stores its pixels."""

    grid: GeoBox | None
    shape: tuple[int, int]
    dtypes: tuple[str, ...]  # one a band
    nodata: tuple[float | None, ...]
    block_shape: tuple[int, int]
    overviews: tuple[int, ...]  # their factors
    has_mask: bool  # one for all bands, other than an alpha band
    is_interleaved: bool  # a block holds all bands
    is_compressed: bool
    driver: str


class Part(NamedTuple):
    """A window of one band, counted from 1, or of ``DATASET_MASK``."""

    raster: Raster
    band: int
    window: Window


class Block(NamedTuple):
    name: str
    window: Window
    bands: tuple[int, ...]


class BlockReader:
    """The layouts and the stored values of a cube's files."""

    def __init__(self, settings: Settings, cache: BlockCache) -> None:
        self._settings, self._cache = settings, cache
        self.read_layout = make_shared_cache(partial(_read_layout, settings=settings), _CACHED_LAYOUTS)
        self._measure_jpeg_2000 = make_shared_cache(_measure_jpeg_2000, _CACHED_LAYOUTS)  # once for each kind of file
        self._tiles_walked: dict[Raster, int] = {}

    def read(self, part: Part) -> NDArray[Any]:
        """The (y, x) values of a part that lies inside its file."""
        raster, band, window = part
        if not (runs := self.list_runs(part)):
            return self._decode(raster, (band,), window)[0]
        for run in runs[1:] if is_remote(raster.href) else ():
            self._start(raster, run, Urgency.NOW)
        values = np.empty(shape_of(window), _get_dtype(self.read_layout(raster), band))
        for run in runs:
            fetched: dict[str, NDArray[Any]] = {}
            for block in run:
                shared = intersect_windows(block.window, window)
                rows, columns = relative_window(shared, block.window)
                while (lines := self._load(block, band, rows, values.dtype, fetched)) is None:
                    self._cache.wait(block.name)
                    fetched |= self._fetch(raster, run)
                values[relative_window(shared, window)] = lines[:, columns]
        return values

    def read_bands(self, raster: Raster, bands: Sequence[int], window: Window) -> NDArray[Any]:
        """As ``read``, for (band, y, x)."""
        if not self.list_runs(Part(raster, bands[0], window)):
            return self._decode(raster, bands, window)
        return np.stack([self.read(Part(raster, band, window)) for band in bands])

    def prefetch(self, part: Part, urgency: Urgency) -> None:
        for run in self.list_runs(part):
            self._start(part.raster, run, urgency)

    def list_runs(self, part: Part) -> list[list[Block]]:
        """The blocks under a part, in runs that lie together in the file. None, if caching them gains nothing."""
        raster, band, window = part
        layout: Layout = self.read_layout(raster)
        whole = full_window(layout.shape)
        ys, xs = inside = intersect_windows(window, whole)
        is_cheap = not is_remote(raster.href) and (not layout.is_compressed or inside == whole)
        if is_cheap or layout.driver not in _BLOCKED_DRIVERS or not all(shape_of(inside)):
            return []
        together = layout.is_interleaved and band != DATASET_MASK
        bands = tuple(range(1, len(layout.dtypes) + 1)) if together else (band,)
        run_px = _RUN_BYTES // (len(bands) * _get_dtype(layout, band).itemsize)
        height, width = (side * math.ceil(_MIN_BLOCK_PX / side) for side in layout.block_shape)
        if (rows := layout.block_shape[0]) < _MIN_BLOCK_PX and width >= layout.shape[1]:  # strips
            height = rows * max(min(run_px // (rows * width), height // rows), 1)
        file = xxhash.xxh3_128_hexdigest(repr((raster, raster.href, bands)).encode())
        runs = []
        for top in range(ys.start - ys.start % height, ys.stop, height):
            row = [
                Block(f"{file}-{top}-{x}", intersect_windows(np.s_[top : top + height, x : x + width], whole), bands)
                for x in range(xs.start - xs.start % width, xs.stop, width)
            ]
            length = max(run_px // (height * width), 1)
            runs += [row[first : first + length] for first in range(0, len(row), length)]
        return runs

    def count_bytes(self, parts: Sequence[Part]) -> int:
        """What reading parts of one raster would download, if nothing were cached."""
        blocks = list({block.name: block for part in parts for run in self.list_runs(part) for block in run}.values())
        if not blocks:
            return 0
        raster = parts[0].raster
        if (layout := self.read_layout(raster)).driver != "GTiff":
            pixels = sum(len(block.bands) * math.prod(shape_of(block.window)) for block in blocks)
            sample = Part(raster, blocks[0].bands[0], blocks[len(blocks) // 2].window)
            return round(pixels * self._measure_jpeg_2000((layout.dtypes, layout.shape), self, sample))

        def count(address: str, _: object) -> int:
            with open_raster(address, raster.overview) as file:
                return sum(_count_tiff_bytes(file, block) for block in blocks)

        return read_with_retries(count, raster.href, self._settings, raster.what)

    def _start(self, raster: Raster, run: Sequence[Block], urgency: Urgency) -> None:
        if self._cache.is_writable and not all(block.name in self._cache for block in run):
            start_download(raster.href, partial(self._fetch, raster, run), urgency)

    def _load(
        self, block: Block, band: int, rows: slice, dtype: np.dtype[Any], fetched: dict[str, NDArray[Any]]
    ) -> NDArray[Any] | None:
        plane, (height, width) = block.bands.index(band), shape_of(block.window)
        if block.name in fetched:
            return fetched[block.name][plane, rows]
        lines = self._cache.load(
            block.name, dtype, (plane * height + rows.start) * width, len(range(height)[rows]) * width
        )
        return None if lines is None else lines.reshape(-1, width)

    def _fetch(self, raster: Raster, run: Sequence[Block]) -> dict[str, NDArray[Any]]:
        """Decode and cache the blocks that are not cached, and that no other thread or process is fetching."""
        fetched = {}
        with ExitStack() as claims:

            def claim(block: Block) -> bool:
                if block.name in self._cache or not self._cache.claim(block.name):
                    return False
                claims.callback(self._cache.release, block.name)
                return block.name not in self._cache  # it may have been saved between the two

            for adjacent in [list(blocks) for is_ours, blocks in groupby(run, claim) if is_ours]:
                window = join_windows(adjacent[0].window, adjacent[-1].window)
                values = self._decode(raster, adjacent[0].bands, window)
                for block in adjacent:
                    fetched[block.name] = values[:, *relative_window(block.window, window)]
                    self._cache.save(block.name, fetched[block.name])
        return fetched

    def _decode(self, raster: Raster, bands: Sequence[int], window: Window) -> NDArray[Any]:
        def read(address: str, _: object) -> NDArray[Any]:
            with open_raster(address, raster.overview, alone=True) as file:
                if DATASET_MASK in bands:
                    return file.read_masks([1], window=FileWindow.from_slices(*window))
                return file.read(list(bands), window=FileWindow.from_slices(*window))

        return read_with_retries(read, raster.href, self._settings, raster.what, self._count_requests(raster, window))

    def _count_requests(self, raster: Raster, window: Window) -> int:
        """The header again, and the pixels. JPEG 2000 also walks from tile to tile, of which GDAL keeps the starts."""
        layout: Layout = self.read_layout(raster)
        if layout.driver == "GTiff":
            return 2
        row, column = ((span.stop - 1) // side for span, side in zip(window, layout.block_shape, strict=True))
        tile, walked = (
            row * math.ceil(layout.shape[1] / layout.block_shape[1]) + column,
            self._tiles_walked.get(raster, 0),
        )
        self._tiles_walked[raster] = max(tile, walked)
        return 2 + max(tile - walked, 0)


def _get_dtype(layout: Layout, band: int) -> np.dtype[Any]:
    return np.dtype(np.uint8 if band == DATASET_MASK else layout.dtypes[band - 1])


def _count_tiff_bytes(file: Any, block: Block) -> int:
    sides = zip(block.window, file.block_shapes[0], strict=True)
    rows, columns = (range(span.start // side, math.ceil(span.stop / side)) for span, side in sides)
    names = [f"BLOCK_SIZE_{column}_{row}" for row in rows for column in columns if block.bands[0] != DATASET_MASK]
    return sum(int(file.get_tag_item(name, "TIFF", block.bands[0]) or 0) for name in names)


def _measure_jpeg_2000(_: Hashable, reader: BlockReader, sample: Part) -> float:
    """Bytes a pixel. The header does not tell them, so a sample is compressed again, without loss as ESA's files."""
    values, grid = reader.read(sample), reader.read_layout(sample.raster).grid
    options = {"dtype": values.dtype, "transform": grid.transform, "reversible": "yes", "quality": 100}
    with rasterio.MemoryFile(ext="jp2") as memory:
        with memory.open("JP2OpenJPEG", *values.shape[::-1], 1, **options) as file:
            file.write(values, 1)
        return len(memory) / values.size


def _read_layout(raster: Raster, *, settings: Settings) -> Layout:
    def read(address: str, _: object) -> Layout:
        with open_raster(address, raster.overview) as file:
            crs, structure = raster.crs or file.crs, file.tags(ns="IMAGE_STRUCTURE")
            if not (is_placed := crs and not file.transform.is_identity) and is_remote(raster.href):
                raise OSError("the file is not georeferenced")  # as a header is that was cut on its way
            return Layout(
                Grid(file.shape, file.transform, rasterio.CRS.from_user_input(crs)).geobox if is_placed else None,
                file.shape,
                file.dtypes,
                file.nodatavals,
                file.block_shapes[0],
                tuple(file.overviews(1)),
                file.mask_flag_enums[0] == [MaskFlags.per_dataset],
                structure.get("INTERLEAVE") == "PIXEL",
                "COMPRESSION" in structure or file.driver != "GTiff",
                file.driver,
            )

    return read_with_retries(read, raster.href, settings, raster.what)
