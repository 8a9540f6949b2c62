"""How blurred a coarse image is, judged beside sharp images of its ground.

A blur is a position along a row of point spreads, from a sample of half a pixel to soft optics. Between two of them,
it is their mix.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from cubesr.core.grid import Window
from cubesr.gapfill.local import Nodes, filtered, smooth

# The width of the detector and the sigma of the optics, in coarse pixels. Sentinel-2 lies near 2.7.
SPREADS = ((0.5, 0.0), (1.0, 0.0), (1.0, 0.3), (1.0, 0.5), (1.0, 0.75))
USUAL_BLUR = 1.5
_LEAST_PIXELS = 36


@lru_cache(maxsize=32)
def _taps(width: float, sigma: float, scale: int) -> tuple[float, ...]:
    reach = round(3 * sigma * scale)
    distance = ((torch.arange(-reach, scale + reach) + 0.5) / scale - 0.5).abs()
    inner, outer = (torch.special.ndtr((edge - distance) / (sigma or 1e-3)) for edge in (-width / 2, width / 2))
    return tuple((outer - inner).tolist())


def views(sharp: Tensor, scale: int) -> Tensor:
    """(spread, band, y, x): what each of the spreads makes of (band, Y, X)."""
    return torch.stack([filtered(sharp, _taps(*spread, scale), scale) for spread in SPREADS])


def sensed(sharp: Tensor, blur: Tensor) -> Tensor:
    """As ``mixed`` of ``views``, without those that have no share."""
    scale, near = sharp.shape[-1] // blur.shape[-1], range(int(blur.min()), math.ceil(blur.max() - 1e-4) + 1)
    return mixed(torch.stack([filtered(sharp, _taps(*SPREADS[n], scale), scale) for n in near]), blur - near[0])


def mixed(seen: Tensor, blur: Tensor) -> Tensor:
    """The view at each pixel's ``blur``."""
    shares = (1 - (blur - torch.arange(len(seen))[:, None, None]).abs()).clamp(min=0)
    return (seen * shares[:, None]).sum(0)


def find_blur(coarse: Tensor, others: Sequence[tuple[Tensor, Tensor]], nodes: Nodes) -> Tensor:
    """The blur at which sharp images have as much fine detail for their broad detail as ``coarse`` has.

    ``others`` are their aligned ``views`` and the pixels that they share with it. A least-squares fit would take
    every change on the ground for blur; a ratio of powers does not.
    """
    bands = []
    for seen, shared in others:
        images = torch.cat([coarse[None], seen])
        soft = smooth(images, 0.8, shared)
        bands.append(((images - soft) * shared, (soft - smooth(soft, 2.0, shared)) * shared, shared))

    def judge(square: Window) -> tuple[float, float] | None:
        found = []
        for fine, broad, shared in bands:
            if (count := float(shared[square].sum())) >= _LEAST_PIXELS:
                fine, broad = fine[..., *square], broad[..., *square]
                powers = [part.square().sum((2, 3)).double() + 1e-20 for part in (fine, broad)]
                ratios = (powers[1] / powers[0]).log().mean(1).numpy()
                alike = float(((broad[0] * broad[2]).sum((1, 2)) ** 2 / (powers[1][0] * powers[1][2])).mean())
                blur = np.interp(ratios[0], np.maximum.accumulate(ratios[1:]), range(len(SPREADS)))
                found.append((blur, count * alike**2 / (1.01 - alike)))
        blurs, weights = np.array([*found, (USUAL_BLUR, 10.0)]).T
        return blurs @ weights / weights.sum(), weights.sum()

    return nodes.field(judge, USUAL_BLUR)
