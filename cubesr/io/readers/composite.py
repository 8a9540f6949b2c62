"""Daily composites of satellite reflectance, in which a pixel comes from the first scene that has it."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property, partial
from itertools import chain, filterfalse
from typing import Any

import cachetools
import numpy as np
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from rasterio.enums import Resampling

from cubesr.blocks.cache import make_shared_cache
from cubesr.core.area import LON_LAT
from cubesr.core.bands import SCL
from cubesr.core.grid import Window, shape_of
from cubesr.core.radiometry import decode_band
from cubesr.errors import ReadError, SourceError
from cubesr.io.readers.access import MissingFileError
from cubesr.io.readers.assets import read_file, read_grid, resample_onto
from cubesr.io.readers.grids import find_aligned_window
from cubesr.io.readers.mosaic import Mosaic
from cubesr.io.readers.offset import OffsetJudge, UnknownOffsetError
from cubesr.io.readers.scene import Scene, describe_wrong_pixel, measure_pixel_m
from cubesr.sensors import RGBN, SENTINEL2

_OWNING_BAND = "red"  # a pixel takes all its bands and its class from the first scene that has this one
_CACHE_BYTES = 64 * 2**20  # of stored windows that another band's read will want
_CACHED_FACTS = 4096  # about files and scenes
_WITNESSES = 3  # scenes of other days that are tried, to tell one missing file from a missing source

_log = logging.getLogger(__name__)  # not warnings, which are lost among threads


def group_by_solar_day(scenes: Sequence[Scene], grid: GeoBox) -> list[list[Scene]]:
    """Each day's scenes, best first. Other processings of a scene become its twins."""
    longitude = grid.extent.centroid.to_crs(LON_LAT).coords[0][0]
    days: dict[date, list[Scene]] = defaultdict(list)

    def rank_scene(scene: Scene) -> tuple[Any, ...]:
        native = scene.crs is not None and grid.crs == scene.crs
        return native, not scene.is_doubtful, SCL in scene.assets, scene.baseline or 0, scene.generated, scene.id

    for scene in sorted(scenes, key=rank_scene, reverse=True):
        day = days[(scene.time + timedelta(hours=longitude / 15)).date()]
        if (at := next((at for at, better in enumerate(day) if _is_twin(scene, better)), None)) is None:
            day.append(scene)
        else:
            day[at] = replace(day[at], twins=(*day[at].twins, scene))
    return [days[day] for day in sorted(days)]


def _is_twin(scene: Scene, better: Scene) -> bool:
    """The same pass over the same tile. One that shows other ground is the pass's second half."""
    return (
        (better.tile, better.geobox) == (scene.tile, scene.geobox)
        and abs(better.time - scene.time) < timedelta(minutes=30)
        and scene.footprint.difference(better.footprint).area <= 0.002 * scene.footprint.area
    )


