"""The network of gap filling: it upscales a coarse image with another year's detail, where the ground is unchanged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.imaging.filters import interpolate_subpixels
from cubesr.nn.contrast import local_mean
from cubesr.nn.network import Config, Network, Prediction, conv3
from cubesr.nn.quantise import Conv, Encoding, list_encodings

SCALE, BANDS = 4, 4
MIRRORED_PX = 2  # the outer coarse pixels, which lack context and are not trained
_CELL, _GATES = SCALE**2, 4
_NOISE_FLOOR = 1e-3
_NEAR, _WIDE = (1, 2, 1), (1, 3, 5, 6, 5, 3, 1)


@dataclass(frozen=True, kw_only=True)
class BorrowConfig(Config):
    width: int = 64
    blocks: int = 5
    fine_width: int = 32  # of the layers at twice the coarse size
    saves_ranges: bool = False  # of its 8-bit tensors. A checkpoint without them runs in floating point.


def stack_inputs(coarse: Tensor, blur: Tensor, sharp: Tensor, degraded: Tensor, known: Tensor) -> Tensor:
    """The network's input, (plane, band, y, x).

    ``sharp`` is the other year, aligned, in the same radiometry and ``SCALE`` times as fine. ``degraded`` is it
    through the sensor's PSF, and ``known`` is 1 where it has data. A mean of the bands stands in for missing ones.
    """
    bands, height, width = coarse.shape
    planes = coarse.new_empty(4 + _CELL, BANDS, height, width)
    planes[:4, :bands] = torch.stack([coarse, degraded, blur.expand_as(coarse), known.expand_as(coarse)])
    cells = sharp.reshape(bands, height, SCALE, width, SCALE).permute(2, 4, 0, 1, 3)
    planes[4:].unflatten(0, (SCALE, SCALE))[:, :, :bands] = cells
    if bands < BANDS:
        planes[:, bands:] = planes[:, :bands].mean(1, keepdim=True)
    return planes


def mirror_edges(images: Sequence[Tensor]) -> Iterator[Tensor]:
    """Images (..., y, x) of the same ground, each with ``MIRRORED_PX`` of the first one's pixels more all round."""
    for image in images:
        margin = MIRRORED_PX * image.shape[-1] // images[0].shape[-1]
        yield torch.from_numpy(np.pad(image.numpy(), [(0, 0)] * (image.ndim - 2) + [(margin, margin)] * 2, "symmetric"))


def _apply_pointwise(conv: nn.Conv2d, pixels: Tensor) -> Tensor:
    """A 1 x 1 convolution of (..., channel), as the matrix product that a CPU runs twice as fast."""
    return F.linear(pixels, conv.weight.flatten(1), conv.bias)


