"""Simulated scenes, and the batches cut from them. Both are pure functions of a seed and an index."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cubesr.revisits.resample import translate
from cubesr.training import change
from cubesr.training.ground import Collection, draw_ground, normal
from cubesr.training.sensor import Acquisition, observe

SCALE = 4
REVISITS = 8
SCENE_PX = 64
# Registration mirrors the edge of a simulated image, so this much is cut away.
_RIM_PX = 3
# How many revisits the batches of one cycle have.
_REVISIT_CYCLE = (8, 8, 1, 8, 8, 4, 8, 8, 2, 8, 6, 8, 1, 8, 3, 8, 8, 5, 8, 7)


class Sample(NamedTuple):
    frames: Tensor  # (..., revisit, band, y, x), registered, the target date first
    truth: Tensor  # (..., band, 4y, 4x)


def simulate_scene(collections: Sequence[Collection], rng: np.random.Generator) -> Sample:
    """Draw ground, a sensor and eight dates, and give what the network would get after selection."""
    weights = np.array([collection.weight for collection in collections])
    collection = collections[rng.choice(len(collections), p=weights / weights.sum())]
    grounds = draw_ground(collection, SCALE * (SCENE_PX + 2 * _RIM_PX), REVISITS, rng)
    if rng.random() < 0.3:
        change.add_objects(grounds, int(rng.integers(1, 25)), rng)
    truth = grounds[0].clone()
    if rng.random() < 0.2:  # things that only the target date has
        change.add_objects(truth, int(rng.integers(1, 5)), rng)
    glinting = rng.random() < 0.15
    if glinting:
        change.add_glints(truth, int(rng.integers(2, 12)), rng)

    blur = rng.normal(1, 0.05) if rng.random() < 0.55 else rng.uniform(0.85, 1.45)
    heading = rng.uniform(7, 16) if rng.random() < 0.7 else rng.uniform(0, 35)
    noise = np.exp(rng.uniform(np.log(2e-4), np.log(2.5e-3)))
    seasons = rng.uniform(0, 1.3) if rng.random() < (0.55 if len(grounds) == 1 else 0.25) else 0
    sky, cloudiness = rng.uniform(0.2, 1.3), rng.choice([0, 0, 0.15, 0.4])
    geolocation, misregistration = rng.uniform(0.1, 0.5), np.exp(rng.uniform(np.log(0.015), np.log(0.12)))

    frames = [observe(truth, Acquisition(blur, heading, noise), rng)]
    for _ in range(REVISITS - 1):
        date = len(frames) if len(grounds) == REVISITS and rng.random() < 0.9 else rng.integers(len(grounds))
        ground = change.another_day(grounds[date], seasons * rng.random(), rng)
        if glinting and rng.random() < 0.3:
            ground = ground.clone()
            change.add_glints(ground, 3, rng)
        shift = rng.normal(0, geolocation, 2)
        optics = Acquisition(blur * rng.normal(1, 0.03), heading + rng.normal(0, 1), noise, (shift[0], shift[1]))
        frame = change.another_sky(observe(ground, optics, rng), sky, rng)
        if rng.random() < cloudiness:
            frame = change.missed_cloud(frame, rng)
        back = rng.normal(-shift, misregistration)
        frames.append(torch.from_numpy(translate(frame.numpy(), (back[0], back[1]))))
    stack = torch.stack(frames)
    if glinting and rng.random() < 0.7:  # detectors saturate, and products cut off the ringing around them
        stack = stack.clamp(rng.choice([0, -0.1]), rng.uniform(1.4, 2.2))
    if rng.random() < 0.2:
        stack = _hide_and_impute(stack, rng)
    rim, fine_rim = slice(_RIM_PX, -_RIM_PX), slice(SCALE * _RIM_PX, -SCALE * _RIM_PX)
    return Sample(stack[..., rim, rim], truth[..., fine_rim, fine_rim])


def _hide_and_impute(frames: Tensor, rng: np.random.Generator) -> Tensor:
    """Replace masked clouds as selection does: with the target image, at the revisit's own brightness."""
    hidden = change.smooth_field(frames.shape[-1], 5, rng, channels=len(frames))[:, None] > rng.uniform(-1.5, 1)
    stand_in = frames[0] + (frames - frames[0]).mean((2, 3), keepdim=True)
    return torch.where(hidden, stand_in, frames)


class Batches:
    """Batches cut from a sliding pool of scenes, since a scene costs more to simulate than to learn from."""

    def __init__(
        self, collections: Sequence[Collection], *, seed: int, batch: int, crop_px: int, pool: int, reuse: float
    ) -> None:
        self.collections, self.seed, self.batch, self.crop_px, self.pool = collections, seed, batch, crop_px, pool
        self.scenes_per_step = batch * (crop_px / SCENE_PX) ** 2 / reuse
        self._scenes: dict[int, Sample] = {}

    def __getitem__(self, step: int) -> Sample:
        rng = np.random.default_rng([self.seed, 0, step])
        first = int(step * self.scenes_per_step)
        self._scenes = {index: scene for index, scene in self._scenes.items() if index >= first}
        revisits = _REVISIT_CYCLE[step % len(_REVISIT_CYCLE)]
        crops = [
            self._crop(self._scene(first + int(i)), revisits, rng) for i in rng.integers(self.pool, size=self.batch)
        ]
        return Sample(*(torch.stack(part) for part in zip(*crops, strict=True)))

    def _scene(self, index: int) -> Sample:
        if index not in self._scenes:
            self._scenes[index] = simulate_scene(self.collections, np.random.default_rng([self.seed, 1, index]))
        return self._scenes[index]

    def _crop(self, scene: Sample, revisits: int, rng: np.random.Generator) -> Sample:
        y, x = rng.integers(SCENE_PX - self.crop_px + 1, size=2)
        order = [0, *(1 + rng.permutation(REVISITS - 1)[: revisits - 1])]
        flips, transposed = [axis for axis in (-2, -1) if rng.random() < 0.5], rng.random() < 0.5
        gain = normal(rng, 0.1, 4, 1, 1).exp()

        def cut(image: Tensor, scale: int) -> Tensor:
            image = image[..., scale * y : scale * (y + self.crop_px), scale * x : scale * (x + self.crop_px)]
            return gain * (image.mT if transposed else image).flip(flips)

        return Sample(cut(scene.frames, 1)[order], cut(scene.truth, SCALE))
