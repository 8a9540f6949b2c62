"""The network of gap filling: it upscales a coarse image with as much of another year's detail as still holds."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn.contrast import local_mean
from cubesr.nn.network import Config, Network, Prediction, conv3
from cubesr.nn.upsample import subpixels

SCALE, BANDS = 4, 4
_CELL = SCALE**2
_NOISE_FLOOR = 1e-3
_NEAR, _WIDE = (1, 2, 1), (1, 3, 5, 6, 5, 3, 1)


@dataclass(frozen=True, kw_only=True)
class BorrowConfig(Config):
    width: int = 48
    blocks: int = 4  # of two convolutions


def frames_of(coarse: Tensor, blur: Tensor, sharp: Tensor, seen: Tensor, known: Tensor) -> Tensor:
    """The network's input, (plane, band, y, x).

    ``sharp`` is the other year, aligned, in the same radiometry and ``SCALE`` times as fine. ``seen`` is what the
    sensor would make of it, and ``known`` is 1 where it has data. A mean of the bands stands in for missing ones.
    """
    cells = F.pixel_unshuffle(sharp[:, None], SCALE).transpose(0, 1)
    planes = torch.cat([torch.stack([coarse, seen, blur.expand_as(coarse), known.expand_as(coarse)]), cells])
    return torch.cat([planes, planes.mean(1, keepdim=True).expand(-1, BANDS - len(coarse), -1, -1)], 1)


class Borrow(Network):
    """It adds the other year's detail through gates, and a residual in units of the coarse image's own contrast.

    So on even ground, nothing but the gates can bring in an object, and with open gates unchanged ground is exact.
    """

    revisits = 4 + _CELL
    halo = 8

    def __init__(self, config: BorrowConfig) -> None:
        width = config.width
        super().__init__(config, width)
        self.from_coarse, self.from_sharp = conv3(6 * BANDS + 4, width), nn.Conv2d(BANDS * _CELL, width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv3(width, width), nn.ReLU(inplace=True), conv3(width, width)) for _ in range(config.blocks)
        )
        self.head = conv3(width, (BANDS + 2) * _CELL + 2 * BANDS)

    def predict(self, frames: Tensor) -> Prediction:
        dtype, known = self.head.weight.dtype, frames[:, 3, :1]
        with torch.autocast(frames.device.type, enabled=False):
            described, gain, unit = _describe(frames[:, 0], frames[:, 1], frames[:, 2, :1], known)
            lent = frames[:, 4:].transpose(1, 2).flatten(1, 2) - subpixels(frames[:, 1], SCALE, "bicubic")
            lent = (lent * known).unflatten(1, (BANDS, _CELL))
            soft = local_mean(F.pixel_shuffle(lent.flatten(1, 2), SCALE), _NEAR)
            finest = lent - F.pixel_unshuffle(soft, SCALE).unflatten(1, (BANDS, _CELL))
            shape = lent * unit[:, :, None]
            shape = (shape * (1 + shape.square() / 16).rsqrt()).flatten(1, 2)
        features = self.from_coarse(described.to(dtype)) + self.from_sharp(shape.to(dtype))
        for block in self.blocks:
            features = block(features).add_(features)
        output = self.head(features).float().contiguous()
        with torch.autocast(frames.device.type, enabled=False):
            own, gates, by_band = output.split([BANDS * _CELL, 2 * _CELL, 2 * BANDS], 1)
            gate, finest_gate = gates.unflatten(1, (2, 1, _CELL)).unbind(1)
            same_band, all_bands = by_band.unflatten(1, (2, BANDS, 1)).unbind(1)
            residual = own.unflatten(1, (BANDS, _CELL)) * gain[:, :, None] + (gate + same_band / 4) * lent
            residual = residual + finest_gate * finest + all_bands / 4 * lent.mean(1, keepdim=True)
        return Prediction(features, residual.flatten(1, 2))


def _describe(coarse: Tensor, seen: Tensor, blur: Tensor, known: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What the two coarse images show and how well they agree; the contrast of the first; and 1 over that of both."""
    both = torch.cat([coarse, seen], 1).contiguous(memory_format=torch.channels_last)
    level = local_mean(both, _WIDE)
    detail, other = (both - level).chunk(2, 1)
    other = other * known
    difference = (detail - other) * known
    powers = local_mean(torch.cat([detail, other, difference], 1).square(), _WIDE) + _NOISE_FLOOR**2
    own_power, other_power, wide_misfit = powers.chunk(3, 1)
    power = own_power + other_power * known / 2
    unit, near_misfit = power.rsqrt(), local_mean(difference.square(), _NEAR) + _NOISE_FLOOR**2
    parts = [
        detail * own_power.rsqrt(),
        other * unit,
        2 * difference * unit,
        (near_misfit / power).log() / 3 * known,
        (own_power / power).log(),
        torch.asinh(10 * level[:, :BANDS]) - 1.5,
        (wide_misfit / power).mean(1, keepdim=True).log() / 3 * known,
        own_power.mean(1, keepdim=True).log() / 4 + 1.6,
        blur - 2,
        known,
    ]
    return torch.cat(parts, 1), (own_power - _NOISE_FLOOR**2).clamp(min=0).sqrt(), unit
