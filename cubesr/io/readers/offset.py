"""Telling from a scene's pixels how they are stored, where its metadata cannot."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubesr.core.cube import SCL, VEGETATION
from cubesr.core.radiometry import BOA_OFFSET, BOA_SCALE
from cubesr.core.values import HIGHEST_REFLECTANCE, white_for
from cubesr.errors import SourceError
from cubesr.io.readers.scene import Scene

_ENOUGH_PIXELS = 50


def judge(scene: Scene, sample: Callable[[str], NDArray[Any]]) -> tuple[float, float]:
    """The scale and the offset. ``sample`` gives a band's stored values over the whole scene, with 0 for no data."""
    asset, red, nir = scene.assets["red"], sample("red"), sample("nir")
    seen = (red != 0) & (nir != 0)
    scale = asset.scale or _scale_of(np.maximum(red, nir)[seen], scene)
    if asset.offset is not None:
        return scale, asset.offset
    plants = np.empty(0)
    if SCL in scene.assets:
        plants = np.minimum(red, sample("blue"))[seen & (sample(SCL) == VEGETATION)]
    present = carries_offset(red[seen] * scale, nir[seen] * scale, plants * scale)
    if present is None:
        raise SourceError(
            f"Neither the metadata nor the pixels of {scene.id} tell whether its values carry ESA's +1000 offset. "
            "Pass has_offset=True or False (--has-offset, --no-has-offset) for all scenes, or "
            f"has_offset={{{scene.id!r}: ...}} for this one. ESA's own files carry it from baseline 04.00 on, and "
            "harmonised ones never. At Earth Search, collection='sentinel-2-c1-l2a' leaves no doubt."
        )
    return scale, BOA_OFFSET * present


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


def _scale_of(values: NDArray[Any], scene: Scene) -> float:
    """Files hold reflectance or ESA's numbers."""
    if values.size and white_for(np.median(values)) == 1 and values.max() <= HIGHEST_REFLECTANCE:
        return 1.0
    if values.size and values.max() > 255 and np.percentile(values, 99) < 20_000:
        return BOA_SCALE
    raise SourceError(
        f"The values of {scene.id}, up to {values.max(initial=0):g}, are neither reflectance nor reflectance x 10000. "
        "Pass scale= (--reflectance-scale) the factor that gives reflectance, such as 0.01 for percent."
    )
