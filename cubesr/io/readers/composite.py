"""Daily composites of satellite reflectance, in which a pixel comes from the first scene that has it."""

import json
import logging
import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial
from importlib.util import find_spec
from itertools import chain, filterfalse
from typing import Any

import cachetools
import numpy as np
import shapely
import xarray as xr
from numpy.typing import NDArray
from odc.geo import Geometry
from odc.geo.geobox import GeoBox
from rasterio.enums import Resampling
from scipy import ndimage

from cubesr.blocks.cache import make_shared_cache
from cubesr.blocks.sources import Urgency
from cubesr.core.area import LON_LAT
from cubesr.core.bands import SCL
from cubesr.core.caching import cached_property
from cubesr.core.cube import EXPORT_KERNEL
from cubesr.core.grid import Window, shape_of, shift_window
from cubesr.core.provenance import ITEMS
from cubesr.core.radiometry import HIGHEST_REFLECTANCE, decode_band
from cubesr.core.scl import shows_ground
from cubesr.errors import InputError, ReadError, SourceError
from cubesr.io import exports
from cubesr.io.readers.access import LostFileError, Settings, is_remote
from cubesr.io.readers.assets import is_read_in_blocks, locate_parts, read_file, read_grid, read_header, resample_onto
from cubesr.io.readers.block_reader import Part
from cubesr.io.readers.downloads import start_download
from cubesr.io.readers.grids import choose_native_grid, enclose_grid, find_aligned_window, share_crs
from cubesr.io.readers.mosaic import FileRead, Mosaic, enclose_cells, join_cells
from cubesr.io.readers.offset import OffsetJudge, UnknownOffsetError
from cubesr.io.readers.scene import (
    SATURATION,
    Asset,
    NotSentinel2Error,
    Scene,
    describe_wrong_pixel,
    measure_pixel_m,
    with_packing,
)
from cubesr.io.readers.search import PARALLEL_REQUESTS, Source, describe_source
from cubesr.sensors import BANDS_20M, RGBN, SENTINEL2

_OWNING_BAND = "red"  # a pixel takes all its bands from the first scene that has this one, and a class for it
_FOOTPRINT_ERROR_PX = 8
_DEFECTIVE = 1  # the SCL's class of saturated or defective pixels
_CACHE_BYTES = 64 * 2**20  # of stored windows that another band's read will want
_CACHED_FACTS = 4096  # about files and scenes
_FAR_BELOW_BLACK, _NEAR_BLACK = -0.04, 0.001  # in reflectance
_WITNESSES = 3  # scenes of other days that are tried, to tell one missing file from a missing source

_log = logging.getLogger(__name__)  # not warnings, which are lost among threads


def check_reading(scale: float | None, engine: str, chunks: int) -> None:
    if not isinstance(chunks, int) or chunks < 1:
        raise InputError(f"chunks={chunks!r} must be the side of a chunk in pixels, such as 2048.")
    if scale is not None and not 0 < scale <= 1:
        raise InputError(f"scale={scale!r} must turn stored numbers into reflectance by multiplying, as 1e-4 does.")
    if engine not in ("odc", "stackstac"):
        raise InputError(f"engine={engine!r} is unknown. Use 'odc' or 'stackstac'.")
    if engine == "stackstac" and not find_spec("stackstac"):
        raise InputError("engine='stackstac' needs `pip install --no-deps stackstac`, which leaves pandas as it is.")


def skip_unusable(scenes: Sequence[Scene], roles: Sequence[str]) -> tuple[list[Scene], dict[str, str]]:
    """The usable scenes, and by its id why each other one is not. One bad scene does not end a job."""
    defects = {scene: defect for scene in scenes if (defect := _find_defect(scene, roles))}
    if defects:
        scene, defect = next(iter(defects.items()))
        if len(defects) == len(scenes):
            raise NotSentinel2Error(f"{scene.id} {defect}")
        warnings.warn(
            f"{len(defects)} scene(s) are left out (see attrs['skipped_items']). {scene.id} {defect}",
            stacklevel=3,
        )
    return [scene for scene in scenes if scene not in defects], {scene.id: defect for scene, defect in defects.items()}


def _find_defect(scene: Scene, roles: Sequence[str]) -> str | None:
    if missing := [role for role in roles if role not in scene.assets]:
        return (
            f"lacks the band(s) {missing}: it has no usable asset, file or layer named {missing[0]} or "
            f"{scene.sensor.get_band(missing[0]).name}. Add them or rename them."
        )
    sizes = [measure_pixel_m(grid) for role in RGBN if role in roles and (grid := scene.assets[role].geobox)]
    return describe_wrong_pixel(max(sizes, default=scene.declared_pixel_m), scene.sensor)  # type: ignore[type-var]


