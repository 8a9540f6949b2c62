"""Co-registering and gap-filling the revisits of tiles, in batches on any device.

Each tile keeps the geometry of its leading date, whose pixels stay as they were measured.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.imaging.batches import fill_holes, inpaint_images, put, take, translate_images, upload
from cubesr.imaging.coarse import translate_pixels
from cubesr.imaging.correlate import find_shifts
from cubesr.imaging.resample import Shift, translate_nearest
from cubesr.revisits.choice import Tile
from cubesr.revisits.frames import Mask, Observation
from cubesr.revisits.mosaic import FADE_PX, TILE_PX

# A donor is matched in full from the second share of the tile that both dates see, and not at all below the first.
_LEAST_SUPPORT, _FULL_SUPPORT = 0.05, 0.2
# In a lender a seam would do more harm than a wrong brightness, so any support will do.
_match_lender: Callable[[float], float] = bool


def _match_donor(is_matched: bool) -> Callable[[float], float]:
    return lambda support: is_matched * float(np.interp(support, (_LEAST_SUPPORT, _FULL_SUPPORT), (0, 1)))


def composite_tiles(tiles: Sequence[Tile], bands: Sequence[str], device: torch.device) -> Tensor:
    """(tile, revisit, band, y, x) of tiles of one layout. Each is told its ``shifts`` and ``fills``."""
    _register_to_anchors(tiles, bands, device)
    steps = [list(tile.dates.revisits) for tile in tiles]
    stacks = _upload_dates(tiles, steps, device)
    shown, covered = stacks[:, 0], [tile.observations[tile.dates.lead][1] for tile in tiles]
    for donors in zip(*(tile.dates.donors for tile in tiles), strict=True):
        pairs = torch.cat([shown[:, None], _upload_dates(tiles, [[step] for step in donors], device)], 1)
        moved, masks = _register(tiles, pairs, covered, [[step] for step in donors], bands)
        shared = [own & donor for own, donor in masks]
        shown[:] = fill_holes(shown, covered, moved[:, 1], shared, _match_donor(tiles[0].dates.donors[donors[0]]))
        for number, (tile, step, (own, donor)) in enumerate(zip(tiles, donors, masks, strict=True)):
            # Also where it was clear before it moved, so that neighbouring tiles agree on what is seen.
            tile.fills[step] = ~own & (donor | tile.observations[step][1])
            covered[number] = own | tile.fills[step]
    stacks, masks = _register(tiles, stacks, covered, [each[1:] for each in steps], bands)
    images, count = stacks.flatten(0, 1), stacks.shape[1]
    if holed := [(t, slot) for t, each in enumerate(masks) for slot in range(1, count) if not each[slot].all()]:
        items, clear = [t * count + slot for t, slot in holed], [masks[t][slot] for t, slot in holed]
        fillers, shared = take(stacks[:, 0], [t for t, _ in holed]), [masks[t][0] & masks[t][s] for t, s in holed]
        put(images, items, fill_holes(take(images, items), clear, fillers, shared, _match_lender))
    return stacks


def _upload_dates(tiles: Sequence[Tile], steps: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    images = np.stack([tile.observations[step][0] for tile, each in zip(tiles, steps, strict=True) for step in each])
    return upload(images, device).unflatten(0, (len(tiles), -1))


def _find_shifts(
    images: Tensor, clear: Sequence[Mask], pairs: Sequence[tuple[int, int]], bands: Sequence[str]
) -> list[Shift | None]:
    """From the middle of each tile, which is sure enough, and takes two thirds of the time."""
    margins = (min(max(size - TILE_PX, 0) // 2, FADE_PX) for size in images.shape[2:])
    middle = [slice(margin, -margin or None) for margin in margins]
    return find_shifts(images[..., *middle], [mask[*middle] for mask in clear], pairs, bands)


def _register_to_anchors(tiles: Sequence[Tile], bands: Sequence[str], device: torch.device) -> None:
    """Give each tile the shifts that follow from those of its dates to its anchor."""
    observations: list[Observation] = []
    pairs, wanted = [], []
    for tile in tiles:
        if tile.anchor and tile.anchor.observation and tile.unanchored:
            first = len(observations)
            observations += [tile.anchor.observation, *tile.unanchored.values()]
            pairs += [(first, item) for item in range(first + 1, len(observations))]
            wanted += [(tile.anchor.shifts, step) for step in tile.unanchored]
    if pairs:
        images, clear = zip(*observations, strict=True)
        found = _find_shifts(upload(np.stack(images), device), clear, pairs, bands)
        for (shifts, step), shift in zip(wanted, found, strict=True):
            shifts[step] = shift
    for tile in tiles:
        tile.shifts[tile.dates.lead] = 0.0, 0.0
        if tile.anchor and (lead := tile.anchor.shifts.get(tile.dates.lead)):
            for step in tile.dates.steps:
                if own := tile.anchor.shifts[step]:
                    tile.shifts[step] = round(own[0] - lead[0], 2), round(own[1] - lead[1], 2)


def _register(
    tiles: Sequence[Tile], stacks: Tensor, covered: Sequence[Mask], steps: Sequence[Sequence[int]], bands: Sequence[str]
) -> tuple[Tensor, list[list[Mask]]]:
    """Each stack is a tile's composite, then its ``steps``. Those are moved onto it, along with their masks."""
    images, count = stacks.flatten(0, 1), stacks.shape[1]
    clear: list[Mask] = []
    unknown: dict[tuple[int, int], tuple[Tile, int]] = {}
    for number, (tile, each) in enumerate(zip(tiles, steps, strict=True)):
        clear += [covered[number], *(tile.observations[step][1] for step in each)]
        first = number * count
        unknown |= {(first, first + n): (tile, step) for n, step in enumerate(each, 1) if step not in tile.shifts}
    for (tile, step), shift in zip(unknown.values(), _find_shifts(images, clear, list(unknown), bands), strict=True):
        tile.shifts[step] = shift or (0.0, 0.0)
    shifts = [tile.shifts[step] for tile, each in zip(tiles, steps, strict=True) for step in (tile.dates.lead, *each)]
    masks = [mask if mask.all() else translate_nearest(mask, shift) for mask, shift in zip(clear, shifts, strict=True)]
    moved = translate_images(images, clear, shifts).view(stacks.shape)
    return moved, [masks[first : first + count] for first in range(0, len(masks), count)]


