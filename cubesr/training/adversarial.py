"""ESRGAN's training (Wang et al. 2018): a pixel loss first, then perceptual and relativistic adversarial ones."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn.network import conv3
from cubesr.nn.vgg import Vgg16
from cubesr.training.losses import BatchErrors, Loss

# The share of the run with the pixel loss alone, and then the weights of the three losses.
_PIXELS_FIRST = 0.5
_PIXEL, _PERCEPTUAL, _ADVERSARIAL = 1.0, 0.2, 0.005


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
    """Holds the critic, whose own loss is added, so that one backward pass trains both sides."""

    def __init__(self, bands: int, vgg: Path) -> None:
        super().__init__()
        self.critic = _build_critic(bands)
        self._vgg = [Vgg16(vgg)]  # in a list, so that it stays out of the saved state
        self._triples = [[(first + offset) % bands for offset in range(3)] for first in range(0, bands, 3)]

    def forward(self, errors: BatchErrors, done: float) -> Tensor:
        if done < _PIXELS_FIRST:
            return super().forward(errors, done)
        # Each band at a brightness that suits VGG. Where there is no truth, the two images are equal.
        white = (
            3 * errors.truth.abs().sum((2, 3), keepdim=True) / errors.known.sum((2, 3), keepdim=True).clamp(min=1)
            + 0.02
        )
        real, fake = errors.truth / white, (errors.truth + errors.error) / white
        frozen = {name: parameter.detach() for name, parameter in self.critic.named_parameters()}
        of_real, of_fake = self.critic(real), torch.func.functional_call(self.critic, frozen, fake)
        critic = _relativistic_loss(of_real, self.critic(fake.detach()))
        # Neither VGG nor the critic minds a drift of colour, and users who measure do.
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
