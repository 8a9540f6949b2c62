"""Daily mosaics of reflectance, for any window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox

from cubesr.blocks.windows import Read, origin_in
from cubesr.core.cube import SCL, UNCLASSIFIED
from cubesr.core.grid import Window, blocks_under, intersect_windows, relative_window, shape_of, shift_window
from cubesr.core.radiometry import reflectance_of
from cubesr.io.readers.assets import read_file, read_sample
from cubesr.io.readers.grids import window_of
from cubesr.io.readers.offset import judge
from cubesr.io.readers.scene import Scene

# GDAL approximates a warp anew for each window, so scenes of another zone are warped in fixed cells.
_WARP_CELL_PX = 512


@dataclass(frozen=True)
class SceneReader:
    """The pixels behind a cube from ``open_sentinel2``, or behind a slice of one."""

    days: Sequence[Sequence[Scene]]
    times: NDArray[np.datetime64]
    grid: GeoBox
    chunk_px: int
    token: str
    configured: Mapping[str, Any] = field(repr=False)  # GDAL settings, which may hold keys
    origin: tuple[int, int, int] = (0, 0, 0)  # of the slice, in (time, y, x)
    _judged: dict[tuple[str, int], tuple[float, float]] = field(default_factory=dict, repr=False)

    def __dask_tokenize__(self) -> object:
        return self.token, self.origin

    def array(self, name: str) -> da.Array:
        """One variable of the whole cube."""
        variable = _Variable(self, name)
        chunks, meta = (1, self.chunk_px, self.chunk_px), np.empty((0, 0, 0), variable.dtype)
        array: da.Array = da.from_array(variable, chunks, name=f"{name}-{self.token}", meta=meta, fancy=False)
        return array

    def behind(self, cube: xr.Dataset, names: Sequence[str]) -> "SceneReader | None":
        origin = origin_in(self, self.times, self.grid, cube, names)
        return origin and replace(self, origin=origin)

    def open(self, window: Window) -> Read:
        return partial(self.read, window)

    def read(self, window: Window, name: str, step: int) -> NDArray[Any]:
        """A day's mosaic. A pixel belongs, in all bands and the SCL, to the first scene that has red there."""
        window = shift_window(window, *self.origin[1:])
        scenes = [scene for scene in self.days[step + self.origin[0]] if self._touches(scene, window)]
        mosaic = np.zeros(shape_of(window), np.uint8) if name == SCL else np.full(shape_of(window), np.nan, np.float32)
        settled, filled = np.zeros((2, *mosaic.shape), bool)
        for scene in scenes:
            stored = self._stored(scene, name, window)
            if len(scenes) == 1 and (name == SCL or stored.any()):
                return stored if name == SCL else self._reflectance(scene, name, stored)
            owned = (self._stored(scene, "red", window) if len(scenes) > 1 and name != "red" else stored) != 0
            take = ~settled & (owned | (~filled & (stored != 0)))
            if take.any():
                np.copyto(mosaic, stored if name == SCL else self._reflectance(scene, name, stored), where=take)
            settled |= owned
            filled |= take
            if settled.all():
                break
        return mosaic

    @cached_property
    def _extents(self) -> dict[GeoBox, Window]:
        """Where each tile lies on the grid."""
        tiles = {scene.geobox for day in self.days for scene in day if scene.geobox}
        return {tile: window_of(tile, self.grid) for tile in tiles}

    def _touches(self, scene: Scene, window: Window) -> bool:
        return scene.geobox is None or all(shape_of(intersect_windows(self._extents[scene.geobox], window)))

    def _stored(self, scene: Scene, name: str, window: Window) -> NDArray[Any]:
        if name not in scene.assets:  # no SCL, so nothing is known against the pixels
            return np.where(self._stored(scene, "red", window) != 0, UNCLASSIFIED, 0).astype(np.uint8)
        if self.grid.crs == scene.crs:
            if name == SCL and (own := scene.assets[SCL].geobox) and own.crs == scene.crs and own.axis_aligned:
                return self._classes(scene, own, self.grid[window])
            return read_file(scene, name, self.grid[window], self.configured)
        stored = np.zeros(shape_of(window), np.uint8 if name == SCL else np.float32)
        for _, cell in blocks_under(window, self.grid.shape.yx, _WARP_CELL_PX):
            shared, warped = intersect_windows(cell, window), read_file(scene, name, self.grid[cell], self.configured)
            stored[relative_window(shared, window)] = warped[relative_window(shared, cell)]
        return stored

    def _classes(self, scene: Scene, own: GeoBox, wanted: GeoBox) -> NDArray[np.uint8]:
        """The SCL read on its own coarser grid and repeated, which is quicker than a warp."""
        around = own.enclosing(wanted.extent)
        t = around.transform
        rows = ((wanted.coords["y"].values - t.f) / t.e).astype(int)
        columns = ((wanted.coords["x"].values - t.c) / t.a).astype(int)
        return read_file(scene, SCL, around, self.configured).take(columns, 1).take(rows, 0)

    def _reflectance(self, scene: Scene, name: str, stored: NDArray[np.float32]) -> NDArray[np.float32]:
        asset = scene.assets[name]
        scale, offset = asset.scale, asset.offset
        if scale is None or offset is None:
            if not stored.any():
                return np.full_like(stored, np.nan)
            if (key := (scene.assets["red"].href, scene.assets["red"].index)) not in self._judged:
                self._judged[key] = judge(scene, partial(read_sample, scene, configured=self.configured))
            scale, offset = scale or self._judged[key][0], self._judged[key][1] if offset is None else offset
        values = reflectance_of(stored, scale, offset)
        values[stored == 0] = np.nan
        return values


class _Variable:
    """One variable as an array that Dask can slice."""

    ndim = 3

    def __init__(self, reader: SceneReader, name: str) -> None:
        self.reader, self.name = reader, name
        self.shape = (len(reader.days), *reader.grid.shape.yx)
        self.dtype = np.dtype(np.uint8 if name == SCL else np.float32)

    def __getitem__(self, index: tuple[int | slice, ...]) -> NDArray[Any]:
        index = (*index, slice(None), slice(None))[:3]
        steps, rows, columns = (np.arange(size)[part] for size, part in zip(self.shape, index, strict=True))
        shape = steps.shape + rows.shape + columns.shape
        if 0 in shape:
            return np.empty(shape, self.dtype)
        window = slice(int(rows.min()), int(rows.max()) + 1), slice(int(columns.min()), int(columns.max()) + 1)
        images = np.stack([self.reader.read(window, self.name, int(step)) for step in steps.flat])
        strides = (part.step if isinstance(part, slice) else None for part in index[1:])
        return images[:, *(slice(None, None, stride) for stride in strides)].reshape(shape)