def composite_coarse(tile: Tile, revisits: int) -> NDArray[np.float32]:
    """The coarse bands of up to so many ``revisits``, moved and filled as the others were, or NaN."""
    shown, covered = tile.coarse[tile.dates.lead], tile.observations[tile.dates.lead][1]
    for step, is_matched in tile.dates.donors.items():
        shown = _fill_coarse(shown, covered, *_move_coarse(tile, step), _match_donor(is_matched))
        covered = covered | tile.fills[step]
    lenders = (_move_coarse(tile, step) for step in list(tile.dates.revisits)[1:revisits])
    return np.stack([shown, *(_fill_coarse(*lender, shown, covered, _match_lender) for lender in lenders)])


def _move_coarse(tile: Tile, step: int) -> tuple[NDArray[np.float32], Mask]:
    image, clear, shift = tile.coarse[step], tile.observations[step][1], tile.shifts[step]
    if not any(shift):
        return image, clear
    if (missing := np.isnan(image)).any() or not clear.all():
        image = inpaint_images(_split_bands(image), list(clear & ~missing))[:, 0].numpy()
    moved = np.where(translate_nearest(missing & clear, shift), np.nan, translate_pixels(image, shift))
    return moved, translate_nearest(clear, shift)


def _fill_coarse(
    image: NDArray[np.float32], clear: Mask, donor: NDArray[np.float32], seen: Mask, strength: Callable[[float], float]
) -> NDArray[np.float32]:
    if clear.all():
        return image
    shared = list(clear & seen & ~np.isnan(image + donor))
    filled = fill_holes(_split_bands(image), [clear] * len(image), _split_bands(donor), shared, strength)
    return np.where(np.isnan(np.where(clear, image, donor)), np.nan, filled[:, 0].numpy())


def _split_bands(image: NDArray[np.float32]) -> Tensor:
    """As a batch of finite images, so that each band can have a mask of its own."""
    return torch.from_numpy(np.where(np.isnan(image), 0, image))[:, None]
