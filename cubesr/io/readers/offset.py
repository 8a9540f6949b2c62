"""Telling the scale and ESA's +1000 offset from a scene's pixels where its metadata cannot, and checking both."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox

from cubesr.blocks.cache import make_shared_cache
from cubesr.core.bands import SCL
from cubesr.core.nodata import find_nodata
from cubesr.core.radiometry import HIGHEST_REFLECTANCE, check_reflectance, guess_white
from cubesr.errors import InputError, ReadError, SourceError
from cubesr.io.readers.scene import Scene
from cubesr.sensors import SENTINEL2

_BANDS = ("red", "blue", "nir")
_SAMPLE_PX = 512
_ENOUGH_PIXELS = 50
_REFERENCES = 12  # neighbouring dates to compare with, of which many may be cloudy
_VOTES = 3
_CACHED_SCENES = 4096
# How far the same clear ground may differ between dates, in each of _BANDS. Under half of the offset.
_SAME_GROUND = (0.03, 0.03, 0.045)

_log = logging.getLogger(__name__)


class UnknownOffsetError(SourceError):
    """Nothing tells whether a scene carries the offset."""


class OffsetJudge:
    """Judges each scene once, on an overview of all of it, so that the verdict does not depend on the window."""

    def __init__(
        self,
        read_sample: Callable[[Scene, str, GeoBox], NDArray[np.float32]],
        read_grid: Callable[[tuple[Scene, str]], GeoBox],
        list_neighbours: Callable[[Scene], Sequence[Scene]],
        has_offset: bool | None,
    ) -> None:
        self._read_sample, self._read_grid, self._list_neighbours = read_sample, read_grid, list_neighbours
        self._has_offset = has_offset
        self._judge_alone = make_shared_cache(self._judge_by_own_pixels, _CACHED_SCENES)
        self._judge = make_shared_cache(self._judge_by_all_evidence, _CACHED_SCENES)
        self.check_units = make_shared_cache(self._check_units, _CACHED_SCENES)

    def find_radiometry(self, scene: Scene) -> tuple[float, float]:
        """The scale and the offset: by the scene's own pixels, else its neighbours', else the user's word."""
        scale, offset = self._judge(scene)
        if offset is None:
            raise UnknownOffsetError(
                f"Neither the metadata nor the pixels of {scene.id} tell whether its values carry ESA's +1000 offset. "
                "Pass has_offset=True or False (--has-offset, --no-has-offset) for all such scenes, or "
                f"has_offset={{{scene.id!r}: ...}} for this one. ESA's own files carry it from baseline 04.00 on, and "
                "harmonised ones never."
            )
        return scale, offset

    def find_references(self, scene: Scene) -> Iterator[tuple[Scene, float, float]]:
        """The nearest scenes that are settled by their metadata or their own pixels, with their scale and offset."""
        neighbours = self._list_neighbours(scene)
        # Doubtful neighbours must be read to be of use, so few are tried, and none if the user has answered.
        doubtful = neighbours[:_REFERENCES] if self._has_offset is None else []
        for other in islice((n for n in neighbours if not n.is_doubtful or n in doubtful), 2 * _REFERENCES):
            with suppress(ReadError, SourceError):
                scale, offset = self._judge_alone(other)
                if offset is not None:
                    yield other, scale, offset

    def _check_units(self, scene: Scene, scale: float, offset: float) -> None:
        """Refuse a scene that this scale and offset do not turn into reflectance."""
        stored, classes = self._sample_scene(scene, self._choose_sample_grid(scene))
        try:
            check_reflectance(np.where(stored == 0, np.nan, stored * scale + offset))
        except InputError as error:
            fitting = SENTINEL2.scale if np.nanmax(stored) > HIGHEST_REFLECTANCE else 1
            if scale != fitting:
                remedy = f"Pass scale={fitting:g}"
            elif offset:
                remedy = f"Pass has_offset={{{scene.id!r}: False}}"
            else:
                remedy = "Export it again as reflectance or as reflectance x 10000"
            raise SourceError(
                f"{scene.id} is no reflectance with a scale of {scale:g} and an offset of {offset or 0:g}. "
                f"{str(error).partition('. ')[0]}. {remedy}, or leave it out with exclude=."
            ) from None
        if scene.is_overridden and not offset and _judge_sample(stored, classes, scale):
            _log.warning("has_offset= says that %s has no offset, and its vegetation shows one.", scene.id)

    def _judge_by_all_evidence(self, scene: Scene) -> tuple[float, float | None]:
        scale, offset = self._judge_alone(scene)
        if offset is None:
            offset = self._judge_by_neighbours(scene, scale)
        if offset is None and scale == 1 and self._has_offset is None:  # reflectance, as it would be in memory
            return scale, 0.0
        if self._has_offset is None or (offset is not None and not scene.is_doubtful):
            return scale, offset
        if offset is not None and bool(offset) != self._has_offset:
            _log.warning("has_offset=%s is not applied to %s, whose pixels show otherwise.", self._has_offset, scene.id)
        return scale, SENTINEL2.offset * self._has_offset if offset is None else offset

    def _judge_by_own_pixels(self, scene: Scene) -> tuple[float, float | None]:
        scale, offset = scene.assets["red"].scale, None if scene.is_doubtful else scene.assets["red"].offset
        if scale is not None and offset is not None:
            return scale, offset
        stored, classes = self._sample_scene(scene, self._choose_sample_grid(scene))
        if scale is None:
            scale = _guess_scale(stored[:, (stored[0] != 0) & ~np.isnan(stored[0])].max(0), scene)
            if scale == 1 and offset and not scene.is_overridden:  # it was declared for numbers that are scaled since
                offset = None
        if offset is None and (present := _judge_sample(stored, classes, scale)) is not None:
            offset = SENTINEL2.offset * present
        return scale, offset

    def _judge_by_neighbours(self, scene: Scene, scale: float) -> float | None:
        if (first := next(references := self.find_references(scene), None)) is None:
            return None
        grid = self._choose_sample_grid(scene)

        def sample_references() -> Iterator[NDArray[Any]]:
            for other, other_scale, other_offset in chain([first], references):
                with suppress(ReadError):
                    yield mask_clouds(*self._sample_scene(other, grid)) * other_scale + other_offset

        present = compare_with_dates(mask_clouds(*self._sample_scene(scene, grid)) * scale, sample_references())
        return None if present is None else SENTINEL2.offset * present

    def _choose_sample_grid(self, scene: Scene) -> GeoBox:
        own = scene.geobox or self._read_grid((scene, "red"))
        return own.zoom_to(min(_SAMPLE_PX, max(own.shape)))

    def _sample_scene(self, scene: Scene, grid: GeoBox) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
        """The stored values of ``_BANDS`` with NaN for no data, and the classes."""
        stored = np.stack([self._read_sample(scene, role, grid) for role in _BANDS])
        stored[:, find_nodata(stored, scene.assets["red"].nodata)] = np.nan
        if SCL not in scene.assets:
            return stored, np.full(grid.shape.yx, SENTINEL2.mask.unclassified, np.uint8)
        return stored, scene.assets[SCL].to_classes(self._read_sample(scene, SCL, grid))


