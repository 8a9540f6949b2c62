"""Adding composited tiles up to the stack of a region, on the device that made them."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.core.cube import EXPORT_KERNEL
from cubesr.core.grid import Window, intersect_windows, relative_window, shape_of
from cubesr.imaging.batches import translate_images, upload
from cubesr.imaging.coarse import translate_pixels
from cubesr.imaging.resample import translate_nearest
from cubesr.revisits.choice import Choice, Distances, Tile
from cubesr.revisits.composite import composite_coarse, composite_tiles
from cubesr.revisits.frames import Mask, Plane
from cubesr.revisits.mosaic import LAYER_DTYPES, Selector, Stack

# A CPU is fastest on one tile, which fits its cache. A GPU takes this many images at once, about 100 MB.
_GPU_IMAGES = 256


class _Placed(NamedTuple):
    key: tuple[int, int]
    core: Window
    window: Window
    tile: Tile


class Blend:
    """The weighted sum of the tiles that have a say in ``region``."""

    def __init__(self, selector: Selector, region: Window, distances: Distances, device: torch.device) -> None:
        self._selector, self._region, self._distances, self._device = selector, region, distances, device
        shape, layers = shape_of(region), selector.layers
        size = selector.n, len(layers.bands), *shape
        # NumPy asks for huge pages, which take a third of the time to map.
        empty = (
            torch.from_numpy(np.empty(size, np.float32)) if device.type == "cpu" else torch.empty(size, device=device)
        )
        self._images = empty.zero_()
        self._coarse = np.full((selector.coarse_revisits, len(layers.coarse_bands), *shape), 0, np.float32)
        self._quality: dict[str, NDArray[Any]] = {name: np.zeros(shape, dtype) for name, dtype in LAYER_DTYPES.items()}
        self._missing_weight = np.zeros(shape, np.float32)
        self._weighted_shift = np.zeros((3, *shape), np.float32)  # with the sum of the weights
        self._choices: dict[tuple[int, int], list[Choice]] = {}
        self._waiting: dict[object, list[_Placed]] = defaultdict(list)

    def add(self, index: tuple[int, int], core: Window, window: Window, tile: Tile | None) -> None:
        if tile is None:
            there, _, weight = self._locate(core, window)
            self._missing_weight[there] += weight
            return
        self._choices[index] = []  # keeps the tiles in order
        self._waiting[tile.layout].append(_Placed(index, core, window, tile))
        if self._device.type == "cpu" or (len(self._waiting[tile.layout]) + 1) * self._selector.n > _GPU_IMAGES:
            self._add_batch(self._waiting.pop(tile.layout))

    def finish(self) -> Stack:
        while self._waiting:
            self._add_batch(self._waiting.popitem()[1])
        if not self._choices:
            return self._selector.unseen(self._region)
        unseen = self._quality["clear_revisits"] == 0
        if self._missing_weight.any() or unseen.any():
            # Where one of two tiles has nothing to show, the other has the whole say.
            weight = np.where(unseen, np.nan, 1 - self._missing_weight)
            self._images /= upload(weight, self._device)
            self._coarse /= weight
        pixels = self._images.numpy() if self._device.type == "cpu" else self._images
        stack = Stack(self._region, pixels, self._coarse, self._quality, self._choices)
        if self._selector.shift_result and self._weighted_shift[:2].any():
            stack.shift = self._weighted_shift[:2] / self._weighted_shift[2].clip(1e-6)
        return stack

    def _locate(self, core: Window, window: Window) -> tuple[Window, Window, Plane]:
        """What a tile shares with the region, as an index into that and into the tile, and its weights there."""
        shared = intersect_windows(window, self._region)
        weight = np.outer(*(self._selector.fade(axis, core[axis], shared[axis]) for axis in (0, 1)))
        return relative_window(shared, self._region), relative_window(shared, window), weight

    def _add_batch(self, batch: list[_Placed]) -> None:
        stacks = composite_tiles([placed.tile for placed in batch], self._selector.layers.bands, self._device)
        for (index, core, window, tile), stack in zip(batch, stacks, strict=True):
            there, here, weight = self._locate(core, window)
            shift, moves_now = tile.anchor_shift, any(tile.anchor_shift) and not self._selector.shift_result
            if tile.anchor is not None:
                self._weighted_shift[:, *there] += np.array([*shift, 1], np.float32)[:, None, None] * weight
            if (unseen := tile.dates.unseen[here]).any():
                self._missing_weight[there] += weight * unseen
                weight *= ~unseen
            if moves_now:
                stack = translate_images(stack, [~tile.dates.unseen] * len(stack), [shift] * len(stack))
            self._add_images(stack[..., *here], there, upload(weight, self._device))
            if tile.coarse:
                coarse = composite_coarse(tile, len(self._coarse))
                for slot, total in enumerate(self._coarse):
                    image = coarse[slot if slot < len(coarse) else 0]
                    image = (translate_pixels(image, shift) if moves_now else image)[:, *here]
                    total[:, *there] += (np.where(unseen, 0, image) if unseen.any() else image) * weight
            self._describe_pixels(core, window, tile)
            self._choices[index] = tile.choices

    def _add_images(self, stack: Tensor, there: Window, weight: Tensor) -> None:
        self._images[: len(stack), :, *there].addcmul_(stack, weight)
        self._images[len(stack) :, :, *there].addcmul_(stack[0], weight)  # spare slots repeat the shown image

    def _describe_pixels(self, core: Window, window: Window, tile: Tile) -> None:
        """Fill in the quality layers, as they are once the tile is moved to its anchor."""
        quality, seen = self._quality, ~tile.dates.unseen
        shared, owned = (intersect_windows(part, self._region) for part in (window, core))
        there, here = relative_window(owned, self._region), relative_window(owned, window)
        quality["clear_revisits"][there] = tile.views[here]
        fills = {step: translate_nearest(mask, tile.anchor_shift) for step, mask in tile.fills.items()}
        shown: dict[int, Mask] = {tile.dates.lead: ~np.any([~seen, *fills.values()], 0), **fills}
        for step, pixels in shown.items():
            np.copyto(quality["days_from_target"][there], self._distances.offset[step], "unsafe", pixels[here])
            if tile.export_kernels:
                np.copyto(quality[EXPORT_KERNEL][there], tile.export_kernels[step][here], where=pixels[here])
            if self._distances.gap[step] > 0:
                hidden = quality["target_hidden"][relative_window(shared, self._region)]
                hidden |= (pixels & seen)[relative_window(shared, window)]
