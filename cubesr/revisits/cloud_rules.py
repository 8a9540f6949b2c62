"""The rules that tell cloud, haze and shadow from the ground, given a date and its references before and after.

Cloud is brighter and whiter than both references, and shadow is darker than both. A change on the ground either lasts,
so that one of them agrees with it, or has sharp edges.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubesr.core.caching import cached_property
from cubesr.imaging.morphology import Regions, connected_to, dilate, erode, has_core, opening, to_cells
from cubesr.revisits.cloud_features import BRIGHT, SceneFeatures, is_any_of, local_mean, to_pixels
from cubesr.revisits.frames import Mask, Plane
from cubesr.sensors import SENTINEL2

# The rise of blue and of HOT that is cloud. Level-2A's correction leaves clear dates up to about 0.02 apart in blue.
_CLOUD_RISE = 0.035, 0.015
_FRINGE_RISE, _AEROSOL_RISE = (0.015, 0.005), 0.015
# The share of sunlight that is left in a shadow, and in its fringe. Wet soil keeps about 0.6 of dry soil's.
_SHADOW_SHARE, _SHADOW_SHARE_NEAR_CLOUD, _FRINGE_SHARE = 0.55, 0.7, 0.8
_CLOUD_CORE = 0.38  # blue reflectance
# Smaller regions are left alone unless they are plainly cloud, or the tile has other cloud.
_LEAST_CELLS = 36
_SHADOW_REACH_CELLS, _FRINGE_CELLS, _BUFFER_PX = 24, 12, 3
_PARALLAX_CELLS, _PARALLAX_RISE = 3, 0.12
Feature = Callable[[SceneFeatures], Plane]
_BLUE, _SUNLIGHT = attrgetter("blue"), attrgetter("sunlight")


class Reference:
    """For each cell, the clearer of its two nearest views on one side of a date, or NaN.

    Each feature is computed on first use, since blue and sunlight settle most dates.
    """

    def __init__(self, views: list[tuple[SceneFeatures, Mask]], shape: tuple[int, ...]) -> None:
        self.views, self.shape = views, shape

    def _reduce(self, combine: np.ufunc, feature: Feature) -> Plane:
        planes = [
            feature(scene) if np.count_nonzero(cells) == cells.size else np.where(cells, feature(scene), np.nan)
            for scene, cells in self.views
        ]
        return reduce(combine, planes) if planes else np.full(self.shape, np.nan, np.float32)

    def pick(self, feature: Feature, by: Callable[[Any], Plane], default: float = np.nan) -> Plane:
        """A feature of the view that gave each cell another one."""
        picked = np.full(self.shape, default, np.float32)
        for number, (scene, cells) in enumerate(self.views):
            # A later view overrules the first wherever that did not give the value.
            picked = np.where(cells & (by(scene) == by(self)) if number else cells, feature(scene), picked)
        return picked

    @cached_property
    def blue(self) -> Plane:
        return self._reduce(np.fmin, _BLUE)

    @cached_property
    def sunlight(self) -> Plane:
        return self._reduce(np.fmax, _SUNLIGHT)

    @cached_property
    def hot(self) -> Plane:
        return self.pick(attrgetter("hot"), _BLUE)

    @cached_property
    def red(self) -> Plane:
        return self.pick(attrgetter("red"), _SUNLIGHT)

    @property
    def veiled(self) -> bool:
        """Whether all its views are hazy."""
        return bool(self.views) and all(scene.veiled for scene, _ in self.views)

    @cached_property
    def _counts(self) -> Plane:
        return np.maximum(sum((cells for _, cells in self.views), np.zeros(self.shape, np.float32)), 1)

    def mean(self, feature: Feature) -> Plane:
        """Of a feature over the views; 0 where there is none."""
        total = sum((feature(scene) * cells for scene, cells in self.views), np.zeros_like(self._counts))
        return total / self._counts

    def least(self, feature: Feature) -> Plane:
        """Of a feature over the views; NaN where there is none."""
        return self._reduce(np.fmin, feature)


class _Envelope(Reference):
    """Of the references before and after a date: the brighter in blue, and the darker in sunlight."""

    def __init__(self, before: Reference, after: Reference) -> None:
        super().__init__(before.views + after.views, before.shape)
        self.blue, self.hot = np.fmax(before.blue, after.blue), np.fmax(before.hot, after.hot)
        self.sunlight, self.red = np.fmin(before.sunlight, after.sunlight), np.fmin(before.red, after.red)


def find_obscured(scene: SceneFeatures, sides: list[Reference], neighbours: Iterable[SceneFeatures]) -> Mask:
    """The pixels under cloud, haze or shadow. ``neighbours`` are the nearest dates, clear or not."""
    sides = _drop_veiled(sides)
    first, last = sides[0], sides[-1]
    reference = _Envelope(first, last) if len(sides) == 2 else first
    both_sides = np.isfinite(first.blue + last.blue) & (len(sides) == 2)
    obscured = scene.scl_obscured & ~_find_lasting_patches(scene, reference)
    flagged, changed = to_cells(obscured, np.logical_or), _differs_in_blue(scene, first) & _differs_in_blue(scene, last)
    cloud, bright_ground = _find_clouds(scene, reference, both_sides, changed, flagged)
    alone = _find_clouds_alone(scene, np.isnan(reference.blue), flagged)
    lasting = _find_lasting_white(scene, cloud | alone, alone, flagged, neighbours)
    cloud, bright_ground = (cloud | alone) & ~lasting, bright_ground | lasting
    near_cloud = dilate(opening(cloud | flagged, 1), _SHADOW_REACH_CELLS)
    shadow = _find_shadows(scene, reference, both_sides, near_cloud)
    shadow |= flagged & to_cells(is_any_of(scene.classes, SENTINEL2.mask.shadow), np.logical_or)
    # The bands are taken a moment apart, so on one side a thick cloud's red reaches beyond its blue.
    reddened = (scene.red - reference.red > _PARALLAX_RISE) & (scene.red - scene.blue > _PARALLAX_RISE / 2)
    cloud |= dilate(cloud & (scene.blue > BRIGHT), _PARALLAX_CELLS) & reddened
    found = cloud | shadow | flagged
    found = (found | _find_fringes(scene, reference, found, shadow) & ~bright_ground) & ~flagged
    if not found.any():
        return obscured
    found |= dilate(found, 4) & ~opening(~(found | flagged), 4) & ~flagged  # narrow gaps between clouds
    return obscured | dilate(to_pixels(found, obscured.shape), _BUFFER_PX)


def find_suspects(scene: SceneFeatures, sides: list[Reference]) -> Mask:
    """The pixels that may be cloud or shadow, found quickly: brief snow and floods are among them."""
    sides = _drop_veiled(sides)
    reference = _Envelope(sides[0], sides[-1])
    brighter = _is_brighter(scene, reference, *_CLOUD_RISE) & (reference.blue <= BRIGHT)
    brighter |= scene.opaque & _differs_in_blue(scene, reference)
    cores = erode(brighter, 2) | erode(_is_darker(scene, reference, _SHADOW_SHARE), 2)
    cores &= to_cells(scene.scl_ground, np.logical_and)
    return to_pixels(dilate(cores, 5), scene.classes.shape)


def _drop_veiled(sides: list[Reference]) -> list[Reference]:
    """Haze can last for weeks, and does not make itself ground by that."""
    has_clear_view = any(view.plainly_clear for side in sides for view, _ in side.views)
    return [side for side in sides if not (has_clear_view and side.veiled)]


def measure_haze(scene: SceneFeatures, sides: Iterable[Reference], clear: Mask) -> float:
    """The haze on the ``clear`` pixels: 0 for none, and 1 for as much as would be masked."""
    cells, rises = to_cells(clear, np.logical_and) & (scene.blue <= BRIGHT), []
    for side in sides:
        if (compared := cells & np.isfinite(side.blue)).any():
            blue, hot = (_find_median(rise[compared]) for rise in (scene.blue - side.blue, scene.hot - side.hot))
            rises.append(min(blue / _CLOUD_RISE[0], hot / _CLOUD_RISE[1]))
    return float(np.clip(1.1 * min(rises, default=0) - 0.1, 0, 1))


def _find_median(values: Plane) -> float:
    """In a fifth of the time of ``np.median``."""
    return float(np.sort(values)[len(values) // 2])


def _is_brighter(scene: SceneFeatures, reference: Reference, blue: float, hot: float) -> Mask:
    rise = scene.blue - reference.blue
    return (rise > blue) & (scene.hot - reference.hot > np.clip(0.25 * rise, hot, 0.05))


def _has_less_sunlight(scene: SceneFeatures, reference: Reference, share: float | NDArray[np.float64]) -> Mask:
    return (scene.sunlight < share * reference.sunlight) & (reference.sunlight - scene.sunlight > 0.03)


def _is_darker(scene: SceneFeatures, reference: Reference, share: float | NDArray[np.float64]) -> Mask:
    """A harvest or mowing brightens red, and a flood leaves less near infrared than blue. Shadow does neither."""
    darker = _has_less_sunlight(scene, reference, share)
    return darker & (scene.red < 0.9 * reference.red + 0.005) & (scene.sunlight > 0.005)


def may_differ(scene: SceneFeatures, side: Reference, radius: int) -> bool:
    """False if this side alone rules out any cloud or shadow that reaches ``radius`` cells around its middle."""
    if side.veiled:
        return True
    unknown = np.isnan(side.blue) & np.isfinite(scene.blue)
    if scene.opaque_cells and (scene.opaque & unknown).any():
        return True
    white = unknown | (scene.opaque & _differs_in_blue(scene, side)) if scene.opaque_cells else unknown
    # Blue and sunlight are tried alone first, since that spares the other features.
    bluer = scene.blue - side.blue > _CLOUD_RISE[0]
    if has_core(bluer | white, radius) and has_core(bluer & (scene.hot - side.hot > _CLOUD_RISE[1]) | white, radius):
        return True
    dimmer = _has_less_sunlight(scene, side, _SHADOW_SHARE) | unknown
    return has_core(dimmer, radius) and has_core(_is_darker(scene, side, _SHADOW_SHARE) | unknown, radius)


def _differs_in_blue(scene: SceneFeatures, side: Reference) -> Mask:
    return ~(np.abs(scene.blue - side.blue) <= _CLOUD_RISE[0])


def _find_lasting_patches(scene: SceneFeatures, reference: Reference) -> Mask:
    """The SCL's doubtful pixels that are as bright, or as dark, on other dates: roofs and ponds."""
    if not scene.doubtful.any():
        return scene.doubtful
    known = np.isfinite(reference.blue + scene.blue)
    patches = Regions(to_cells(scene.doubtful, np.logical_or))
    blue, usual_blue, sunlight, usual_sunlight = (
        patches.mean(np.where(known, values, 0))
        for values in (scene.blue, reference.blue, scene.sunlight, reference.sunlight)
    )
    roof = (patches.mean(scene.blue > BRIGHT) > 0) & (usual_blue > 0.7 * blue)
    pond = (blue + sunlight < 0.1) & (np.abs(blue - usual_blue) < 0.02) & (usual_sunlight - sunlight < 0.02)
    speck = (patches.areas < _LEAST_CELLS) & (blue - usual_blue < 0.02) & (sunlight > _FRINGE_SHARE * usual_sunlight)
    lasting = patches.select((roof | pond | speck) & (patches.mean(known) > 0.8))
    return scene.doubtful & to_pixels(lasting, scene.doubtful.shape)


