"""The network of gap filling: it upscales a coarse image with another year's detail, where the ground is unchanged."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.imaging.filters import interpolate_subpixels
from cubesr.nn.contrast import local_mean
from cubesr.nn.network import Config, Network, Prediction, conv3

SCALE, BANDS = 4, 4
_CELL, _GATES = SCALE**2, 4
_NOISE_FLOOR = 1e-3
_NEAR, _WIDE = (1, 2, 1), (1, 3, 5, 6, 5, 3, 1)


@dataclass(frozen=True, kw_only=True)
class BorrowConfig(Config):
    width: int = 64
    blocks: int = 5
    fine_width: int = 32  # of the layers at twice the coarse size


def stack_inputs(coarse: Tensor, blur: Tensor, sharp: Tensor, degraded: Tensor, known: Tensor) -> Tensor:
    """The network's input, (plane, band, y, x).

    ``sharp`` is the other year, aligned, in the same radiometry and ``SCALE`` times as fine. ``degraded`` is it
    through the sensor's PSF, and ``known`` is 1 where it has data. A mean of the bands stands in for missing ones.
    """
    cells = F.pixel_unshuffle(sharp[:, None], SCALE).transpose(0, 1)
    planes = torch.cat([torch.stack([coarse, degraded, blur.expand_as(coarse), known.expand_as(coarse)]), cells])
    return torch.cat([planes, planes.mean(1, keepdim=True).expand(-1, BANDS - len(coarse), -1, -1)], 1)


class _GatedBlock(nn.Module):
    """Comparing two images takes products, which a gate gives and a ReLU does not."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spread, self.project = conv3(width, 2 * width), nn.Conv2d(width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        normalised = F.layer_norm(features.movedim(1, -1), features.shape[1:2]).movedim(-1, 1)
        gate, value = self.spread(normalised).chunk(2, 1)
        return features + self.project(F.silu(gate) * value)


class Borrow(Network):
    """It adds the other year's detail through gates, and a residual in units of the coarse image's own contrast.

    So on even ground, nothing but the gates can bring in an object, and with open gates unchanged ground is exact.
    Each sub-pixel has four: for the detail, its finest part, and its two slopes, which move it a little.
    """

    revisits = 4 + _CELL
    halo = 8

    def __init__(self, config: BorrowConfig) -> None:
        width, fine = config.width, config.fine_width
        super().__init__(config, width)
        self.from_coarse, self.from_sharp = conv3(7 * BANDS + 4, width), nn.Conv2d(BANDS * _CELL, width, 1)
        self.blocks = nn.Sequential(*(_GatedBlock(width) for _ in range(config.blocks)))
        self.head = conv3(width, (BANDS + _GATES) * _CELL + BANDS**2)
        self.fine_from_sharp, self.fine_from_coarse = conv3(4 * BANDS, fine), nn.Conv2d(width, 4 * fine, 1)
        self.refine = nn.Sequential(nn.ReLU(), conv3(fine, fine), nn.ReLU(), conv3(fine, fine), nn.ReLU())
        self.fine_head = nn.Conv2d(fine, (BANDS + _GATES) * 4, 1)
        for parameter in self.fine_head.parameters():
            nn.init.zeros_(parameter)

    def predict(self, frames: Tensor) -> Prediction:
        dtype, known = self.head.weight.dtype, frames[:, 3, :1]
        with torch.autocast(frames.device.type, enabled=False):
            described, gain, unit = _describe_coarse_pair(frames[:, 0], frames[:, 1], frames[:, 2, :1], known)
            sharp = frames[:, 4:].transpose(1, 2).flatten(1, 2)
            borrowed = (sharp - interpolate_subpixels(frames[:, 1], SCALE, "bicubic")) * known
            borrowed = borrowed.unflatten(1, (BANDS, _CELL))
            shape = borrowed * unit[:, :, None]
            shape = (shape * (1 + shape.square() / 16).rsqrt()).flatten(1, 2).to(dtype)
        features = self.blocks(self.from_coarse(described.to(dtype)) + self.from_sharp(shape))
        halves = F.pixel_unshuffle(F.pixel_shuffle(shape, SCALE), 2).contiguous(memory_format=torch.channels_last)
        fine = self.refine(self.fine_from_sharp(halves) + F.pixel_shuffle(self.fine_from_coarse(features), 2))
        fine = F.pixel_unshuffle(F.pixel_shuffle(self.fine_head(fine), 2), SCALE).float().contiguous()
        cells, colours = self.head(features).float().contiguous().split([fine.shape[1], BANDS**2], 1)
        with torch.autocast(frames.device.type, enabled=False):
            own, gates = (cells + fine).unflatten(1, (-1, _CELL)).split([BANDS, _GATES], 1)
            residual = own * gain[:, :, None]
            if self.training or known.any():  # a recorded training pass cannot branch
                colours = (colours / 4).unflatten(1, (BANDS, BANDS, 1))
                weights = [*(gates * known[:, :, None]).split(1, 1), *colours.unbind(1)]
                terms = [borrowed, *_compute_derivatives(sharp), *borrowed.split(1, 1)]
                for weight, term in zip(weights, terms, strict=True):
                    residual.addcmul_(weight, term)
        return Prediction(features, residual.flatten(1, 2))


def _compute_derivatives(cells: Tensor) -> list[Tensor]:
    """The curvature and the two slopes of an image that is given as sub-pixels, each (batch, band, cell, y, x)."""
    image = F.pad(centre := F.pixel_shuffle(cells, SCALE), (1, 1, 1, 1), "replicate")
    left, right, up, down = image[..., 1:-1, :-2], image[..., 1:-1, 2:], image[..., :-2, 1:-1], image[..., 2:, 1:-1]
    parts = [
        (left + right).add_(up).add_(down).sub_(centre, alpha=4).div_(-8),
        (right - left).div_(2),
        (down - up).div_(2),
    ]
    return [F.pixel_unshuffle(part, SCALE).unflatten(1, (BANDS, _CELL)) for part in parts]


def _describe_coarse_pair(
    coarse: Tensor, degraded: Tensor, blur: Tensor, known: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What the two coarse images show and how well they agree; the contrast of the first; and 1 over that of both."""
    both = torch.cat([coarse, degraded], 1).contiguous(memory_format=torch.channels_last)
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
        torch.asinh((coarse - degraded) * unit) / 2 * known,
        torch.asinh(10 * level[:, :BANDS]) - 1.5,
        (wide_misfit / power).mean(1, keepdim=True).log() / 3 * known,
        own_power.mean(1, keepdim=True).log() / 4 + 1.6,
        blur - 2,
        known,
    ]
    return torch.cat(parts, 1), (own_power - _NOISE_FLOOR**2).clamp(min=0).sqrt(), unit