def _judge_sample(stored: NDArray[np.float32], classes: NDArray[np.uint8], scale: float) -> bool | None:
    red, blue, nir = stored * scale
    seen = (red != 0) & (nir != 0) & ~np.isnan(red)
    return carries_offset(red[seen], nir[seen], np.minimum(red, blue)[seen & (classes == SENTINEL2.mask.vegetation)])


def carries_offset(red: NDArray[Any], nir: NDArray[Any], plants: NDArray[Any]) -> bool | None:
    """From scaled values with no offset removed. ``plants`` is the darker of red and blue where the SCL has them.

    Dark ground shows that there is no offset. Brightness alone shows nothing, since haze, snow and sand add as
    much: only ground that Sen2Cor saw as vegetation is known to be dark.
    """
    if not red.size:
        return None
    # An overdone atmospheric correction takes shadows and water below zero, but not sunlit leaves.
    leaves = np.count_nonzero((red < 0.08) & (nir > red + 0.1))
    dark = leaves >= max(_ENOUGH_PIXELS, 0.01 * red.size) or np.percentile(red, 2) < 0.05
    if len(plants) >= _ENOUGH_PIXELS:
        low, usual = np.percentile(plants, [2, 50])
        if usual < 0.08:
            return False
        if low > 0.095:
            return None if dark else True
        if usual > 0.105:  # overcorrected with the offset, or hazy without
            return None
    return False if dark else None


def mask_clouds(image: NDArray[Any], classes: NDArray[np.uint8]) -> NDArray[Any]:
    """(band, y, x) with NaN wherever the classes show no ground, or snow."""
    return np.where(np.isin(classes, SENTINEL2.mask.ground) & (classes != SENTINEL2.mask.snow), image, np.nan)


def compare_with_dates(values: NDArray[Any], references: Iterable[NDArray[Any]]) -> bool | None:
    """Whether ``values`` carry the offset, if the first of the nearest dates that can tell all agree."""
    if np.isfinite(values).all(0).sum() < _ENOUGH_PIXELS:
        return None
    verdicts = (_compare_ground(values, reference) for reference in islice(references, _REFERENCES))
    votes = set(islice((verdict for verdict in verdicts if verdict is not None), _VOTES))
    return votes.pop() if len(votes) == 1 else None


def _compare_ground(values: NDArray[Any], reference: NDArray[Any]) -> bool | None:
    """Whether scaled ``values`` carry the offset, by another date's reflectance. Both are red, blue and nir.

    The offset lifts every band and pixel alike. Haze lifts blue and dark ground most, and so fits neither answer.
    """
    difference = (values - reference).reshape(len(_BANDS), -1)
    difference = difference[:, np.isfinite(difference).all(0)].T
    for present in (False, True) if len(difference) >= _ENOUGH_PIXELS else ():
        if (np.abs(difference + SENTINEL2.offset * present) < _SAME_GROUND).all(1).mean() > 0.5:
            return present
    return None


def _guess_scale(values: NDArray[Any], scene: Scene) -> float:
    """Files hold reflectance or ESA's numbers."""
    if values.size and guess_white(np.median(values)) == 1 and values.max() <= HIGHEST_REFLECTANCE:
        return 1.0
    if values.size and values.max() > 255 and np.percentile(values, 99) < 20_000:
        return SENTINEL2.scale
    raise SourceError(
        f"The values of {scene.id}, up to {values.max(initial=0):g}, are neither reflectance nor reflectance x 10000. "
        "Pass scale= (--reflectance-scale) the factor that gives reflectance, such as 0.01 for percent."
    )