def _find_clouds(
    scene: SceneFeatures, reference: Reference, both_sides: Mask, changed: Mask, flagged: Mask
) -> tuple[Mask, Mask]:
    """The cells that are brighter than on other dates: those that are cloud, and those that are snow or roofs."""
    rise = np.nan_to_num(scene.blue - reference.blue)
    brighter = _is_brighter(scene, reference, *_CLOUD_RISE)
    if (white := reference.blue > BRIGHT).any():
        # Snow and roofs vary too much between dates for a rise to tell. Over them, cloud is known by its looks.
        brighter &= ~white & (rise > 0.3 * local_mean(np.where(white, reference.blue, 0)) + _CLOUD_RISE[0])
        if (over := white & changed & scene.opaque).any():
            brighter |= over & ~_shows_pattern(scene, reference)
    if not (brighter := opening(brighter, 1)).any():
        return brighter, brighter
    # Haze only fades the ground's detail. Snow and roofs add to it, or keep it although they are far brighter.
    adds_detail = scene.blue_detail > 1.3 * reference.mean(lambda view: view.blue_detail) + 0.025 * rise
    adds_detail |= scene.blue_detail > 2.5 * reference.least(lambda view: view.blue_detail) + 0.005
    detail, usual = scene.nir_detail, reference.mean(lambda view: view.nir_detail)
    keeps_detail = ((local_mean(rise) > 0.12) | white) & (detail > 0.7 * usual + 0.001)
    cloud = scene.clouds_among(brighter, adds_detail | keeps_detail, flagged)
    # No roof comes and goes between two dates.
    cloud |= scene.large_and_blank(brighter & both_sides & (rise > 0.15))
    cloud &= ~scene.snow
    if (cloud & scene.scl_snow).any():
        cloud &= ~(scene.scl_snow & _shows_pattern(scene, reference))
    regions = Regions(cloud)
    # Haze raises HOT by about half as much as blue, and pale soil by a fifth.
    neutral = regions.mean(np.nan_to_num(scene.hot - reference.hot)) > 0.33 * regions.mean(rise).clip(max=0.2)
    # Sun glint and sediment whiten water by as much as thin haze does.
    glint = (regions.mean(reference.sunlight < 0.02) > 0.8) & (regions.mean(rise) < 0.08)
    # Pale ground also gets whiter when it leaves a shadow, and then sunlight rises too.
    before = reference.pick(_SUNLIGHT, _BLUE, 0)
    lit = regions.mean(np.nan_to_num(scene.sunlight)) > 1.6 * regions.mean(before).clip(0.05) + 0.02
    cloud = regions.select((neutral & ~glint & ~lit) | (regions.mean(scene.opaque) > 0.5))
    sure = cloud & regions.select((regions.areas >= _LEAST_CELLS) | (regions.mean(scene.soft_edges) > 0.3))
    return cloud & dilate(sure, _FRINGE_CELLS), brighter & ~cloud