def build_reflectance_cube(
    scenes: Sequence[Scene],
    roles: Sequence[str],
    source: Source,
    skipped: Mapping[str, str],
    area: Geometry | None,
    crs: str | int | None,
    settings: Settings,
    *,
    engine: str,
    chunks: int,
    has_offset: bool | None = None,
    export_resampling: exports.Resampling = "auto",
    verify: bool = False,
) -> xr.Dataset:
    """The lazy cube of one sensor's usable scenes. ``skipped`` says by id why others were left out."""
    if engine == "stackstac":
        if any(scene.engine != "odc" or scene.assets[_OWNING_BAND].group is not None for scene in scenes):
            raise InputError("stackstac does not read NetCDF or Zarr. Leave engine= out.")
        scenes = [replace(scene, engine=engine) for scene in scenes]
    grid = choose_native_grid(scenes, area, crs)
    days = group_by_solar_day(scenes, grid)
    if verify and (faults := ReflectanceMosaic(days, roles, grid, settings, has_offset).find_faults()):
        days = [kept for day in days if (kept := [scene for scene in day if scene not in faults])]
        skipped = {**skipped, **{scene.id: str(error) for scene, error in faults.items()}}
    roles = [*roles, SCL] if any(SCL in scene.assets for scene in scenes) else roles
    times = [min(scene.time for scene in day).replace(nanosecond=0) for day in days]
    mosaic = ReflectanceMosaic(days, roles, grid, settings, has_offset, export_resampling)
    layers = [EXPORT_KERNEL] * any(map(mosaic.find_export, scenes))
    cube = replace(mosaic, roles=[*roles, *layers]).build_cube(times, chunks).set_coords(layers)
    cube.coords[ITEMS] = "time", np.array([json.dumps([scene.id for scene in day]) for day in days])
    cube.attrs = {"source": describe_source(source)} | ({"skipped_items": json.dumps(skipped)} if skipped else {})
    return cube if export_resampling == "auto" else cube.assign_attrs(export_resampling=export_resampling)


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
    export_resampling: exports.Resampling = "auto"

    def read(self, name: str, step: int, window: Window) -> NDArray[Any]:
        scenes = self.find_scenes(step, window)
        if len(scenes) == 1:
            return self._read_pass(scenes[0], name, window)
        composite, shown = np.full(shape_of(window), _get_fill(name)), np.zeros(shape_of(window), np.uint8)
        unowned = np.ones(composite.shape, bool)
        for scene in scenes:
            if not unowned.any():
                break
            (inner,) = ndimage.find_objects(unowned.view(np.uint8))
            part = shift_window(inner, window[0].start, window[1].start)
            values, owns = self._read_share(scene, name, part, shown[inner])
            take = unowned[inner] & (owns | ~_has_data(composite[inner]))
            np.copyto(composite[inner], values, where=take)
            unowned[inner] &= ~owns
        return composite

    def _read_share(self, scene: Scene, name: str, window: Window, shown: NDArray[np.uint8]) -> tuple[Any, Any]:
        """A scene's values, and the pixels that it keeps from later scenes. Its classes fill the gaps of ``shown``."""
        if name == SCL:
            return (classes := self._read_pass(scene, SCL, window)), _has_data(classes)
        owning = self._read_pass(scene, _OWNING_BAND, window, keep=True)
        values, owns = owning if name == _OWNING_BAND else self._read_pass(scene, name, window), _has_data(owning)
        if SCL in self.roles:
            classes = self._read_pass(scene, SCL, window)
            if shown.any():  # an SCL that reaches beyond its bands must not vouch for another scene's cloud
                values = np.where(shows_ground(shown) & ~shows_ground(classes), _get_fill(name), values)
            np.copyto(shown, classes, where=shown == 0)
            owns &= _has_data(classes)
        return values, owns

    def list_files(self, name: str, step: int, window: Window) -> Iterator[FileRead]:
        scenes, unseen = self.find_scenes(step, window), shapely.box(*_get_bounds(window))
        for scene in scenes:
            roles = {name} if len(scenes) == 1 or name == SCL else {name, _OWNING_BAND, SCL}
            roles |= {SATURATION if SCL in scene.assets else _OWNING_BAND} if SCL in roles else set()
            left, top, right, bottom = unseen.bounds
            part = np.s_[math.floor(top) : math.ceil(bottom), math.floor(left) : math.ceil(right)]
            grid = self.grid[part if self.grid.crs == scene.crs else enclose_cells(self.grid, part)]
            for role in roles & scene.assets.keys():
                for asset in scene.assets[role].tiles or [scene.assets[role]]:
                    if is_read_in_blocks(scene, asset) and (scene, role) not in self._left_out:
                        yield asset.href, partial(self._locate_parts, scene, role, asset, grid)
            if scene is scenes[-1] or not (unseen := unseen.difference(self._outline(scene))).area:
                break

    def _locate_parts(self, scene: Scene, role: str, asset: Asset, grid: GeoBox) -> list[Part]:
        if role == _OWNING_BAND:
            self._confirm(scene)  # while GDAL has the header at hand
        return locate_parts(self.blocks, asset, grid, f"{role} of item {scene.id}")

    def prefetch(self, name: str, step: int, window: Window, urgency: Urgency) -> None:
        super().prefetch(name, step, window, urgency)
        for scene in self.find_scenes(step, window) if name == _OWNING_BAND and urgency < Urgency.NEXT_TASK else ():
            if scene.is_doubtful and is_remote(href := scene.assets[name].href):
                start_download(href, partial(self._judge_offset, scene), urgency)

    def _judge_offset(self, scene: Scene) -> None:
        if (confirmed := self._confirm(scene)).is_doubtful:
            self._judge.find_radiometry(confirmed)

    def find_faults(self) -> dict[Scene, Exception]:
        """The scenes that reading would leave out, by opening all their files and judging their offsets."""

        def find_fault(scene: Scene) -> Exception | None:
            try:
                for role in scene.assets:
                    self._read_grid((scene, role))
                if scene.is_doubtful:
                    self._judge_offset(scene)
            except (LostFileError, UnknownOffsetError) as error:
                return error if all(map(find_fault, scene.twins)) else None
            return None

        scenes = list(chain.from_iterable(self.days))
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            faults = {scene: error for scene, error in zip(scenes, pool.map(find_fault, scenes), strict=True) if error}
        for scene, error in faults.items():
            if len(faults) == len(scenes) or not self._can_leave_out(scene, error):
                raise error
        return faults

    def _read_pass(self, scene: Scene, role: str, window: Window, keep: bool = False) -> NDArray[Any]:
        """From the scene or else a twin. One that is gone or corrupt, or whose offset nothing tells, is left out."""
        versions: Iterable[Scene] = (scene, *scene.twins)
        if scene.twins and role != SCL:  # all bands from one, since processings differ by up to a pixel in position
            versions = chain(filter(self._is_intact, versions), filterfalse(self._is_intact, versions))
        errors: list[Exception] = []
        for version in versions if (scene, role) not in self._left_out else ():
            try:
                return self._read_scene(version if role == SCL else self._confirm(version), role, window, keep)
            except (ReadError, UnknownOffsetError) as error:
                errors.append(error)
        for problem in errors:
            if not self._can_leave_out(scene, problem):
                raise problem
        if errors:
            if not any((scene, other) in self._left_out for other in scene.assets):
                _log.warning("%s is left out, and other dates are used. %s", scene.id, errors[0])
            self._left_out.add((scene, role))
        return np.full(shape_of(window), _get_fill(role))

    def _can_leave_out(self, scene: Scene, problem: Exception) -> bool:
        """Only for a lasting fault of this scene alone. An outage must never become a hole."""
        if isinstance(problem, LostFileError):
            return any(map(self._can_open, self._list_neighbours(scene)[:_WITNESSES]))
        return isinstance(problem, UnknownOffsetError) and any(self._judge.find_references(scene))

    def _read_scene(self, scene: Scene, role: str, window: Window, keep: bool) -> NDArray[Any]:
        if role == EXPORT_KERNEL or (role != SCL and self.find_export(scene, role)):
            read_cell = partial(self._read_export, scene, role, keep=keep)
            return join_cells(self.grid, window, lambda cell: read_cell(self.grid[cell]), _get_fill(role).dtype)
        if role not in scene.assets:
            if role != SCL:
                return np.full(shape_of(window), _get_fill(role))
            # Without an SCL, nothing is known against the pixels.
            has_data = _has_data(self._read_scene(self._confirm(scene), _OWNING_BAND, window, keep=True))
            return has_data * np.uint8(SENTINEL2.mask.unclassified)
        wanted, is_coarse = self.grid[window], self._is_coarse(scene, role)
        own = self._get_grid(scene, role) if is_coarse or role == SCL else None
        if own and share_crs(self.grid, own) and own.axis_aligned:
            around = own.enclosing(wanted.extent)
            return _repeat_pixels(self._resample(scene, role, around, keep), around, wanted)
        if is_coarse:
            coarse = GeoBox.from_bbox(self.grid.boundingbox, resolution=scene.sensor.get_band(role).pixel_m)
            under = enclose_grid(wanted, coarse, margin=0)
            return _repeat_pixels(self._warp(scene, role, coarse, under, keep), coarse[under], wanted)
        if self.grid.crs != scene.crs:
            return self._warp(scene, role, self.grid, window, keep)
        return self._resample(scene, role, wanted, keep)

    def _get_grid(self, scene: Scene, role: str) -> GeoBox:
        return scene.assets[role].geobox or self._read_grid((scene, role))

    def _is_coarse(self, scene: Scene, role: str) -> bool:
        """Whether a band of 20 m is stored so, and not on the grid of the finer ones."""
        return role in BANDS_20M and measure_pixel_m(self._get_grid(scene, role)) > 1.5 * scene.sensor.pixel_m

    def _warp(self, scene: Scene, role: str, grid: GeoBox, window: Window, keep: bool) -> NDArray[Any]:
        def read_cell(cell: Window) -> NDArray[Any]:
            return self._resample(scene, role, grid[cell], keep)

        return join_cells(grid, window, read_cell, _get_fill(role).dtype)

    def find_export(self, scene: Scene, role: str = _OWNING_BAND) -> exports.Export | None:
        """If a band may have been warped off Sentinel-2's grid, onto another than the cube's."""
        own = scene.assets[_OWNING_BAND].geobox
        if own is None or role not in scene.assets or find_aligned_window(self.grid, own):
            return None
        return exports.find_file_export(own, self.export_resampling) if scene.assets[role].geobox == own else None

    def _read_export(self, scene: Scene, role: str, cell: GeoBox, keep: bool) -> NDArray[Any]:
        read_guide = partial(self._decode, scene, _OWNING_BAND, keep=True)
        patch, finding = exports.judge_cell(self.find_export(scene), cell, read_guide)
        if role == EXPORT_KERNEL:
            return np.full(cell.shape.yx, finding.code, np.uint8)
        if patch is None or not finding.is_nearest:
            return self._resample(scene, role, cell, keep, Resampling.lanczos)
        return patch.restore_values(self._decode(scene, role, patch.grid.geobox, keep), finding)

    def _resample(
        self, scene: Scene, role: str, grid: GeoBox, keep: bool, kernel: Resampling = Resampling.cubic
    ) -> NDArray[Any]:
        """No-data is found on the file's own pixels, before any warp."""
        own = scene.assets[role].geobox
        if own is None or not find_aligned_window(grid, own):
            own = self._read_grid((scene, role))
            if role in RGBN and (defect := describe_wrong_pixel(measure_pixel_m(own), scene.sensor)):
                raise SourceError(f"{scene.id} {defect}")
        resampling = Resampling.nearest if role == SCL else kernel
        return resample_onto(
            grid, own, lambda part: self._decode(scene, role, own[part], keep), _get_fill(role), resampling
        )

    def _decode(self, scene: Scene, role: str, grid: GeoBox, keep: bool) -> NDArray[Any]:
        asset = scene.assets[role]
        if role == SCL:
            stored = read_file(scene, role, grid, self.settings, self.blocks)
            classes = asset.to_classes(np.where(stored == asset.nodata, 0, stored) if asset.nodata else stored)
            if flags := scene.assets.get(SATURATION):
                is_defective = flags.to_classes(read_file(scene, SATURATION, grid, self.settings, self.blocks)) > 0
                classes[is_defective & shows_ground(classes)] = _DEFECTIVE
            return classes
        stored = self._read_stored(scene, role, grid, keep)
        others = [] if self._is_coarse(scene, role) else [other for other in RGBN if other != role]

        def read_others() -> list[NDArray[Any]]:
            return [self._read_stored(scene, other, grid, keep=True) for other in others]

        scale, offset = asset.scale, asset.offset
        if scale is None or offset is None:
            if not (stored > 0).any() and not any((other > 0).any() for other in read_others()):
                return np.full(stored.shape, _get_fill(role))  # an empty scene cannot be judged
            scale, offset = self._judge.find_radiometry(scene)
        values = decode_band(stored, scale, offset, asset.nodata, read_others, roles=[role, *others])
        if scene.sensor is SENTINEL2 and role in RGBN and _looks_implausible(values[::4, ::4], scene, role, offset):
            self._judge.check_units(scene, scale, offset)
        return values

    def _confirm_item(self, scene: Scene) -> Scene:
        """An item's scene, as the header of its red file corrects it. That of ESA's JPEG 2000 adds nothing."""
        red = scene.assets[_OWNING_BAND]
        if not scene.is_item or scene.engine == "zarr" or red.href.endswith(".jp2"):
            return scene
        header = read_header(red.reveal_href(), self.settings, f"{_OWNING_BAND} of item {scene.id}")
        if defect := describe_wrong_pixel(measure_pixel_m(header.geobox), scene.sensor):
            raise SourceError(f"{scene.id} {defect}")
        changes: dict[str, Any] = {"alpha": header.alpha, "crs": header.crs}
        declared = header.get_packing(0)
        if declared != (1, 0) or red.scale == SENTINEL2.scale:
            packing = (SENTINEL2.scale, red.offset or 0.0) if declared == (1, 0) else declared
            own = with_packing(red, scene.id, header.dtype, *packing, None)
            # A header may give a scale and be silent on the offset, so only the pixels can rule the item's out.
            offset = red.offset if scene.is_overridden or red.offset == own.offset else own.offset or None
            changes |= {"scale": own.scale, "offset": offset}
        if all(getattr(red, key) == value for key, value in changes.items()):
            return scene
        bands = {role: replace(asset, **changes) for role, asset in scene.bands.items()}
        return replace(scene, assets={**scene.assets, **bands})

    def _read_stored(self, scene: Scene, role: str, grid: GeoBox, keep: bool) -> NDArray[Any]:
        """A window with a zero is kept too, since the other bands will ask for it if they have one."""
        (cache, lock), key = self._stored_windows, (scene, role, grid.shape.yx, grid.transform)
        with lock:
            stored = cache.get(key)
        if stored is None:
            stored = read_file(scene, role, grid, self.settings, self.blocks)
            if keep or not stored.min() > 0:
                stored = stored.astype(np.float32, copy=False)  # zeros are judged in this precision, whatever the file
                with lock, suppress(ValueError):  # it is larger than the cache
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
        """Whether the files of its finest bands open now."""
        try:
            return all(read_grid(scene, role, self.settings, self.blocks) is not None for role in RGBN)
        except (ReadError, SourceError):
            return False

    def _find_outline(self, scene: Scene) -> shapely.Geometry:
        """The ground that a scene says it covers, in the cube's pixels."""
        outline = self.grid.project(
            Geometry(scene.footprint, LON_LAT) if scene.declared_footprint else self.grid.extent
        )
        outline = outline.geom.buffer(_FOOTPRINT_ERROR_PX)
        return outline.intersection(self.grid.project(scene.geobox.extent).geom) if scene.geobox else outline

    @cached_property
    def _outline(self) -> Callable[[Scene], shapely.Geometry]:
        return make_shared_cache(self._find_outline, _CACHED_FACTS)

    @cached_property
    def _confirm(self) -> Callable[[Scene], Scene]:
        return make_shared_cache(self._confirm_item, _CACHED_FACTS)

    @cached_property
    def _is_intact(self) -> Callable[[Scene], bool]:
        return make_shared_cache(self._can_open, _CACHED_FACTS)

    @cached_property
    def _read_grid(self) -> Callable[[tuple[Scene, str]], GeoBox]:
        return make_shared_cache(lambda key: read_grid(key[0], key[1], self.settings, self.blocks), _CACHED_FACTS)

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


