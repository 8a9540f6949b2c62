"""Samples for the network of gap filling: a coarse image, a high-resolution one of another date, and the truth."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.gapfill.match import FineImage, match_images
from cubesr.imaging.filters import smooth
from cubesr.imaging.nodes import NodeGrid
from cubesr.imaging.psf import PSF_FAMILY, apply_psf_family, mix_psf_family
from cubesr.nn.borrow import SCALE, stack_inputs
from cubesr.sensors import RGB, RGBN
from cubesr.training.losses import Sample
from cubesr.training.samples import draw_flip
from cubesr.training.simulator.change import add_objects, change_surface, draw_smooth_field, transplant_plots
from cubesr.training.simulator.ground import (
    Collection,
    draw_collection,
    draw_ground,
    draw_normal,
    recolour,
    to_plausible_reflectance,
)
from cubesr.training.simulator.sensor import Acquisition, observe

_SITE_PX, _SCENE_PX, _CROP_PX = 128, 120, 24 * SCALE
# A new scene is drawn each step, and a batch is cut from this many of the latest.
_POOL = 1500
YearPair = list[Tensor]  # the arguments of ``stack_inputs``, then the truth


def _draw_two_dates(collections: Sequence[Collection], rng: np.random.Generator) -> Tensor:
    collection = draw_collection(collections, rng)
    if rng.random() < 0.3:
        return draw_ground(replace(collection, real_change=1), _SITE_PX, 2, rng)
    site = collection.sites[int(rng.integers(len(collection.sites)))]
    dates = site[rng.permutation(len(site))[:2]]
    dates = dates / 255 if site.dtype == torch.uint8 and rng.random() < 0.6 else to_plausible_reflectance(dates, rng)
    dates = recolour(dates, rng) if rng.random() < 0.4 else dates
    if dates.shape[-1] > _SITE_PX and rng.random() < 0.5:
        return F.avg_pool2d(dates, 2)[..., :_SITE_PX, :_SITE_PX]
    y, x = rng.integers(dates.shape[-1] - _SITE_PX + 1, size=2)
    return dates[..., y : y + _SITE_PX, x : x + _SITE_PX].clone()


def _draw_coarse(truth: Tensor, rng: np.random.Generator) -> Tensor:
    kind, side = rng.random(), truth.shape[-1] // SCALE
    if kind < 0.15:
        return observe(truth, Acquisition(rng.uniform(0.85, 1.3), rng.uniform(-20, 20), rng.uniform(0, 0.003)), rng)
    if kind < 0.25:
        return F.interpolate(truth[None], side, mode="bicubic", antialias=True)[0]
    blur = torch.tensor(1.0 if kind < 0.6 else rng.uniform(0, len(PSF_FAMILY) - 1))
    noise = rng.uniform(0, 0.06) * float(truth.std()) * (rng.random() < 0.3)
    return mix_psf_family(apply_psf_family(truth, SCALE), blur) + draw_normal(rng, noise, len(truth), side, side)


def _simulate_pair(collections: Sequence[Collection], rng: np.random.Generator) -> YearPair:
    """The other date is the same ground, another year's or another place, with plots built on and cleared."""
    dates, kind = _draw_two_dates(collections, rng), rng.random()
    if kind < 0.2:
        dates[1] = change_surface(dates[0].clone(), rng.uniform(0, 1) ** 2, rng)
    elif kind < 0.27:
        dates[1] = dates[0].lerp(dates[1], rng.uniform(0, 0.8))
    elif kind < 0.3:
        dates[1] = dates[1].flip(1)
    add_objects(dates, rng.poisson(0.3), rng)
    if rng.random() < 0.6:
        for date in dates:
            add_objects(date, rng.poisson(0.7), rng)
            transplant_plots(date, dates[0].flip(1, 2), rng.poisson(0.7), rng)
    slack = _SITE_PX - _SCENE_PX
    corner = rng.integers(slack + 1, size=2)
    moved = (corner + rng.normal(0, 1.5, 2).round() * (rng.random() < 0.5)).clip(0, slack).astype(int)
    truth, other = (
        date[:, y : y + _SCENE_PX, x : x + _SCENE_PX] for date, (y, x) in zip(dates, (corner, moved), strict=True)
    )
    if rng.random() < 0.1:
        other = smooth(other, rng.uniform(0.4, 1))
    if rng.random() < 0.2:
        other = (other - other.min()) ** rng.uniform(0.4, 0.9)
    coarse = _draw_coarse(truth, rng)
    if rng.random() < 0.1:
        field = draw_smooth_field(_SCENE_PX, 3, rng)
        other = torch.where(field > field.median().clamp(min=0.5), torch.nan, other)
    reference = FineImage.of(other.numpy(), SCALE)
    (found,), blur = match_images(coarse.numpy(), [reference], RGBN, NodeGrid.over(coarse.shape))
    return [coarse, blur, found.fine, found.degraded, found.known, truth.clone()]


def _to_sample(parts: YearPair, bands: int = len(RGBN)) -> Sample:
    coarse, blur, fine, degraded, known, truth = parts
    truth = torch.cat([truth[:bands], truth[:bands].mean(0).expand(len(truth) - bands, -1, -1)])
    return Sample(stack_inputs(coarse[:bands], blur, fine[:bands], degraded[:bands], known), truth)


class YearPairBatches:
    """Batches as a pure function of the step."""

    def __init__(self, collections: Sequence[Collection], *, batch: int = 8, pool: int = _POOL) -> None:
        self.collections, self.batch, self.pool = collections, batch, pool
        self._scenes: dict[int, YearPair] = {}

    def __call__(self, step: int) -> Sample:
        rng = np.random.default_rng([0, step])
        self._scenes.pop(step - self.pool, None)
        numbers = rng.integers(max(step - self.pool + 1, 0), step + self.batch, self.batch)
        return Sample.stack([self._draw_crop(int(number), rng) for number in numbers])

    def _draw_crop(self, number: int, rng: np.random.Generator) -> Sample:
        if number not in self._scenes:
            self._scenes[number] = _simulate_pair(self.collections, np.random.default_rng([1, number]))
        y, x = SCALE * rng.integers((_SCENE_PX - _CROP_PX) // SCALE + 1, size=2)
        flip, parts = draw_flip(rng), []
        for part in self._scenes[number]:
            k = _SCENE_PX // part.shape[-1]
            parts.append(flip(part[..., y // k : (y + _CROP_PX) // k, x // k : (x + _CROP_PX) // k]))
        coarse, blur, fine, degraded, known, truth = parts
        gain = (draw_normal(rng, 0.08, len(coarse), 1, 1) + rng.normal(0, 0.2)).exp()
        known = known * (rng.random() > 0.2)
        bands = RGB if rng.random() < 0.2 else RGBN
        return _to_sample([gain * coarse, blur, gain * fine, gain * degraded, known, gain * truth], len(bands))


def simulate_validation(collections: Sequence[Collection], batches: int = 8) -> list[Sample]:
    rng = np.random.default_rng(2)
    return [Sample.stack([_to_sample(_simulate_pair(collections, rng)) for _ in range(8)]) for _ in range(batches)]