def _find_clouds_alone(scene: SceneFeatures, no_reference: Mask, flagged: Mask) -> Mask:
    """Where no other date is clear, only opaque regions can be told."""
    if not (opaque := scene.opaque & no_reference).any():
        return opaque
    regions = Regions(opaque)
    # Pale soil and concrete can be as smooth, but are neither as bright as a cloud's core nor as wide as overcast.
    overcast = (regions.areas > 0.5 * opaque.size) & (regions.mean(scene.blue > scene.red) > 0.5)
    cloud = overcast | (regions.mean(scene.blue > _CLOUD_CORE) > 0.1)
    cloud &= regions.mean(to_cells(scene.scl_classified, np.logical_and)) < 0.5
    return regions.select(cloud | (regions.mean(flagged) > 0.15))


def _find_lasting_white(
    scene: SceneFeatures, cloud: Mask, alone: Mask, flagged: Mask, neighbours: Iterable[SceneFeatures]
) -> Mask:
    """The regions of ``cloud`` that another date shows alike: smooth snow, salt or ice."""
    if not (cloud & (scene.blue > BRIGHT)).any():
        return np.zeros_like(cloud)
    regions = Regions(cloud)
    # Two overcast dates can be alike too, so a wide region counts only if no date is clear.
    possible = (regions.areas < 0.25 * cloud.size) | (regions.mean(alone) > 0.5)
    level, alike = regions.mean(np.nan_to_num(scene.blue)), np.zeros_like(possible)
    for other in neighbours:
        alike |= regions.mean(np.nan_to_num(np.abs(other.blue - scene.blue), nan=1)) < 0.1 * level
    return regions.select(possible & alike & (level > BRIGHT) & (regions.mean(flagged) <= 0.15))


