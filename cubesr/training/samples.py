"""Simulated scenes, and the batches cut from them. Both are pure functions of a seed and an index."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cubesr.imaging.resample import translate
from cubesr.training.distil import Teacher
from cubesr.training.losses import Sample
from cubesr.training.simulator import change
from cubesr.training.simulator.ground import Collection, draw_collection, draw_ground, draw_normal
from cubesr.training.simulator.sensor import Acquisition, observe

SCALE = 4
REVISITS = 8
LONG_REVISITS = 16
SCENE_PX = 64
# Registration mirrors the edge of a simulated image, so this much is cut away.
_RIM_PX = 3
# Scenes with more dates cost more to simulate, so their pool is this many times smaller and slower.
_LONG_RARITY = 10
_REVISIT_CYCLE = (8, 8, 1, 8, 16, 4, 8, 8, 2, 8, 6, 8, 1, 8, 3, 8, 11, 5, 8, 7)


def _draw_optics(rng: np.random.Generator) -> Acquisition:
    """Level-2A measures as about 0.8 times as soft as its published point spread; benchmarks/optics.py measures it."""
    blurs = rng.normal(0.82, 0.04), rng.normal(1, 0.04), rng.uniform(0.75, 1.45)
    noise = np.exp(rng.uniform(np.log(2e-4), np.log(2e-3)))
    return Acquisition(
        blur=blurs[rng.choice(3, p=[0.42, 0.38, 0.2])],
        heading_deg=rng.uniform(7, 16) if rng.random() < 0.7 else rng.uniform(0, 35),
        noise=noise,
        band_blur=tuple(np.exp(rng.normal(0, rng.choice([0.02, 0.04, 0.1]), 4).clip(-0.12, 0.25)).tolist()),
        smear=np.exp(rng.normal(0, 0.05)),
        band_shift_px=rng.uniform(0, 0.04),
        shot_noise=rng.uniform(0, 0.004) * (rng.random() < 0.6),
        warp=[None, "bilinear", "bicubic"][rng.choice(3, p=[0.93, 0.05, 0.02])],
        warp_deg=rng.uniform(0.5, 5),
    )


def simulate_scene(
    collections: Sequence[Collection], rng: np.random.Generator, dates: int = REVISITS, teacher: Teacher | None = None
) -> Sample:
    """Draw ground, a sensor and its dates, and give what the network would get after selection."""
    grounds = draw_ground(draw_collection(collections, rng), SCALE * (SCENE_PX + 2 * _RIM_PX), REVISITS, rng)
    if rng.random() < 0.3:
        change.add_objects(grounds, int(rng.integers(1, 25)), rng)
    truth = grounds[0].clone()
    if rng.random() < 0.2:  # things that only the target date has
        change.add_objects(truth, int(rng.integers(1, 5)), rng)
    glinting = rng.random() < 0.12
    if glinting:
        change.add_glints(truth, int(rng.integers(2, 12)), rng)
    if rng.random() < 0.05:  # the target date is shown as it was, thin cloud and all
        truth = change.add_cloud(truth, rng, scale=SCALE)

    optics = _draw_optics(rng)
    seasons = rng.uniform(0, 1.3) if rng.random() < (0.55 if len(grounds) == 1 else 0.25) else 0
    sky, cloudiness = rng.uniform(0.2, 1.3), rng.choice([0, 0, 0.15, 0.4])
    geolocation, misregistration = rng.uniform(0.1, 0.5), np.exp(rng.uniform(np.log(0.015), np.log(0.12)))
    from_next_zone = 0.5 * (rng.random() < 0.04)

    frames = [observe(truth, optics, rng)]
    for _ in range(dates - 1):
        date = (
            len(frames) if len(frames) < len(grounds) == REVISITS and rng.random() < 0.9 else rng.integers(len(grounds))
        )
        ground = change.change_surface(grounds[date], seasons * rng.random(), rng)
        if glinting and rng.random() < 0.3:
            ground = ground.clone()
            change.add_glints(ground, 3, rng)
        shift = rng.normal(0, geolocation, 2)
        overpass = replace(
            optics,
            blur=optics.blur * rng.normal(1, 0.03),
            heading_deg=optics.heading_deg + rng.normal(0, 1),
            shift_px=(shift[0], shift[1]),
            warp="nearest" if rng.random() < from_next_zone else optics.warp,
        )
        frame = change.change_atmosphere(observe(ground, overpass, rng), sky, rng)
        if rng.random() < cloudiness:
            frame = change.add_cloud(frame, rng)
        back = rng.normal(-shift, misregistration)
        frames.append(torch.from_numpy(translate(frame.numpy(), (back[0], back[1]))))
    stack = torch.stack(frames)
    if glinting and rng.random() < 0.7:  # detectors saturate, and products cut off the ringing around them
        stack = stack.clamp(rng.choice([0, -0.1]), rng.uniform(1.4, 2.2))
    if teacher is not None and not glinting:  # relabelling would ring around a glint
        truth = teacher.relabel(Sample(stack, truth), optics)
    if rng.random() < 0.4:
        _add_ghosts(stack, optics, rng)
    if rng.random() < 0.2:
        stack = _mask_and_fill(stack, rng)
    if rng.random() < 0.08:  # selection found too few dates, and repeats the target
        stack[rng.integers(1, dates) :] = stack[0]
    rim, fine_rim = slice(_RIM_PX, -_RIM_PX), slice(SCALE * _RIM_PX, -SCALE * _RIM_PX)
    return Sample(stack[..., rim, rim], truth[..., fine_rim, fine_rim])


def _add_ghosts(frames: Tensor, optics: Acquisition, rng: np.random.Generator) -> None:
    """Add small things to most or all dates but the target, in place. They agree, yet must not show."""
    objects = change.draw_small_objects(SCALE * frames.shape[-1], int(rng.integers(15, 70)), rng)
    share = rng.choice([0.6, 1, 1])
    for frame in frames[1:]:
        if rng.random() < share:
            frame += observe(objects, replace(optics, noise=0, shot_noise=0), rng)


def _mask_and_fill(frames: Tensor, rng: np.random.Generator) -> Tensor:
    """Replace masked clouds as selection does: with the target image, at the revisit's own brightness."""
    hidden = change.draw_smooth_field(frames.shape[-1], 5, rng, channels=len(frames))[:, None] > rng.uniform(-1.5, 1)
    stand_in = frames[0] + (frames - frames[0]).mean((2, 3), keepdim=True)
    return torch.where(hidden, stand_in, frames)


