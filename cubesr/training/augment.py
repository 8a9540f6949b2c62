"""The same crop, seen otherwise."""

import numpy as np

from cubesr.training.losses import Sample
from cubesr.training.simulator.ground import normal

_REVISIT_CYCLE = (8, 8, 1, 8, 16, 4, 8, 8, 2, 8, 6, 8, 1, 8, 3, 8, 11, 5, 8, 7)


def revisits_at(step: int) -> int:
    """How many revisits a step's batch has, so that the network learns to take any number."""
    return _REVISIT_CYCLE[step % len(_REVISIT_CYCLE)]


def vary(crop: Sample, revisits: int, rng: np.random.Generator) -> Sample:
    """Up to ``revisits`` dates in a new order, flipped and tinted. A stack of crops is varied as one."""
    order = [0, *(1 + rng.permutation(crop.frames.shape[-4] - 1)[: revisits - 1])]
    flips, transposed = [axis for axis in (-2, -1) if rng.random() < 0.5], rng.random() < 0.5
    gain = normal(rng, 0.1, crop.truth.shape[-3], 1, 1).exp().to(crop.truth.device)
    return Sample(
        *(
            gain * (image.mT if transposed else image).flip(flips)
            for image in (crop.frames[..., order, :, :, :], crop.truth)
        )
    )