def _shows_pattern(scene: SceneFeatures, reference: Reference) -> Mask:
    """Where the pattern of the other dates shows in nearly full contrast, as it does through no thick cloud."""
    pattern = reference.mean(lambda view: view.pattern)
    return local_mean(scene.pattern * pattern, 13) > 0.6 * local_mean(pattern**2, 13) + 1e-7


def _find_shadows(scene: SceneFeatures, reference: Reference, both_sides: Mask, near_cloud: Mask) -> Mask:
    share = np.where(near_cloud, _SHADOW_SHARE_NEAR_CLOUD, _SHADOW_SHARE)
    if not (darker := opening(_is_darker(scene, reference, share), 1)).any():
        return darker
    regions = Regions(grown := dilate(darker, 1))
    lost, usual, red, usual_red = (
        regions.mean(np.where(darker, values, 0)) / regions.mean(darker).clip(1e-6)
        for values in (reference.sunlight - scene.sunlight, reference.sunlight, scene.red, reference.red)
    )
    # A ploughed or watered field ends in a sharp edge, and a shadow in a penumbra.
    outline = grown & ~erode(darker, 1)
    sharp = regions.mean((scene.nir_edges - scene.nir_detail) * outline) > 0.015 * lost * regions.mean(outline)
    brief, beside = regions.mean(both_sides) > 0.5, regions.mean(near_cloud) > 0.5
    deep = lost > np.where(beside & brief, 0.45, 0.55) * usual
    wide = regions.areas > 0.25 * darker.size
    # Water and char take the near infrared and leave the red.
    flooded = (lost > 0.88 * usual) & (red > 0.4 * usual_red)
    burnt = (regions.mean(scene.burnt) > 0.5) | (~beside & (red > 0.75 * usual_red))
    shadow = np.where(brief, deep | (~sharp & (wide | ~beside)), deep & ~sharp & ~burnt) & ~flooded
    return darker & regions.select(shadow & (beside | (regions.areas >= 2 * _LEAST_CELLS)))


