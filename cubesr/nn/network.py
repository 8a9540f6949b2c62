"""What every architecture shares: a residual over bicubic interpolation, and what is done with it."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.imaging.filters import copy_rows, smooth, upsample
from cubesr.imaging.psf import degrade_bicubic, degrade_plane

# Around a saturated glint the input itself is wrong, and must not be projected onto its neighbours.
_MAX_CORRECTION = 0.02
_CENTROID_SIGMA_PX = 1.5  # wide enough to leave out the scales at which real and published optics differ


@dataclass(frozen=True, kw_only=True)
class Config:
    bands: int = 4
    scale: int = 4
    psf_sigma: tuple[float, ...] = ()  # each band's point spread in input pixels; switches back-projection on
    extra_projections: int = 0  # more steps of it after training, since a network learns to undo those that it sees
    keep_centroids: bool = False  # one last step, of the misfit's coarse part alone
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
            unit = 0.01 if gain is None else upsample(gain.mean(1) + 5e-4, self.scale, "bilinear")
            return _split_planes(ratio, self.scale)[0] * unit


def _split_planes(subpixels: Tensor, scale: int) -> list[Tensor]:
    """As ``pixel_shuffle`` of (batch, band and sub-pixel, y, x), but one float32 (batch, Y, X) a band."""
    cells = subpixels.float().permute(0, 2, 3, 1).contiguous().unflatten(-1, (-1, scale, scale))
    return [copy_rows(band.transpose(2, 3)).flatten(3).flatten(1, 2) for band in cells.unbind(3)]


class Network(nn.Module):
    """Map registered revisits (batch, revisit, band, y, x) to the first one at high resolution (batch, band, Y, X).

    Height and width must be multiples of ``size_multiple``. The layers run in the precision of their
    weights, or of autocast; the bicubic base and the sum stay in float32.
    """

    size_multiple = 1
    revisits = 8  # how many it takes by default
    footprint: tuple[tuple[str, str], ...] = ()  # the ground that it learnt from, as in ``ModelSpec``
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
        return torch.stack(self._compute_planes(frames, with_error), 1)

    def cells(self, frames: Tensor, *, with_error: bool = False) -> list[Tensor]:
        """The output before it is stacked: for each band, (batch, y, sub-row, x, sub-column)."""
        shape = (-1, self.config.scale)
        return [plane.unflatten(2, shape).unflatten(1, shape) for plane in self._compute_planes(frames, with_error)]

    def decode(self, features: Tensor) -> Tensor:
        """A prediction's features in floating point."""
        return features

    def _compute_planes(self, frames: Tensor, with_error: bool) -> list[Tensor]:
        prediction = self.predict(frames)
        with torch.autocast(frames.device.type, enabled=False):
            planes = self._reconstruct(frames[:, 0], prediction)
        if with_error:
            if self.error is None:
                raise ValueError("This network has no error head. Build it with error_width=16.")
            planes.append(self.error(prediction._replace(features=self.decode(prediction.features))))
        return planes

    def _reconstruct(self, target: Tensor, prediction: Prediction) -> list[Tensor]:
        """One (batch, Y, X) a band. A band at a time fits a CPU's cache."""
        scale, sigmas, (_, residual, gain) = self.config.scale, self.config.psf_sigma, prediction
        if not residual.ndim:
            return list(upsample(target, scale, "bicubic").unbind(1))
        details = _split_planes(residual, scale)
        if gain is not None:
            details = [d.mul_(upsample(g, scale, "bilinear")) for g, d in zip(gain.unbind(1), details, strict=True)]
        base = target
        if sigmas:  # back-projection changes only what is interpolated, so it runs on the coarse grid
            seen = [degrade_plane(detail, scale, sigma) for detail, sigma in zip(details, sigmas, strict=True)]
            wanted = target - torch.stack(seen, 1)
            for _ in range(1 if self.training else 1 + self.config.extra_projections):
                base = base + (wanted - degrade_bicubic(base, scale, sigmas)).clamp(-_MAX_CORRECTION, _MAX_CORRECTION)
            if self.config.keep_centroids and not self.training:
                misfit = smooth(wanted - degrade_bicubic(base, scale, sigmas), _CENTROID_SIGMA_PX)
                base = base + misfit.clamp(-_MAX_CORRECTION, _MAX_CORRECTION)
        planes = [upsample(band, scale, "bicubic", onto=d) for band, d in zip(base.unbind(1), details, strict=True)]
        if gain is not None and not self.training:
            for plane, floor in zip(planes, _compute_floor(target).unbind(1), strict=True):
                plane.unflatten(1, (-1, scale)).clamp_(min=floor.repeat_interleave(scale, -1)[:, :, None])
        return planes


def _compute_floor(image: Tensor) -> Tensor:
    """Sharpening must not ring down to zero, except around pixels that were measured near or below it."""
    darkest = F.pad(image, (1, 1, 1, 1), mode="replicate")
    for axis in (-2, -1):
        darkest = reduce(torch.minimum, darkest.unfold(axis, 3, 1).unbind(-1))
    return torch.minimum(darkest / 5, 2 * darkest - 0.01)


class Bicubic(Network):
    """The baseline: interpolation, with nothing learnt."""

    revisits = 1
    halo = 2

    def __init__(self, config: Config) -> None:
        super().__init__(config, config.bands)

    def predict(self, frames: Tensor) -> Prediction:
        return Prediction(frames[:, 0], frames.new_zeros(()))
