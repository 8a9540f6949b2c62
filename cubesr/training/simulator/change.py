"""What differs between revisits: seasons, fields, buildings, glints, haze, and clouds that no mask caught."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.training.simulator.ground import NIR, RED, draw_normal, draw_uniform
from cubesr.training.simulator.sensor import build_centred_grid, build_rotation


def draw_smooth_field(side: int, cells: int, rng: np.random.Generator, *, channels: int = 1) -> Tensor:
    """Smooth noise (channel, side, side) of about unit spread, with ``cells`` bumps across."""
    field: Tensor = F.interpolate(draw_normal(rng, 1, 1, channels, cells, cells), side, mode="bicubic")[0]
    return field


def _draw_rectangle(ground: Tensor, length: float, breadth: float, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A view of the ground around a random rectangle, and the share of each pixel that it covers."""
    reach = int(np.hypot(length, breadth) / 2) + 2
    y, x = rng.integers(ground.shape[-1], size=2)
    view = ground[..., max(y - reach, 0) : y + reach, max(x - reach, 0) : x + reach]
    offsets = build_centred_grid(*view.shape[-2:]) + draw_uniform(rng, -0.5, 0.5, 2)
    along = offsets @ build_rotation(rng.uniform(0, 180))
    cover = (torch.tensor([length / 2, breadth / 2], dtype=torch.float32) + 0.5 - along.abs()).clamp(0, 1)
    return view, cover[..., 0] * cover[..., 1]


def add_objects(ground: Tensor, count: int, rng: np.random.Generator) -> None:
    """Paint even roofs, ponds, fields and roads on (..., band, y, x), in place."""
    for _ in range(count):
        size = np.exp(rng.uniform(np.log(3), np.log(110)))
        length, breadth = (
            (rng.uniform(60, 250), rng.uniform(1, 6)) if rng.random() < 0.2 else (size, size * rng.uniform(0.3, 1))
        )
        view, cover = _draw_rectangle(ground, length, breadth, rng)
        colour = np.exp(rng.uniform(np.log(0.02), np.log(0.6))) * draw_normal(rng, 0.25, 4, 1, 1).exp()
        if rng.random() < 0.4:
            colour[NIR] = rng.uniform(0, 0.5)
        view.lerp_(colour + rng.uniform(0, 0.25) ** 2 * view, cover)


def draw_small_objects(side: int, count: int, rng: np.random.Generator) -> Tensor:
    """What sheds, vehicles, pools and tracks add to (band, side, side) ground, or take from it."""
    added = torch.zeros(4, side, side)
    for _ in range(count):
        size = np.exp(rng.uniform(np.log(2.5), np.log(10)))
        view, cover = _draw_rectangle(added, size * rng.choice([1, 1, 1, 5]), size * rng.uniform(0.6, 1), rng)
        contrast = np.exp(rng.uniform(np.log(0.015), np.log(0.15))) * rng.choice([1, 1, -0.6])
        view += cover * contrast * (1 + draw_normal(rng, rng.uniform(0, 0.5), 4, 1, 1))
    return added


def transplant_plots(ground: Tensor, donor: Tensor, count: int, rng: np.random.Generator) -> None:
    """Replace plots of (band, y, x), in place, with ground of the same size from ``donor``, lighter or darker."""
    for _ in range(count):
        size = np.exp(rng.uniform(np.log(5), np.log(60)))
        view, cover = _draw_rectangle(ground, size, size * rng.uniform(0.4, 1), rng)
        view.lerp_(donor[:, : cover.shape[0], : cover.shape[1]] * np.exp(rng.normal(0, 0.3)), cover)


def add_glints(ground: Tensor, count: int, rng: np.random.Generator) -> None:
    """Add small mirrors, far brighter than 1, in place. Bands look from different angles, so some catch more."""
    for _ in range(count):
        view, cover = _draw_rectangle(ground, rng.uniform(1, 6), rng.uniform(1, 5), rng)
        view += cover * np.exp(rng.uniform(-0.7, 2.3)) * draw_normal(rng, rng.uniform(0.1, 0.7), 4, 1, 1).exp()


def change_surface(ground: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """The surface (band, y, x) on another date. ``strength`` is 0 for the same day, 1 for another season."""
    if strength < 0.1:
        return ground
    red, nir = ground[RED].abs(), ground[NIR].abs()
    ndvi = ((nir - red) / (nir + red + 0.02)).clamp(0, 1)
    growth = strength * (rng.normal(0, 0.6) + 0.4 * draw_smooth_field(ground.shape[-1], 10, rng)[0])
    ground = ground * (torch.tensor([-0.8, -0.3, -0.5, 0.7])[:, None, None] * (ndvi * growth)).exp_()
    for _ in range(rng.poisson(8 * strength)):  # fields sown or harvested
        view, cover = _draw_rectangle(ground, rng.uniform(10, 90), rng.uniform(6, 50), rng)
        view *= 1 + cover * ((draw_normal(rng, 0.3, 4, 1, 1) + rng.normal(0, 0.3)).exp() - 1)
    add_objects(ground, rng.poisson(2 * strength), rng)
    if rng.random() < 0.5 * strength:  # shadows fall another way
        moved = ground.roll(tuple(rng.integers(-3, 4, 2).tolist()), (1, 2))
        ground = ground.lerp(torch.minimum(ground, moved), rng.uniform(0.2, 0.7))
    return ground


def change_atmosphere(image: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """A coarse image (band, y, x) under other light and haze, with patchy drift."""
    side = image.shape[-1]
    patches = draw_smooth_field(side, int(rng.integers(side // 8, side // 3)), rng, channels=5)
    drift = rng.uniform(0, 0.06) * (patches[:4] * rng.uniform(0.3, 1) + patches[4] * rng.uniform(0.3, 1))
    gain = rng.normal(0, 0.07) + draw_normal(rng, 0.03, 4, 1, 1) + drift
    return image * (strength * gain).exp() + strength * draw_normal(rng, 0.007, 4, 1, 1)


def add_cloud(image: Tensor, rng: np.random.Generator, *, scale: int = 1) -> Tensor:
    """An image, ``scale`` times finer than the sensor, under a cloud and its shadow."""
    side = image.shape[-1]
    density = draw_smooth_field(side, int(rng.integers(3, 9)), rng)
    density += 0.25 * draw_smooth_field(side, side // (4 * scale), rng)
    opacity = ((density - rng.uniform(-0.5, 1)) * rng.uniform(0.2, 1.5)).clamp(0, rng.uniform(0.2, 1))
    shadow = opacity.roll(tuple(rng.integers(-20 * scale, 20 * scale + 1, 2).tolist()), (1, 2))
    return (image * (1 - 0.8 * shadow)).lerp(draw_uniform(rng, 0.3, 0.9, 1, 1, 1), opacity)
