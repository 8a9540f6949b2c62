"""Names that metrics still imports from here."""

from typing import Any

from cubesr.core.nodata import valid_pixels
from cubesr.imaging.inpaint import coarsen_mask
from cubesr.imaging.psf import degrade as coarsen  # noqa: F401
from cubesr.imaging.tone import match_tone as match_sensor  # noqa: F401


def wholly_known(sharp: Any, scale: int) -> Any:
    return coarsen_mask(valid_pixels(sharp), scale)
