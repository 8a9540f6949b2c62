"""Names that have moved."""

from cubesr.core.radiometry import BRIGHTEST_GROUND, HIGHEST_REFLECTANCE, check_reflectance, guess_white  # noqa: F401
from cubesr.core.scaling import mask_markers
from cubesr.core.scl import decode_scl, shows_ground  # noqa: F401

white_for, classes_of, masked = guess_white, decode_scl, mask_markers
