"""Samples for the network of gap filling: a coarse image, high-resolution ones of other dates, and the truth."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.gapfill.fusion import ReferenceImage, fuse_references
from cubesr.gapfill.match import FineImage, match_images, warp
from cubesr.imaging.filters import resize, smooth
from cubesr.imaging.nodes import NodeGrid
from cubesr.imaging.psf import PSF_FAMILY, apply_blur, apply_psf_family, mix_psf_family
from cubesr.nn.borrow import SCALE, mirror_edges, stack_inputs
from cubesr.sensors import RGB, RGBN
from cubesr.training.losses import Sample
from cubesr.training.samples import draw_flip
from cubesr.training.simulator.change import add_objects, change_surface, draw_smooth_field, transplant_plots
from cubesr.training.simulator.ground import draw_normal, recolour, to_plausible_reflectance
from cubesr.training.simulator.sensor import Acquisition, observe

_SCENE_PX, _SLACK_PX = 30, 2  # of the coarse image, and of the ground around it
# A batch is drawn from this many scenes, one of which is replaced each step.
_POOL = 300
YearPair = list[Tensor]  # the arguments of ``stack_inputs``, then the truth


class Ground(NamedTuple):
    """Sites of one kind, each (date, band, y, x): uint8 display values, or float32 reflectance."""

    sites: Sequence[Tensor]
    weight: float  # how often it is drawn
    is_satellite: bool = False  # at 10 m, so that a third of its resolution is Landsat's


def _draw_dates(site: Tensor, side: int, rng: np.random.Generator) -> Tensor:
    """Up to three dates of a square of the site, in any order. A large site is sometimes reduced."""
    zoom = int(rng.integers(1, min(min(site.shape[-2:]) // side, 3) + 1))
    y, x = (rng.integers(size - zoom * side + 1) for size in site.shape[-2:])
    dates = site[rng.permutation(len(site))[:3], :, y : y + zoom * side, x : x + zoom * side]
    as_displayed = site.dtype == torch.uint8 and site.shape[1] == len(RGBN) and rng.random() < 0.6
    dates = F.avg_pool2d(dates / 255 if as_displayed else to_plausible_reflectance(dates, rng), zoom)
    return recolour(dates, rng) if rng.random() < 0.3 else dates


def _draw_tall_objects(ground: Tensor, rng: np.random.Generator) -> Tensor:
    """The share (1, y, x) of each pixel that is roofs and trees. They are patches of one colour, so edges are real."""
    likeness = smooth((ground * draw_normal(rng, 1, len(ground), 1, 1)).sum(0, True), rng.uniform(0.7, 2))
    return (4 * (likeness - likeness.quantile(rng.uniform(0.55, 0.85))) / (likeness.std() + 1e-6)).clamp(0, 1)


def _view_anew(ground: Tensor, tall: Tensor, rng: np.random.Generator) -> Tensor:
    """Another flight over (band, y, x): what is ``tall`` leans by up to about 4 px, and casts other shadows."""
    side = ground.shape[-1]
    height = (1 + 0.5 * draw_smooth_field(side, 8, rng)).clamp(min=0) * rng.uniform(0.3, 1.5)
    sun, lean = (height * draw_normal(rng, sigma, 2, 1, 1) for sigma in (2, 1))
    shadow = torch.maximum(warp(tall, sun, "bilinear"), warp(tall, sun / 2, "bilinear"))
    leaning = warp(torch.cat([ground, tall]), lean)
    return (ground * (1 - rng.uniform(0, 0.6) * shadow)).lerp(leaning[:-1], leaning[-1:].clamp(0, 1))


def _make_up_date(ground: Tensor, tall: Tensor, rng: np.random.Generator) -> Tensor:
    """Another year of the same ground, in which some of the finest texture is new too."""
    texture = (ground - smooth(ground, rng.uniform(0.7, 2))).flip(1, 2)
    return change_surface(_view_anew(ground, tall, rng) + rng.uniform(0, 0.7) * texture, rng.uniform(0, 1) ** 2, rng)


def _draw_years(ground: Ground, side: int, rng: np.random.Generator) -> list[Tensor]:
    """The truth, and one or two other years: real ones, made-up ones, or another place."""
    truth, *others = _draw_dates(ground.sites[int(rng.integers(len(ground.sites)))], side, rng)
    tall, kind = _draw_tall_objects(truth, rng) * (not ground.is_satellite), rng.random()
    if not others or kind < 0.06:
        others = [_make_up_date(truth, tall, rng) for _ in range(2)]
        truth = _view_anew(truth, tall, rng) if kind < 0.5 else truth
    elif kind < 0.09:
        others = [other.flip(1) for other in others]
    elif kind < 0.12:
        others = [truth.lerp(other, rng.uniform(0, 0.6)) for other in others]
    elif ground.is_satellite and kind < 0.75:  # a stack spans only weeks
        others = [change_surface(other.clone(), rng.uniform(0.3, 1), rng) for other in others]
    elif kind < 0.25:
        others = [_view_anew(other, _draw_tall_objects(other, rng), rng) for other in others]
    if len(others) == 1 and rng.random() < 0.4:
        others.append(_make_up_date(others[0].lerp(truth, rng.uniform(0, 0.5)), tall, rng))
    years = [each.clone() for each in [truth, *others][: 2 if rng.random() < 0.25 else 3]]
    if rng.random() < 0.45:  # plots that were built on or cleared, in one year or in all the others
        for changed in (years[:1], years[1:], years[-1:]):
            state = int(rng.integers(2**32))
            for year, same in ((year, np.random.default_rng(state)) for year in changed):
                add_objects(year, same.poisson(0.5), same)
                transplant_plots(year, truth.flip(1, 2), same.poisson(0.5), same)
    return years


def _draw_coarse(truth: Tensor, is_satellite: bool, rng: np.random.Generator) -> Tensor:
    kind, side = rng.random(), truth.shape[-1] // SCALE
    if is_satellite and kind < 0.75:
        optics, heading = rng.uniform(0.85, 1.15), rng.uniform(-20, 20)
        noise = rng.uniform(0, 0.05) * float(truth.std())
        return observe(truth, Acquisition(blur=optics, heading_deg=heading, noise=noise), rng)
    if kind > 0.95:
        return F.interpolate(truth[None], side, mode="bicubic", antialias=True)[0]
    blur = torch.tensor(1.0 if kind < 0.68 else rng.uniform(0, len(PSF_FAMILY) - 1))
    noise = rng.uniform(0, 0.06) * float(truth.std()) * (rng.random() < 0.3)
    return mix_psf_family(apply_psf_family(truth, SCALE), blur) + draw_normal(rng, noise, len(truth), side, side)


def _spoil(image: Tensor, rng: np.random.Generator) -> Tensor:
    """As an archive may have it: softer, through another tone curve, or with a part missing."""
    if rng.random() < 0.1:
        image = smooth(image, rng.uniform(0.4, 1))
    if rng.random() < 0.2:
        image = (image - image.min()) ** rng.uniform(0.4, 0.9)
    if rng.random() < 0.08:
        field = draw_smooth_field(image.shape[-1], 3, rng)
        image = torch.where(field > field.median().clamp(min=0.5), torch.nan, image)
    return image


def _simulate_pair(grounds: Sequence[Ground], rng: np.random.Generator) -> YearPair:
    """The other years lie up to a coarse pixel off, and are matched and fused as in ``fill_gaps``."""
    weights = np.array([ground.weight for ground in grounds])
    ground = grounds[rng.choice(len(grounds), p=weights / weights.sum())]
    scale, slack = 3 if ground.is_satellite else SCALE, _SLACK_PX
    side, working = scale * _SCENE_PX, (SCALE * _SCENE_PX,) * 2
    years = _draw_years(ground, side + scale * slack, rng)
    shifts = rng.uniform(-scale, scale, (len(years), 2)) * rng.choice([0, 0.25, 0.5], (len(years), 1))
    corners = (rng.integers(scale * slack + 1, size=2) + shifts.round().astype(int)).clip(0, scale * slack)
    truth, *others = (year[:, y : y + side, x : x + side] for year, (y, x) in zip(years, corners, strict=True))
    truth = resize(truth, working)
    is_satellite = ground.is_satellite or rng.random() < 0.2
    coarse, nodes = _draw_coarse(truth, is_satellite, rng), NodeGrid.over((_SCENE_PX, _SCENE_PX))
    images = [FineImage.of(_spoil(other, rng).numpy(), scale) for other in others]
    matches, blur = match_images(coarse.numpy(), images, RGBN, nodes, is_satellite=is_satellite)
    references = [ReferenceImage(each.image, found, found.known) for each, found in zip(images, matches, strict=True)]
    fused = fuse_references(coarse, references)
    fine = resize(fused.image, working)
    return list(mirror_edges([coarse, blur, fine, apply_blur(fine, blur), fused.known, truth]))


def _to_sample(parts: YearPair, bands: int = len(RGBN)) -> Sample:
    coarse, blur, fine, degraded, known, truth = parts
    truth = torch.cat([truth[:bands], truth[:bands].mean(0).expand(len(truth) - bands, -1, -1)])
    return Sample(stack_inputs(coarse[:bands], blur, fine[:bands], degraded[:bands], known), truth)


class YearPairBatches:
    """Batches as a pure function of the step."""

    def __init__(self, grounds: Sequence[Ground], *, batch: int = 6, pool: int = _POOL, seed: int = 0) -> None:
        self.grounds, self.batch, self.pool, self.seed = grounds, batch, pool, seed
        self._scenes: dict[int, YearPair] = {}

    def __call__(self, step: int) -> Sample:
        rng = np.random.default_rng([self.seed, 0, step])
        self._scenes.pop(step - 1, None)
        return Sample.stack(
            [self._vary(int(number), rng) for number in step + rng.integers(self.pool, size=self.batch)]
        )

    def _vary(self, number: int, rng: np.random.Generator) -> Sample:
        if number not in self._scenes:
            self._scenes[number] = _simulate_pair(self.grounds, np.random.default_rng([self.seed, 1, number]))
        coarse, blur, fine, degraded, known, truth = map(draw_flip(rng), self._scenes[number])
        gain = (draw_normal(rng, 0.08, len(coarse), 1, 1) + rng.normal(0, 0.2)).exp()
        known = known * (rng.random() > 0.08)
        bands = RGB if rng.random() < 0.15 else RGBN
        return _to_sample([gain * coarse, blur, gain * fine, gain * degraded, known, gain * truth], len(bands))


def simulate_validation(grounds: Sequence[Ground], batches: int = 8) -> list[Sample]:
    rng = np.random.default_rng(2)
    return [Sample.stack([_to_sample(_simulate_pair(grounds, rng)) for _ in range(8)]) for _ in range(batches)]