def _find_fringes(scene: SceneFeatures, reference: Reference, found: Mask, shadow: Mask) -> Mask:
    """Fainter haze that adjoins what was ``found``, and fainter shade that adjoins a ``shadow``."""
    rise = scene.blue - reference.blue
    if not (found.any() and (rest := ~found & np.isfinite(rise)).any()):
        return found
    # Where much of the tile is hazy, or most is hidden, what is left is probably under the same veil.
    thin = (found & (np.abs(rise - 0.05) < 0.03)).mean()
    veiled = thin > 0.15 or found.mean() > 0.6
    aerosol = 0 if veiled else float(np.clip(_find_median(rise[rest]), 0, _AEROSOL_RISE))
    hazy = _is_brighter(scene, reference, _FRINGE_RISE[0] + aerosol, _FRINGE_RISE[1] + aerosol / 2)
    hazy &= reference.blue <= BRIGHT
    if thin > 0.1 or (shadow.mean() > 0.1 and (found & ~shadow).any()):
        blurred = _has_lost_structure(scene, reference, ~dilate(found, 1))
        hazy, veiled = hazy | blurred, veiled or blurred[rest].mean() > 0.5
    shaded = _is_darker(scene, reference, _FRINGE_SHARE)
    near = dilate(found, _FRINGE_CELLS // 3) | dilate(opening(found, 3), _FRINGE_CELLS * (1 + veiled))
    fringes = connected_to(found, opening(hazy | found, 1) & near & rest)
    fringes |= connected_to(shadow, opening(shaded | shadow, 1) & dilate(shadow, _FRINGE_CELLS // 2) & rest)
    faint = (hazy | shaded)[rest].mean()
    if (veiled and faint > 0.25) or (fringes.mean() > 0.65 and faint > 0.1):
        return dilate(found, 2 * _FRINGE_CELLS)
    return fringes


def _has_lost_structure(scene: SceneFeatures, reference: Reference, outside: Mask) -> Mask:
    """Thin cloud in the shadow of another leaves the brightness as it was, but not the ground's pattern."""
    own, (expected, seen) = scene.pattern * outside, np.zeros((2, *outside.shape), bool)
    variance = local_mean(own * own, 13)
    for view, cells in reference.views:
        other = view.pattern * outside
        usual = local_mean(other * other, 13)
        expected |= cells & (usual > 0.007**2)
        seen |= local_mean(own * other, 13) > 0.45 * np.sqrt(np.abs(variance * usual))
    return expected & ~seen
