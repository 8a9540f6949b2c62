"""What training minimises. Truth that is NaN is not scored."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn.upsample import shuffle, subpixels

# Input pixels at the edge of a crop, which lack context and are not scored.
_BORDER_PX = 2
_SSIM_PX = 7


class Sample(NamedTuple):
    frames: Tensor  # (..., revisit, band, y, x), registered, the target date first
    truth: Tensor  # (..., band, Y, X)

    @staticmethod
    def stack(samples: Sequence["Sample"]) -> "Sample":
        return Sample(*(torch.stack(part) for part in zip(*samples, strict=True)))

    @property
    def scale(self) -> int:
        return self.truth.shape[-1] // self.frames.shape[-1]

    def to(self, device: torch.device) -> "Sample":
        return Sample(self.frames.to(device), self.truth.to(device))

    def cut(self, y: int, x: int, side: int) -> "Sample":
        """A square, given in input pixels."""
        frames, truth = (
            image[..., k * y : k * (y + side), k * x : k * (x + side)]
            for image, k in [(self.frames, 1), (self.truth, self.scale)]
        )
        return Sample(frames, truth)

    def inner(self, image: Tensor) -> Tensor:
        """The part of a fine image that is scored."""
        border = _BORDER_PX * self.scale
        return image[..., border:-border, border:-border]


class Comparison:
    """An output beside the truth. Its errors are zero wherever there is no truth."""

    def __init__(self, output: Tensor, sample: Sample) -> None:
        self.sample, truth = sample, sample.inner(sample.truth)
        self.known = truth.isfinite()
        self.output, self.truth = _tamed(sample.inner(output)), _tamed(truth.nan_to_num())
        self.error = self._error_of(self.output)

    def _error_of(self, image: Tensor) -> Tensor:
        return image - self.truth if self.known.all() else (image - self.truth) * self.known

    def bicubic_error(self) -> Tensor:
        frames, scale = self.sample.frames, self.sample.scale
        return self._error_of(_tamed(self.sample.inner(shuffle(subpixels(frames[:, 0], scale, "bicubic"), scale))))

    def gain_db(self) -> Tensor:
        """PSNR over bicubic, for each crop."""
        return 20 * (_rms(self.bicubic_error()) / _rms(self.error)).log10()

    def miscalibration(self, expected: Tensor) -> Tensor:
        """The gamma deviance, which is least where ``expected`` is the mean absolute error."""
        ratio = (self.error.detach().abs().mean(1) + 1e-5) / self.sample.inner(expected)
        return ((ratio - ratio.log() - 1) * self.known.all(1)).mean()


def _tamed(image: Tensor) -> Tensor:
    """Reflectance up to 1, and far less beyond, or the peak of a glint would outweigh all around it."""
    return image if image.detach().amax() <= 1 else image.clamp(max=1) + 0.2 * image.clamp(min=1).log()


def _rms(error: Tensor) -> Tensor:
    return (error.square().mean((1, 2, 3)) + 1e-10).sqrt()


class Loss(nn.Module):
    """The mean absolute error. A loss with parameters of its own is trained along with the network."""

    def forward(self, seen: Comparison, done: float) -> Tensor:
        """``done`` is the share of the run that lies behind."""
        return seen.error.abs().sum() / seen.known.sum().clamp(min=1)


class StructuralLoss(Loss):
    """The cross-year paper's: the mean squared error plus 1 - SSIM, with scikit-image's window and a range of 1."""

    def forward(self, seen: Comparison, done: float) -> Tensor:
        truth, error = seen.truth.contiguous(), seen.error.contiguous()

        def mean(image: Tensor) -> Tensor:
            rows, columns = (_window_means(size).to(image.device) for size in image.shape[2:])
            return rows @ image @ columns.T

        # SSIM of the truth and the truth plus an error, in the fewest filters that carry gradients.
        level, bias, unbiased = mean(truth), mean(error), _SSIM_PX**2 / (_SSIM_PX**2 - 1)
        noise = (mean(error.square()) - bias.square()) * unbiased
        spread = 2 * unbiased * (mean(truth * (truth + error)) - level * (level + bias)) + 0.03**2
        light = 2 * level * (level + bias) + 0.01**2
        ssim = light * spread / ((light + bias.square()) * (spread + noise))
        weight = mean(seen.known[:, :1].float()).expand_as(ssim)
        squared = error.square().sum() / seen.known.sum().clamp(min=1)
        return squared + ((1 - ssim) * weight).sum() / weight.sum().clamp(min=1)


def _window_means(size: int) -> Tensor:
    offset = torch.arange(size) - torch.arange(size - _SSIM_PX + 1)[:, None]
    return ((offset >= 0) & (offset < _SSIM_PX)) / _SSIM_PX


class RelativeLoss(Loss):
    """Errors as shares of bicubic's, so that a forest counts as much as a town.

    One term is the error of means over 4 input pixels, which is what users measure.
    """

    def forward(self, seen: Comparison, done: float) -> Tensor:
        error, baseline = seen.error, seen.bicubic_error()
        absolute = error.abs().mean((1, 2, 3)) / (baseline.abs().mean((1, 2, 3)) + 1e-3)
        squared = 0.7 * _rms(error) + 0.2 * _rms(F.avg_pool2d(error, 4 * seen.sample.scale))
        return (0.3 * absolute + squared / (_rms(baseline) + 1e-3)).mean()


class TextureLoss(RelativeLoss):
    """Adds the error in how much fine detail there is nearby, wherever exactly it lies.

    The least squared error leaves edges and tree tops too smooth, and land cover is read from their contrast.
    """

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, seen: Comparison, done: float) -> Tensor:
        unit = seen.bicubic_error().abs().mean((1, 2, 3)) + 1e-3
        pairs = zip(_detail_levels(seen.truth + seen.error), _detail_levels(seen.truth), strict=True)
        texture = torch.stack([(ours - true).abs().mean((1, 2, 3)) for ours, true in pairs]).sum(0)
        return super().forward(seen, done) + self.weight * (texture / unit).mean()


def _detail_levels(image: Tensor) -> list[Tensor]:
    """The RMS, over windows of 8 px, of the two finest bands of detail."""
    soft = F.avg_pool2d(image, 3, 1)
    bands = image[..., 1:-1, 1:-1] - soft, soft[..., 2:-2, 2:-2] - F.avg_pool2d(soft, 5, 1)
    return [(F.avg_pool2d(band.square(), 8, 4) + 1e-7).sqrt() for band in bands]