def count_revisits(step: int) -> int:
    """How many revisits a step's batch has, so that the network learns to take any number."""
    return _REVISIT_CYCLE[step % len(_REVISIT_CYCLE)]


def draw_flip(rng: np.random.Generator) -> Callable[[Tensor], Tensor]:
    """One of the eight flips and rotations of (..., y, x)."""
    axes, transposed = [axis for axis in (-2, -1) if rng.random() < 0.5], rng.random() < 0.5
    return lambda image: (image.mT if transposed else image).flip(axes)


def augment(crop: Sample, revisits: int, rng: np.random.Generator) -> Sample:
    """Up to ``revisits`` dates in a new order, flipped and tinted. A stack of crops is augmented as one."""
    order, flip = [0, *(1 + rng.permutation(crop.frames.shape[-4] - 1)[: revisits - 1])], draw_flip(rng)
    gain = draw_normal(rng, 0.1, crop.truth.shape[-3], 1, 1).exp().to(crop.truth.device)
    return Sample(gain * flip(crop.frames[..., order, :, :, :]), gain * flip(crop.truth))


class Batches:
    """Batches cut from a sliding pool of scenes, since a scene costs more to simulate than to learn from.

    To keep a GPU busy, ``workers`` processes simulate ahead, the pool lies on ``device``, and scenes are stacked,
    cropped and augmented ``together``.
    """

    def __init__(
        self,
        collections: Sequence[Collection],
        *,
        seed: int,
        batch: int = 8,
        crop_px: int = 32,
        pool: int = 600,  # scenes in memory
        reuse: float = 10.0,  # times that each simulated pixel is learnt from
        together: int = 1,
        workers: int = 0,
        device: torch.device | str = "cpu",
        teacher: Teacher | None = None,
    ) -> None:
        together = math.gcd(together, batch)
        self.seed, self.draws, self.crop_px = seed, batch // together, crop_px
        self.stacks_per_step, self.stacks = self.draws * (crop_px / SCENE_PX) ** 2 / reuse, pool // together
        self._pools = {
            dates: _ScenePool(
                _SceneStacks(collections, seed, dates, together, teacher), -(-workers // share), torch.device(device)
            )
            for dates, share in [(REVISITS, 1), (LONG_REVISITS, 4)]
        }

    def __call__(self, step: int) -> Sample:
        rng = np.random.default_rng([self.seed, 0, step])
        revisits = count_revisits(step)
        dates, rarity = (REVISITS, 1) if revisits <= REVISITS else (LONG_REVISITS, _LONG_RARITY)
        first = int(step * self.stacks_per_step / rarity)
        drawn = first + rng.integers(-(-self.stacks // rarity), size=self.draws)
        crops = [self._crop(stack, revisits, rng) for stack in self._pools[dates].take(drawn.tolist(), first)]
        return Sample(*map(torch.cat, zip(*crops, strict=True)))

    def _crop(self, scenes: Sample, revisits: int, rng: np.random.Generator) -> Sample:
        y, x = rng.integers(SCENE_PX - self.crop_px + 1, size=2)
        return augment(scenes.crop(y, x, self.crop_px), revisits, rng)


@dataclass
class _SceneStacks(Dataset[Sample]):
    collections: Sequence[Collection]
    seed: int
    dates: int
    together: int
    teacher: Teacher | None

    def __getitem__(self, index: int) -> Sample:
        numbers = range(index * self.together, (index + 1) * self.together)
        rngs = (np.random.default_rng([self.seed, self.dates, number]) for number in numbers)
        return Sample.stack([simulate_scene(self.collections, rng, self.dates, self.teacher) for rng in rngs])


class _ScenePool:
    def __init__(self, stacks: _SceneStacks, workers: int, device: torch.device) -> None:
        self.stacks, self.workers, self.device = stacks, workers, device
        self._held: dict[int, Sample] = {}
        self._ahead: Iterator[tuple[int, Sample]] | None = None

    def take(self, indices: Sequence[int], first: int) -> list[Sample]:
        """The stacks at ``indices``. Those before ``first`` are dropped."""
        self._held = {index: stack for index, stack in self._held.items() if index >= first}
        if self.workers and self._ahead is None:
            self._ahead = enumerate(
                DataLoader(self.stacks, None, sampler=count(first), num_workers=self.workers), first
            )
        for wanted in indices:
            while wanted not in self._held:
                index, stack = next(self._ahead) if self._ahead else (wanted, self.stacks[wanted])
                self._held[index] = stack.to(self.device)
        return [self._held[index] for index in indices]


def held_out(collections: Sequence[Collection], batches: int = 3) -> list[Sample]:
    """Fixed batches of whole scenes from each collection."""
    rng = np.random.default_rng(0)
    return [Sample.stack([simulate_scene([c], rng) for _ in range(8)]) for c in collections for _ in range(batches)]
