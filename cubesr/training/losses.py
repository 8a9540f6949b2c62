"""What training minimises. Truth that is NaN is not scored."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.imaging.filters import interpolate_subpixels, shuffle_subpixels
from cubesr.imaging.ssim import WINDOW_PX, compute_ssim

# Input pixels at the edge of a crop, which lack context and are not scored.
_BORDER_PX = 2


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

    def crop(self, y: int, x: int, side: int) -> "Sample":
        """A square, given in input pixels."""
        frames, truth = (
            image[..., k * y : k * (y + side), k * x : k * (x + side)]
            for image, k in [(self.frames, 1), (self.truth, self.scale)]
        )
        return Sample(frames, truth)

    def trim(self, image: Tensor) -> Tensor:
        """The part of a fine image that is scored."""
        border = _BORDER_PX * self.scale
        return image[..., border:-border, border:-border]


class BatchErrors:
    """A batch's output beside its truth. The error is zero wherever there is no truth."""

    def __init__(self, output: Tensor, sample: Sample) -> None:
        self.sample, truth = sample, sample.trim(sample.truth)
        self.known = truth.isfinite()
        self.output, self.truth = _compress_glints(sample.trim(output)), _compress_glints(truth.nan_to_num())
        self.error = self._subtract_truth(self.output)

    def _subtract_truth(self, image: Tensor) -> Tensor:
        return image - self.truth if self.known.all() else (image - self.truth) * self.known

    def bicubic_error(self) -> Tensor:
        frames, scale = self.sample.frames, self.sample.scale
        bicubic = shuffle_subpixels(interpolate_subpixels(frames[:, 0], scale, "bicubic"), scale)
        return self._subtract_truth(_compress_glints(self.sample.trim(bicubic)))

    def gain_db(self) -> Tensor:
        """PSNR over bicubic, for each crop."""
        return 20 * (_rms(self.bicubic_error()) / _rms(self.error)).log10()

    def miscalibration(self, expected: Tensor) -> Tensor:
        """The gamma deviance, which is least where ``expected`` is the mean absolute error."""
        ratio = (self.error.detach().abs().mean(1) + 1e-5) / self.sample.trim(expected)
        return ((ratio - ratio.log() - 1) * self.known.all(1)).mean()


def _compress_glints(image: Tensor) -> Tensor:
    """Reflectance up to 1, and far less beyond, or the peak of a glint would outweigh all around it."""
    return image if image.detach().amax() <= 1 else image.clamp(max=1) + 0.2 * image.clamp(min=1).log()


def _rms(error: Tensor) -> Tensor:
    return (error.square().mean((1, 2, 3)) + 1e-10).sqrt()


class Loss(nn.Module):
    """The mean absolute error. A loss with parameters of its own is trained along with the network."""

    def forward(self, errors: BatchErrors, done: float) -> Tensor:
        """``done`` is the share of the run that is finished."""
        return errors.error.abs().sum() / errors.known.sum().clamp(min=1)


class StructuralLoss(Loss):
    """The cross-year paper's: the mean squared error plus 1 - SSIM, with scikit-image's window and a range of 1."""

    def forward(self, errors: BatchErrors, done: float) -> Tensor:
        truth, error = errors.truth.contiguous(), errors.error.contiguous()

        def sum_windows(image: Tensor) -> Tensor:
            rows, columns = (_build_window_sums(size).to(image.device) for size in image.shape[2:])
            return rows @ image @ columns.T

        ssim = compute_ssim(truth + error, truth, sum_windows, WINDOW_PX**2)
        weight = sum_windows(errors.known[:, :1].float()).expand_as(ssim) / WINDOW_PX**2
        squared = error.square().sum() / errors.known.sum().clamp(min=1)
        return squared + ((1 - ssim) * weight).sum() / weight.sum().clamp(min=1)


def _build_window_sums(size: int) -> Tensor:
    offset = torch.arange(size) - torch.arange(size - WINDOW_PX + 1)[:, None]
    return ((offset >= 0) & (offset < WINDOW_PX)).float()


class RelativeLoss(Loss):
    """Errors as shares of bicubic's, so that a forest counts as much as a town.

    One term is the error of means over 4 input pixels, which is what users measure.
    """

    def forward(self, errors: BatchErrors, done: float) -> Tensor:
        error, baseline = errors.error, errors.bicubic_error()
        absolute = error.abs().mean((1, 2, 3)) / (baseline.abs().mean((1, 2, 3)) + 1e-3)
        squared = 0.7 * _rms(error) + 0.2 * _rms(F.avg_pool2d(error, 4 * errors.sample.scale))
        return (0.3 * absolute + squared / (_rms(baseline) + 1e-3)).mean()


class TextureLoss(RelativeLoss):
    """Adds the error in how much fine detail there is nearby, wherever exactly it lies.

    The least squared error leaves edges and tree tops too smooth, and land cover is read from their contrast.
    """

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, errors: BatchErrors, done: float) -> Tensor:
        unit = errors.bicubic_error().abs().mean((1, 2, 3)) + 1e-3
        pairs = zip(_measure_texture(errors.truth + errors.error), _measure_texture(errors.truth), strict=True)
        texture = torch.stack([(ours - true).abs().mean((1, 2, 3)) for ours, true in pairs]).sum(0)
        return super().forward(errors, done) + self.weight * (texture / unit).mean()


def _measure_texture(image: Tensor) -> list[Tensor]:
    """The RMS, over windows of 8 px, of the two finest bands of detail."""
    soft = F.avg_pool2d(image, 3, 1)
    bands = image[..., 1:-1, 1:-1] - soft, soft[..., 2:-2, 2:-2] - F.avg_pool2d(soft, 5, 1)
    return [(F.avg_pool2d(band.square(), 8, 4) + 1e-7).sqrt() for band in bands]
