"""Tiles, the patches in them, and the geographic split. A patch never leaves its tile, so no ground is in two parts."""

from collections.abc import Mapping

import numpy as np

from cubesr.errors import InputError

Place = tuple[int, int]  # a tile's row and column
PAPER_TILE_PX = 158
ENOUGH_TILES = 10


def tile_side(shape: tuple[int, int], patch_px: int) -> int:
    """The paper's, or less if the area would not give enough tiles to split."""
    sides = range(max(PAPER_TILE_PX, patch_px), patch_px - 1, -1)
    return next((side for side in sides if (shape[0] // side) * (shape[1] // side) >= ENOUGH_TILES), patch_px)


def patch_starts(size: int, patch_px: int, stride_px: int) -> list[int]:
    """A sliding window, whose last step ends at the edge."""
    return sorted({*range(0, size - patch_px, stride_px), size - patch_px}) if size >= patch_px else []


def split(texture: Mapping[Place, float]) -> dict[Place, str]:
    """70% to train, 20% to validate and 10% to test, as in section 3.4 of the Sen4X paper.

    The test tiles are two compact regions, in the north and in the east. The validation tiles are spread
    evenly from the smoothest ground to the most built up.
    """
    if len(texture) < 3:
        raise InputError(
            f"The imagery fills {len(texture)} tile(s), and training, validation and testing need one each. "
            "Give more ground, or a smaller tile_px."
        )
    left = sorted(texture)
    parts: dict[Place, str] = {}
    tests, validations = (max(round(share * len(left)), 1) for share in (0.1, 0.2))
    for count, outermost in [(tests - tests // 2, lambda p: p), (tests // 2, lambda p: (-p[1], -p[0]))]:
        row, column = min(left, key=outermost)
        left.sort(key=lambda place: np.hypot(place[0] - row, place[1] - column))
        parts |= dict.fromkeys(left[:count], "test")
        left = left[count:]
    left.sort(key=lambda place: (texture[place], place))
    parts |= {left[int((number + 0.5) * len(left) / validations)]: "validation" for number in range(validations)}
    return {place: parts.get(place, "train") for place in sorted(texture)}