class _GatedBlock(nn.Module):
    """Comparing two images takes products, which a gate gives and a ReLU does not."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.normalised = Encoding(width)
        self.spread, self.project = Conv([self.normalised], 2 * width), nn.Conv2d(width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        """Of (batch, y, x, channel)."""
        gate, value = self.spread(self._normalise(features)).movedim(1, -1).chunk(2, -1)
        return _apply_pointwise(self.project, F.silu(gate).mul_(value)).add_(features)

    def _normalise(self, features: Tensor) -> Tensor:
        """Gives (batch, channel, y, x). In 8 bits, the norm's own gain and offset do the encoding."""
        encoding, width = self.normalised, features.shape[-1:]
        if not encoding.active:
            return encoding(F.layer_norm(features, width).movedim(-1, 1))  # type: ignore[no-any-return]
        counts = F.layer_norm(features, width, 1 / encoding.step, torch.full(width, encoding.zero + 0.5))
        return counts.clamp_(0, 255).short().byte().movedim(-1, 1)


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
        self.features, self.entry, self.middle = (
            Encoding(width),
            Encoding(fine, signed=False),
            Encoding(fine, signed=False),
        )
        self.head = Conv([self.features], (BANDS + _GATES) * _CELL + BANDS**2)
        self.fine_from_sharp, self.fine_from_coarse = conv3(4 * BANDS, fine), nn.Conv2d(width, 4 * fine, 1)
        self.refine = nn.ModuleDict({"1": Conv([self.entry], [self.middle]), "3": Conv([self.middle], fine)})
        self.fine_head = nn.Conv2d(fine, (BANDS + _GATES) * 4, 1)
        for parameter in self.fine_head.parameters():
            nn.init.zeros_(parameter)
        for encoding in list_encodings(self):
            encoding.register_buffer("step", encoding.step, persistent=config.saves_ranges)

    def predict(self, frames: Tensor) -> Prediction:
        # Each large tensor is let go as early as it can be, since new memory costs as much as the layers do.
        dtype, known = self.head.weight.dtype, frames[:, 3, :1]
        with torch.autocast(frames.device.type, enabled=False):
            described, gain, unit = _describe_coarse_pair(frames[:, 0], frames[:, 1], frames[:, 2, :1], known)
            sharp = frames[:, 4:].transpose(1, 2)
            borrowed = interpolate_subpixels(frames[:, 1], SCALE, "bicubic").contiguous().view(sharp.shape)
            borrowed = borrowed.sub_(sharp).mul_(-known[:, :, None])
            shape = borrowed * unit.contiguous()[:, :, None]
            shape = shape.mul_(torch.addcmul(shape.new_ones(()), shape, shape, value=1 / 16).rsqrt_()).to(dtype)
        features = _apply_pointwise(self.from_sharp, shape.flatten(1, 2).movedim(1, -1))
        features = features.add_(self.from_coarse(described.to(dtype)).movedim(1, -1))
        for block in self.blocks:
            features = block(features)
        hidden = self._refine(shape, features)
        del shape, described
        planes = self.head(self.features(features.movedim(-1, 1))).float().contiguous()
        cells, colours = planes[:, : -(BANDS**2)].unflatten(1, (-1, _CELL)), planes[:, -(BANDS**2) :]
        cells.unflatten(2, (2, 2, 2, 2)).add_(self._apply_fine_head(hidden))
        del hidden
        with torch.autocast(frames.device.type, enabled=False):
            residual = cells[:, :BANDS] * gain.contiguous()[:, :, None]
            gates, colours = cells[:, BANDS:] * known[:, :, None], (colours / 4).unflatten(1, (BANDS, BANDS, 1))
            weights = [*gates.split(1, 1), *colours.unbind(1)]
            terms = chain([borrowed], _compute_derivatives(sharp), borrowed.split(1, 1))
            for weight, term in zip(weights, terms, strict=True):
                residual.addcmul_(weight, term)
        return Prediction(features.movedim(-1, 1), residual.flatten(1, 2))

    def _refine(self, shape: Tensor, features: Tensor) -> Tensor:
        """The layers at twice the coarse size. Gives (batch, channel, Y, X)."""
        batch, height, width, _ = features.shape
        doubled = batch, 2 * height, 2 * width, -1
        # In two steps, each with long runs to copy, it takes a quarter of the time.
        hidden = shape.unflatten(2, (2, 2, 2, 2)).permute(0, 6, 2, 4, 1, 3, 5, 7).flatten(3, 6).mT.reshape(doubled)
        hidden = self.fine_from_sharp(hidden.movedim(-1, 1)).movedim(1, -1).reshape(batch, height, 2, width, -1)
        # As pixel_shuffle, but with the weights reordered, so that each pixel's features come out side by side.
        weight, bias = (p.unflatten(0, (-1, 2, 2)).movedim(0, 2) for p in self.fine_from_coarse.parameters())
        for row in range(2):
            hidden[:, :, row] += F.linear(features, weight[row].flatten(0, 1).flatten(1), bias[row].flatten())
        hidden = self.entry(hidden.relu_().reshape(doubled).movedim(-1, 1))
        return self.refine["3"](self.refine["1"](hidden)).relu_()  # type: ignore[no-any-return]

    def _apply_fine_head(self, hidden: Tensor) -> Tensor:
        """Gives (batch, output, half row, row, half column, column, y, x)."""
        batch, _, height, width = hidden.shape
        weight, bias = (parameter.reshape(len(parameter), -1) for parameter in self.fine_head.parameters())
        planes = torch.addmm(bias, weight, hidden.movedim(1, -1).flatten(0, 2).T)
        return planes.view(-1, 2, 2, batch, height // 2, 2, width // 2, 2).permute(3, 0, 5, 1, 7, 2, 4, 6)


def _compute_derivatives(cells: Tensor) -> Iterator[Tensor]:
    """The curvature and the two slopes of an image that is given as sub-pixels, each (batch, band, cell, y, x)."""
    grid = cells.unflatten(2, (SCALE, SCALE))
    (up, down), (left, right) = (_find_neighbours(grid, axis) for axis in (2, 3))
    yield (left + right).add_(up).add_(down).sub_(grid, alpha=4).div_(-8).flatten(2, 3)
    yield (right - left).div_(2).flatten(2, 3)
    yield (down - up).div_(2).flatten(2, 3)


def _find_neighbours(grid: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The sub-pixels before and after those of (batch, band, row, column, y, x). At the edges they wrap around."""
    before, after = grid.narrow(axis, -1, 1).roll(1, axis + 2), grid.narrow(axis, 0, 1).roll(-1, axis + 2)
    padded = torch.cat([before, grid, after], axis)
    return padded.narrow(axis, 0, SCALE), padded.narrow(axis, 2, SCALE)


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
