"""What training minimises. Truth that is NaN is not scored."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.imaging.filters import upsample
from cubesr.imaging.ssim import WINDOW_PX, compute_ssim
from cubesr.nn.network import conv3
from cubesr.nn.vgg import Vgg16

# Input pixels at the edge of a crop, which lack context and are not scored.
_BORDER_PX = 2

# The share of the run with the pixel loss alone, and then the weights of the three losses.
_PIXELS_FIRST = 0.5
_PIXEL, _PERCEPTUAL, _ADVERSARIAL = 1.0, 0.2, 0.005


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
        bicubic = upsample(frames[:, 0], scale, "bicubic")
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


def _build_critic(bands: int, width: int = 32) -> nn.Sequential:
    """A discriminator with one logit for each patch of about 60 px."""
    layers = nn.Sequential(conv3(bands, width), nn.LeakyReLU(0.2))
    for inputs, outputs in pairwise(width * times for times in (1, 2, 4, 4)):
        layers.extend([nn.Conv2d(inputs, outputs, 4, 2, 1), nn.GroupNorm(8, outputs), nn.LeakyReLU(0.2)])
    return layers.append(conv3(4 * width, 1))


def _relativistic_loss(high: Tensor, low: Tensor) -> Tensor:
    """Least when each logit of ``high`` is above the mean of ``low``, and the other way round."""
    return (F.softplus(low.mean() - high).mean() + F.softplus(low - high.mean()).mean()) / 2


class AdversarialLoss(Loss):
    """ESRGAN's (Wang et al. 2018): a pixel loss first, then perceptual and relativistic adversarial ones.

    It holds the critic, whose own loss is added, so that one backward pass trains both sides.
    """

    def __init__(self, bands: int, vgg: Path) -> None:
        super().__init__()
        self.critic = _build_critic(bands)
        self._vgg = [Vgg16(vgg)]  # in a list, so that it stays out of the saved state
        self._triples = [[(first + offset) % bands for offset in range(3)] for first in range(0, bands, 3)]

    def forward(self, errors: BatchErrors, done: float) -> Tensor:
        if done < _PIXELS_FIRST:
            return super().forward(errors, done)
        # Each band at a brightness that suits VGG. Where there is no truth, the two images are equal.
        known = errors.known.sum((2, 3), keepdim=True).clamp(min=1)
        white = 3 * errors.truth.abs().sum((2, 3), keepdim=True) / known + 0.02
        real, fake = errors.truth / white, (errors.truth + errors.error) / white
        frozen = {name: parameter.detach() for name, parameter in self.critic.named_parameters()}
        of_real, of_fake = self.critic(real), torch.func.functional_call(self.critic, frozen, fake)
        critic = _relativistic_loss(of_real, self.critic(fake.detach()))
        # Neither VGG nor the critic penalises a radiometric bias, so this term does.
        drift = F.avg_pool2d(fake - real, 4 * errors.sample.scale).abs().mean()
        return (
            _PIXEL * (F.l1_loss(fake, real) + drift)
            + _PERCEPTUAL * self._perceptual(fake, real)
            + _ADVERSARIAL * (_relativistic_loss(of_fake, of_real.detach()) + critic)
        )

    def _perceptual(self, fake: Tensor, real: Tensor) -> Tensor:
        """The distance of VGG features, as a share of their size. Bands go in three at a time."""
        vgg = self._vgg[0].to(fake.device)
        (*_, ours), (*_, wanted) = (vgg(image[:, self._triples].flatten(0, 1)) for image in (fake, real))
        return F.l1_loss(ours, wanted) / (wanted.abs().mean() + 1e-6)
