"""Each day's scenes on one grid, as a lazy cube."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from typing import Any

import numpy as np
import xarray as xr
from dask.base import tokenize
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox

from cubesr.blocks.sources import Urgency, make_lazy_arrays
from cubesr.core.bands import SCL
from cubesr.core.caching import cached_property
from cubesr.core.cube import EXPORT_KERNEL, EXPORT_KERNEL_ATTRS
from cubesr.core.grid import Grid, Window, full_window, intersect_windows, iter_blocks_under, relative_window, shape_of
from cubesr.io.readers.access import LostFileError, Settings, count_connections, fingerprint_file, is_remote
from cubesr.io.readers.block_cache import BlockCache
from cubesr.io.readers.block_reader import BlockReader, Part
from cubesr.io.readers.downloads import start_download
from cubesr.io.readers.grids import enclose_grid
from cubesr.io.readers.scene import Scene

# GDAL approximates a warp anew for each window, so warps are made in fixed cells of the cube's grid.
CELL_PX = 512
# A file's address, and a function that tells from its header which parts of it a read takes.
FileRead = tuple[str, Callable[[], list[Part]]]


@dataclass(frozen=True, eq=False, repr=False)
class Mosaic(ABC):
    """The source of a cube's pixels. A subclass says how the scenes of a day are resampled and joined."""

    days: Sequence[Sequence[Scene]]  # each day's scenes, in the order in which they fill it
    roles: Sequence[str]
    grid: GeoBox
    settings: Settings
    cache: BlockCache = field(default_factory=BlockCache, kw_only=True)

    @abstractmethod
    def read(self, name: str, step: int, window: Window) -> NDArray[Any]:
        """The (y, x) pixels of one variable on one day."""

    @abstractmethod
    def list_files(self, name: str, step: int, window: Window) -> Iterator[FileRead]:
        """What ``read`` will probably take from files."""

    def prefetch(self, name: str, step: int, window: Window, urgency: Urgency) -> None:
        def fetch(locate: Callable[[], list[Part]]) -> None:
            for part in locate():
                self.blocks.prefetch(part, urgency)

        for href, locate in self.list_files(name, step, window):
            if is_remote(href):
                start_download(href, partial(fetch, locate), urgency)

    def count_download_bytes(self, reads: Iterable[tuple[str, int, Window]]) -> int:
        """From the files' headers."""
        by_file = defaultdict(list)
        for href, locate in (file for read in reads for file in self.list_files(*read) if is_remote(file[0])):
            by_file[href].append(locate)

        def count(href: str) -> int:
            with suppress(LostFileError):
                return self.blocks.count_bytes([part for locate in by_file[href] for part in locate()])
            return 0

        with ThreadPoolExecutor(min(map(count_connections, by_file), default=1)) as pool:
            return sum(pool.map(count, by_file))

    @cached_property
    def is_remote(self) -> bool:
        return any(is_remote(asset.href) for day in self.days for scene in day for asset in scene.assets.values())

    @cached_property
    def blocks(self) -> BlockReader:
        return BlockReader(self.settings, self.cache)

    def build_cube(self, times: Sequence[Any], chunk_px: int) -> xr.Dataset:
        # The token covers all that the pixels depend on, since a store is resumed only if it is unchanged.
        options = [getattr(self, option.name) for option in fields(self)[len(fields(Mosaic)) :]]
        scenes = json.dumps([[_identify_scene(scene) for scene in day] for day in self.days])
        token = tokenize(scenes, self.grid, chunk_px, options)
        dtypes = {role: np.uint8 if role in (SCL, EXPORT_KERNEL) else np.float32 for role in self.roles}
        arrays = make_lazy_arrays(self, dtypes, (len(self.days), *self.grid.shape.yx), chunk_px=chunk_px, token=token)
        variables = {
            role: (
                ("time", "y", "x"),
                array,
                {SCL: {}, EXPORT_KERNEL: EXPORT_KERNEL_ATTRS}.get(role, {"nodata": np.nan}),
            )
            for role, array in arrays.items()
        }
        return Grid.from_geobox(self.grid).label(xr.Dataset(variables, {"time": np.array(times, "M8[ns]")}))

    def find_scenes(self, step: int, window: Window) -> list[Scene]:
        """The scenes of a day that may touch a window."""
        return [
            scene
            for scene in self.days[step]
            if scene.geobox is None or all(shape_of(intersect_windows(self._extents[scene], window)))
        ]

    @cached_property
    def _extents(self) -> dict[Scene, Window]:
        enclose = lru_cache(None)(lambda tile: enclose_grid(tile, self.grid))
        return {scene: enclose(scene.geobox) for day in self.days for scene in day if scene.geobox}

    def __getstate__(self) -> dict[str, Any]:
        """What is cached in memory stays in its process."""
        return {option.name: getattr(self, option.name) for option in fields(self)}


def join_cells(grid: GeoBox, window: Window, read_cell: Callable[[Window], NDArray[Any]], dtype: Any) -> NDArray[Any]:
    """Any window of a grid, from the whole cells that it touches."""
    image = np.empty(shape_of(window), dtype)
    for _, cell in iter_blocks_under(window, grid.shape.yx, CELL_PX):
        shared = intersect_windows(cell, window)
        image[relative_window(shared, window)] = read_cell(cell)[relative_window(shared, cell)]
    return image


def enclose_cells(grid: GeoBox, window: Window) -> Window:
    """The whole cells that a window touches."""
    ys, xs = (slice(span.start - span.start % CELL_PX, span.stop + -span.stop % CELL_PX) for span in window)
    return intersect_windows((ys, xs), full_window(grid.shape.yx))


def _identify_scene(scene: Scene) -> list[object]:
    assets = [
        [role, fingerprint_file(each.href), each.index, each.step, each.crs, asset.scale, asset.offset]
        for role, asset in scene.assets.items()
        for each in asset.tiles or [asset]
    ]
    return [scene.id, scene.engine, assets, *map(_identify_scene, scene.twins)]