@dataclass(frozen=True, eq=False, repr=False)
class ReflectanceMosaic(Mosaic):
    """Bands as float32 reflectance with NaN for no data, and the SCL as uint8 with 0."""

    has_offset: bool | None  # of the scenes that nothing else settles

    def read(self, name: str, step: int, window: Window) -> NDArray[Any]:
        scenes = self.find_scenes(step, window)
        if len(scenes) == 1:
            return self._read_pass(scenes[0], name, window)
        composite = np.full(shape_of(window), _get_fill(name))
        owned, filled = np.zeros((2, *composite.shape), bool)
        for scene in scenes:
            owning = self._read_pass(scene, _OWNING_BAND, window, keep=True)
            values = owning if name == _OWNING_BAND else self._read_pass(scene, name, window)
            take = ~owned & (_has_data(owning) | (~filled & _has_data(values)))
            np.copyto(composite, values, where=take)
            owned |= _has_data(owning)
            filled |= take
            if owned.all():
                break
        return composite

    def _read_pass(self, scene: Scene, role: str, window: Window, keep: bool = False) -> NDArray[Any]:
        """From the scene or else a twin. A scene that is gone, or whose offset nothing tells, is left out."""
        versions: Iterable[Scene] = (scene, *scene.twins)
        if scene.twins and role != SCL:  # all bands from one, since processings differ by up to a pixel in position
            versions = chain(filter(self._is_intact, versions), filterfalse(self._is_intact, versions))
        errors: list[Exception] = []
        for version in versions if (scene, role) not in self._left_out else ():
            try:
                return self._read_scene(version, role, window, keep)
            except (ReadError, UnknownOffsetError) as error:
                errors.append(error)
        for problem in errors:
            if not self._can_leave_out(scene, problem):
                raise problem
        if errors:
            self._left_out.add((scene, role))
            _log.warning("%s is left out, and other dates are used. %s", scene.id, errors[0])
        return np.full(shape_of(window), _get_fill(role))

    def _can_leave_out(self, scene: Scene, problem: Exception) -> bool:
        """Only for a lasting fault of this scene alone. An outage must never become a hole."""
        if isinstance(problem, MissingFileError):
            return any(map(self._can_open, self._list_neighbours(scene)[:_WITNESSES]))
        return isinstance(problem, UnknownOffsetError) and any(self._judge.find_references(scene))

    def _read_scene(self, scene: Scene, role: str, window: Window, keep: bool) -> NDArray[Any]:
        if role not in scene.assets:  # no SCL, so nothing is known against the pixels
            has_data = _has_data(self._read_scene(scene, _OWNING_BAND, window, keep=True))
            return has_data * np.uint8(SENTINEL2.mask.unclassified)
        if self.grid.crs != scene.crs:
            return self.join_cells(
                window, lambda cell: self._resample(scene, role, self.grid[cell], keep), _get_fill(role).dtype
            )
        wanted, own = self.grid[window], scene.assets[role].geobox
        if not (role == SCL and own and own.crs == scene.crs and own.axis_aligned):
            return self._resample(scene, role, wanted, keep)
        # Reading the SCL on its own coarser grid and repeating it is quicker than a warp.
        around = own.enclosing(wanted.extent)
        rows = ((wanted.coords["y"].values - around.transform.f) / around.transform.e).astype(int)
        columns = ((wanted.coords["x"].values - around.transform.c) / around.transform.a).astype(int)
        return self._resample(scene, role, around, keep).take(columns, 1).take(rows, 0)

    def _resample(self, scene: Scene, role: str, grid: GeoBox, keep: bool) -> NDArray[Any]:
        """No-data is found on the file's own pixels, before any warp."""
        own = scene.assets[role].geobox
        if own is None or not find_aligned_window(grid, own):
            own = self._read_grid((scene, role))
            if role in RGBN and (defect := describe_wrong_pixel(measure_pixel_m(own))):
                raise SourceError(f"{scene.id} {defect}")
        resampling = Resampling.nearest if role == SCL else Resampling.cubic
        return resample_onto(
            grid, own, lambda part: self._decode(scene, role, own[part], keep), _get_fill(role), resampling
        )

    def _decode(self, scene: Scene, role: str, grid: GeoBox, keep: bool) -> NDArray[Any]:
        asset = scene.assets[role]
        if role == SCL:
            stored = read_file(scene, role, grid, self.settings)
            return asset.to_classes(np.where(stored == asset.nodata, 0, stored) if asset.nodata else stored)
        stored, others = self._read_stored(scene, role, grid, keep), [other for other in RGBN if other != role]

        def read_others() -> list[NDArray[np.float32]]:
            return [self._read_stored(scene, other, grid, keep=True) for other in others]

        scale, offset = asset.scale, asset.offset
        if scale is None or offset is None:
            if not (stored > 0).any() and not any((other > 0).any() for other in read_others()):
                return np.full_like(stored, np.nan)  # an empty scene cannot be judged
            judged = self._judge.find_radiometry(scene)
            scale, offset = scale or judged[0], judged[1] if offset is None else offset
        return decode_band(stored, scale, offset, asset.nodata, read_others, roles=[role, *others])

    def _read_stored(self, scene: Scene, role: str, grid: GeoBox, keep: bool) -> NDArray[np.float32]:
        """A window with a zero is kept too, since the other bands will ask for it if they have one."""
        (cache, lock), key = self._stored_windows, (scene, role, grid)
        with lock:
            stored = cache.get(key)
        if stored is None:
            stored = read_file(scene, role, grid, self.settings)
            if stored.nbytes <= _CACHE_BYTES and (keep or not stored.all()):
                with lock:
                    cache[key] = stored
        return stored

    def _list_neighbours(self, scene: Scene) -> list[Scene]:
        """The scenes of other days on the same ground: those of its tile first, and the nearest in time."""
        others = [
            other
            for day in self.days
            for other in day
            if abs(other.time - scene.time) > timedelta(hours=12) and other.footprint.intersects(scene.footprint)
        ]
        return sorted(others, key=lambda other: (other.geobox != scene.geobox, abs(other.time - scene.time)))

    def _can_open(self, scene: Scene) -> bool:
        """Whether the files of all its bands open now."""
        try:
            return all(read_grid(scene, role, self.settings) is not None for role in scene.bands)
        except (ReadError, SourceError):
            return False

    @cached_property
    def _is_intact(self) -> Callable[[Scene], bool]:
        return make_shared_cache(self._can_open, _CACHED_FACTS)

    @cached_property
    def _read_grid(self) -> Callable[[tuple[Scene, str]], GeoBox]:
        return make_shared_cache(lambda key: read_grid(key[0], key[1], self.settings), _CACHED_FACTS)

    @cached_property
    def _judge(self) -> OffsetJudge:
        sample = partial(read_file, settings=self.settings, sample=True)
        return OffsetJudge(sample, self._read_grid, self._list_neighbours, self.has_offset)

    @cached_property
    def _stored_windows(self) -> tuple[MutableMapping[Any, NDArray[np.float32]], threading.Lock]:
        return cachetools.LRUCache(_CACHE_BYTES, lambda window: window.nbytes), threading.Lock()

    @cached_property
    def _left_out(self) -> set[tuple[Scene, str]]:
        return set()


def _get_fill(role: str) -> Any:
    return np.uint8(0) if role == SCL else np.float32(np.nan)


def _has_data(values: NDArray[Any]) -> NDArray[np.bool_]:
    return values != 0 if values.dtype == np.uint8 else ~np.isnan(values)
