"""Telling from a scene's pixels whether they carry the +1000 offset, where its metadata cannot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from odc.geo.geobox import GeoBox

from cubesr.cube.conventions import SCL, VEGETATION
from cubesr.errors import SourceError
from cubesr.stac.files import read_file
from cubesr.stac.scene import BOA_OFFSET, Scene

_SAMPLE_PX = 512
_ENOUGH_PIXELS = 50


def offset_from_pixels(scene: Scene, fallback_grid: GeoBox, configured: Mapping[str, Any]) -> float:
    """Judge an overview of the whole scene.

    With the offset, next to nothing is stored far below 1000. Without it, the darkest vegetation is,
    in red. A scene with nothing dark and no vegetation proves neither.
    """
    whole = scene.geobox or fallback_grid
    grid = whole.zoom_to(min(_SAMPLE_PX, max(whole.shape)))
    red = read_file(scene, "red", grid, configured, resampling="nearest")
    if (red > 0).any() and np.percentile(red[red > 0], 2) < 800:
        return 0.0
    if SCL in scene.assets:
        plants = red[(read_file(scene, SCL, grid, configured) == VEGETATION) & (red > 0)]
        if len(plants) >= _ENOUGH_PIXELS and np.percentile(plants, 2) > 1000:
            return BOA_OFFSET
    raise SourceError(
        f"Neither the metadata nor the pixels of item {scene.id} tell whether its values carry the +1000 offset. "
        f"Pass has_offset={{{scene.id!r}: True or False}} to open_sentinel2, or use a source that says, such as "
        "Earth Search's collection='sentinel-2-c1-l2a'."
    )