def _looks_implausible(values: NDArray[np.float32], scene: Scene, role: str, offset: float) -> bool:
    """Whether a window gives cause to check the units of its whole scene, which takes more reads."""
    lowest, highest = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
    if scene.is_overridden and not offset and role == "red" and SCL in scene.assets and lowest > -SENTINEL2.offset:
        return True  # nothing is dark, as if the offset were still there
    return bool(lowest < _FAR_BELOW_BLACK or highest < _NEAR_BLACK or highest > HIGHEST_REFLECTANCE)


def _repeat_pixels(values: NDArray[Any], own: GeoBox, grid: GeoBox) -> NDArray[Any]:
    """Nearest neighbour between upright grids of one CRS, which is quicker than a warp."""
    rows = ((grid.coords["y"].values - own.transform.f) / own.transform.e).astype(int)
    columns = ((grid.coords["x"].values - own.transform.c) / own.transform.a).astype(int)
    return values.take(columns, 1).take(rows, 0)


def _get_bounds(window: Window) -> tuple[int, int, int, int]:
    ys, xs = window
    return xs.start, ys.start, xs.stop, ys.stop


def _get_fill(role: str) -> Any:
    return np.uint8(0) if role in (SCL, EXPORT_KERNEL) else np.float32(np.nan)


def _has_data(values: NDArray[Any]) -> NDArray[np.bool_]:
    return values != 0 if values.dtype == np.uint8 else ~np.isnan(values)
