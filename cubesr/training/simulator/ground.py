"""Ground to train on: scarce imagery, varied in layout, scale, rotation and colour."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.sensors import RGBN
from cubesr.training.simulator.sensor import build_centred_grid, build_rotation

RED, NIR = RGBN.index("red"), RGBN.index("nir")


@dataclass(frozen=True)
class Collection:
    """Places that look alike and may be mosaicked together.

    A site is (date, band, y, x), with the bands red, green, blue and optionally nir: uint8 display
    values, or float32 reflectance.
    """

    sites: Sequence[Tensor]
    pixels_per_output: int  # site pixels along one pixel of the network's output
    weight: float  # how often it is drawn
    real_change: float = 0.0  # share of scenes whose revisits show the sites' other dates

    @cached_property
    def smallest_px(self) -> int:
        return min(min(site.shape[-2:]) for site in self.sites)


def draw_uniform(rng: np.random.Generator, low: float, high: float, *shape: int) -> Tensor:
    return torch.tensor(rng.uniform(low, high, shape), dtype=torch.float32)


def draw_normal(rng: np.random.Generator, sigma: float, *shape: int) -> Tensor:
    return sigma * torch.from_numpy(rng.standard_normal(shape, np.float32))


def draw_collection(collections: Sequence[Collection], rng: np.random.Generator) -> Collection:
    weights = np.array([collection.weight for collection in collections])
    return collections[rng.choice(len(collections), p=weights / weights.sum())]


def draw_ground(collection: Collection, side: int, dates: int, rng: np.random.Generator) -> Tensor:
    """Reflectance (date, band, side, side) on the output grid, on up to ``dates`` dates."""
    dates = min(dates, max(map(len, collection.sites))) if rng.random() < collection.real_change else 1
    factor = collection.pixels_per_output
    if rng.random() < 0.35:
        ground = to_plausible_reflectance(_draw_mosaic(collection, side * factor, dates, rng), rng)
    else:
        zoom, turn = math.exp(rng.uniform(-0.4 if factor > 1 else 0, 0.45)), build_rotation(rng.uniform(0, 90))
        extent = math.ceil(side * factor * zoom * float(turn[0].abs().sum())) + 4
        mosaic = _draw_mosaic(collection, extent, dates, rng)
        positions = build_centred_grid(side * factor, side * factor) @ turn * (2 * zoom / extent)
        turned = F.grid_sample(mosaic.float().flatten(0, 1)[None], positions[None], "bicubic", align_corners=False)
        turned = turned[0].unflatten(0, (dates, -1))
        turned = turned.clamp(0, 255).round().byte() if mosaic.dtype == torch.uint8 else turned
        ground = to_plausible_reflectance(turned, rng)
    return recolour(F.avg_pool2d(ground, factor), rng)


def _draw_mosaic(collection: Collection, side: int, dates: int, rng: np.random.Generator) -> Tensor:
    """Random sites side by side, cut to (date, band, side, side) at a random place."""
    sites, cell = collection.sites, min(side, collection.smallest_px)
    start = rng.integers(cell, size=2) if cell < side else np.zeros(2, int)
    rows, columns = -(-(side + start) // cell)
    canvas = sites[0].new_empty(dates, sites[0].shape[1], rows * cell, columns * cell)
    for row, column in np.ndindex(rows, columns):
        site = sites[int(rng.integers(len(sites)))]
        y, x = (rng.integers(n - cell + 1) for n in site.shape[-2:])
        piece = site[np.resize(rng.permutation(len(site)), dates), :, y : y + cell, x : x + cell]
        piece = piece.rot90(int(rng.integers(4)), (2, 3))
        canvas[..., row * cell : (row + 1) * cell, column * cell : (column + 1) * cell] = piece
    return canvas[..., start[0] : start[0] + side, start[1] : start[1] + side]


def to_plausible_reflectance(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Undo an unknown display stretch with a random plausible one."""
    if image.dtype != torch.uint8:
        return image
    display = image / 255
    if display.shape[1] == 3:
        red, green, blue = display.unbind(1)
        nir = 0.2 + 0.6 * green + rng.uniform(0.5, 2) * (2 * green - red - blue)
        display = torch.cat([display, nir.clamp(0, 1)[:, None]], 1)
    peak = torch.tensor([0.4, 0.37, 0.33, 0.55])[:, None, None] * math.exp(rng.normal(0, 0.3))
    return draw_uniform(rng, -0.005, 0.04, 4, 1, 1) + peak * display.pow_(rng.uniform(1.3, 2.7))


def recolour(ground: Tensor, rng: np.random.Generator) -> Tensor:
    mixing = torch.diag(draw_normal(rng, 0.15, 4).exp()) + draw_normal(rng, 0.04, 4, 4)
    if rng.random() < 0.3:  # lusher vegetation: nir correlates less with red
        mixing[NIR] += rng.uniform(0, 0.7) * torch.tensor([-1.0, 0, 0, 1])
    if rng.random() < 0.15:
        mixing = mixing[[*rng.permutation(3), NIR]]
    ground = torch.einsum("ab,dbyx->dayx", mixing, ground)
    kind = rng.random()
    if kind < 0.05:  # as bright as snow or sand
        return ground * rng.uniform(1, 2) + rng.uniform(0.1, 0.6)
    if kind < 0.15:  # as faint as water or forest, where atmospheric correction can overshoot below zero
        return ground * rng.uniform(0.02, 0.5) - draw_uniform(rng, 0, 0.02, 4, 1, 1) * (rng.random() < 0.4)
    return ground
