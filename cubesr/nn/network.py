"""What every architecture shares: a residual over bicubic interpolation, and what is done with it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.imaging.filters import interpolate_subpixels
from cubesr.imaging.psf import degrade_subpixels

# Around a saturated glint the input itself is wrong, and must not be projected onto its neighbours.
_MAX_CORRECTION = 0.02


@dataclass(frozen=True, kw_only=True)
class Config:
    bands: int = 4
    scale: int = 4
    psf_sigma: tuple[float, ...] = ()  # each band's point spread in input pixels; switches back-projection on
    extra_projections: int = 0  # more steps of it after training, since a network learns to undo those that it sees
    error_width: int = 0  # channels of the head that predicts the error; 0 for none


class Prediction(NamedTuple):
    features: Tensor  # (batch, channel, y, x)
    residual: Tensor  # (batch, band x sub-pixel, y, x)
    gain: Tensor | None = None  # (batch, band, y, x): the contrast that the residual is in units of


def conv3(inputs: int, outputs: int) -> nn.Conv2d:
    """A 3 x 3 convolution that keeps the image's size."""
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def count_doublings(scale: int) -> int:
    """How many steps of 2 make ``scale``."""
    if scale.bit_count() != 1:
        raise ValueError(f"This network doubles the size step by step, so it cannot reach scale={scale}.")
    return scale.bit_length() - 1


def make_subpixel_head(width: int, config: Config, stepwise: bool) -> nn.Sequential:
    """Features to the sub-pixels of each band: by doubling their size, as the papers do, or in one cheap step."""
    if not stepwise:
        return nn.Sequential(conv3(width, config.bands * config.scale**2))
    head = nn.Sequential()
    for _ in range(count_doublings(config.scale)):
        head.extend([conv3(width, 4 * width), nn.PixelShuffle(2)])
    return head.extend([conv3(width, config.bands), nn.PixelUnshuffle(config.scale)])


class ErrorHead(nn.Module):
    """The absolute error to expect at each sub-pixel, as a mean over the bands. It trains no other layer."""

    def __init__(self, features: int, config: Config) -> None:
        super().__init__()
        width, self.scale = config.error_width, config.scale
        self.from_features = nn.Conv2d(features, width, 1)
        self.from_residual = nn.Conv2d(config.bands * config.scale**2, width, 1)
        self.layers = nn.Sequential(nn.ReLU(), conv3(width, width), nn.ReLU(), conv3(width, config.scale**2))

    def forward(self, prediction: Prediction) -> Tensor:
        features, residual, gain = prediction
        hidden = self.from_features(features.detach()) + self.from_residual(residual.detach().abs())
        ratio: Tensor = self.layers(hidden).float().clamp(-5, 5).exp()
        with torch.autocast(ratio.device.type, enabled=False):
            unit = (
                0.01
                if gain is None
                else interpolate_subpixels(gain.mean(1, keepdim=True) + 5e-4, self.scale, "bilinear")
            )
            return ratio * unit


class Network(nn.Module):
    """Map registered revisits (batch, revisit, band, y, x) to the first one at high resolution (batch, band, Y, X).

    Height and width must be multiples of ``size_multiple``. The layers run in the precision of their
    weights, or of autocast; the bicubic base and the sum stay in float32.
    """

    size_multiple = 1
    revisits = 8  # how many it takes by default
    halo = 16  # input pixels of context that it needs on each side

    def __init__(self, config: Config, features: int) -> None:
        super().__init__()
        if len(config.psf_sigma) not in (0, config.bands):
            raise ValueError(f"psf_sigma={config.psf_sigma} needs one value for each of {config.bands} bands, or none.")
        self.config = config
        self.error = ErrorHead(features, config) if config.error_width else None

    def predict(self, frames: Tensor) -> Prediction:
        raise NotImplementedError

    def start_as_bicubic(self) -> None:
        """Zero the last convolution, so that training starts from interpolation and not from noise."""
        last = [layer for layer in self.get_submodule("head").modules() if isinstance(layer, nn.Conv2d)][-1]
        for parameter in last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, frames: Tensor, *, with_error: bool = False) -> Tensor:
        """``with_error`` adds the expected error as one more band."""
        cells = torch.stack(self.cells(frames, with_error=with_error), 1)
        return cells.flatten(4).flatten(2, 3)

    def cells(self, frames: Tensor, *, with_error: bool = False) -> list[Tensor]:
        """The output before it is copied into images: for each band, (batch, y, sub-row, x, sub-column)."""
        prediction, scale = self.predict(frames), self.config.scale
        with torch.autocast(frames.device.type, enabled=False):
            parts = [self._reconstruct(frames[:, 0], prediction)]
        if with_error:
            if self.error is None:
                raise ValueError("This network has no error head. Build it with error_width=16.")
            parts.append(self.error(prediction))
        pixels = (part.permute(0, 2, 3, 1).contiguous().unflatten(-1, (-1, scale, scale)) for part in parts)
        return [band.transpose(2, 3) for part in pixels for band in part.unbind(3)]

    def _reconstruct(self, target: Tensor, prediction: Prediction) -> Tensor:
        scale, (_, residual, gain) = self.config.scale, prediction
        if gain is not None:
            residual = interpolate_subpixels(gain, scale, "bilinear").mul_(residual)
        output = interpolate_subpixels(target, scale, "bicubic").add_(residual)
        for _ in range(bool(self.config.psf_sigma) * (1 if self.training else 1 + self.config.extra_projections)):
            misfit = target - degrade_subpixels(output, scale, self.config.psf_sigma)
            correction = misfit.clamp(-_MAX_CORRECTION, _MAX_CORRECTION)
            output = interpolate_subpixels(correction, scale, "bicubic").add_(output)
        if gain is not None and not self.training:
            output.unflatten(1, (self.config.bands, -1)).clamp_(min=_compute_floor(target)[:, :, None])
        return output


def _compute_floor(image: Tensor) -> Tensor:
    """Sharpening must not ring down to zero, except around pixels that were measured near or below it."""
    darkest = -F.max_pool2d(-image.contiguous(memory_format=torch.channels_last), 3, 1, 1)
    return torch.minimum(darkest / 5, 2 * darkest - 0.01)


class Bicubic(Network):
    """The baseline: interpolation, with nothing learnt."""

    revisits = 1
    halo = 2

    def __init__(self, config: Config) -> None:
        super().__init__(config, config.bands)

    def predict(self, frames: Tensor) -> Prediction:
        return Prediction(frames[:, 0], frames.new_zeros(()))
