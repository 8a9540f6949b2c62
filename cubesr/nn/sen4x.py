"""Sen4x (Retnanto et al. 2025): multi-image fusion, then a single-image Swin V2 prior."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn import contrast
from cubesr.nn.fusion import RecursiveFusion
from cubesr.nn.swin import ResidualSwinBlock, conv3
from cubesr.nn.upsample import shuffle, subpixels


@dataclass(frozen=True)
class Sen4xConfig:
    """The shape of a Sen4x network. The defaults are the paper's."""

    bands: int = 4
    scale: int = 4
    view_width: int = 258  # channels of each revisit until fusion
    width: int = 258  # channels after it
    blocks: int = 6
    depth: int = 6  # Swin layers in a block
    heads: int = 6
    window: int = 8
    mlp_ratio: int = 2
    bias_width: int = 512  # hidden units of the position bias
    block_convs: int = 1
    head_width: int = 64  # channels of the stepwise pixel-shuffle head; 0 shuffles in one step
    normalise_contrast: bool = False


def _head(config: Sen4xConfig) -> nn.Sequential:
    """Features to the residual, as one channel for each sub-pixel of each band."""
    width = config.head_width
    if not width:
        return nn.Sequential(conv3(config.width, config.bands * config.scale**2))
    if config.scale.bit_count() != 1:
        raise ValueError(f"The stepwise head doubles the size, so it cannot reach scale={config.scale}.")
    layers: list[nn.Module] = [conv3(config.width, width), nn.LeakyReLU()]
    for _ in range(config.scale.bit_length() - 1):
        layers += [conv3(width, 4 * width), nn.PixelShuffle(2)]
    return nn.Sequential(*layers, conv3(width, config.bands), nn.PixelUnshuffle(config.scale))


class Sen4x(nn.Module):
    """Map registered revisits (batch, revisit, band, y, x) to the first one's ground (batch, band, Y, X).

    Any number of revisits works. Height and width must be multiples of ``config.window``. The layers
    run in the precision of their weights, or of autocast; the bicubic base and the sum stay in float32.
    """

    def __init__(self, config: Sen4xConfig) -> None:
        super().__init__()
        self.config = config
        view_features = contrast.VIEW_FEATURES_PER_BAND if config.normalise_contrast else 1
        self.shallow = conv3(view_features * config.bands, config.view_width)
        self.fusion = RecursiveFusion(config.view_width)
        context = contrast.CONTEXT_FEATURES_PER_BAND * config.bands if config.normalise_contrast else 0
        widens = config.view_width + context != config.width
        self.widen = conv3(config.view_width + context, config.width) if widens else nn.Identity()
        self.embed = nn.Conv2d(config.width, config.width, 1)
        self.embed_norm = nn.LayerNorm(config.width)
        self.blocks = nn.Sequential(
            *(
                ResidualSwinBlock(
                    width=config.width,
                    layers=range(block * config.depth, (block + 1) * config.depth),
                    heads=config.heads,
                    window=config.window,
                    mlp_ratio=config.mlp_ratio,
                    bias_width=config.bias_width,
                    convs=config.block_convs,
                )
                for block in range(config.blocks)
            )
        )
        self.blocks_norm = nn.LayerNorm(config.width)
        self.after_blocks = conv3(config.width, config.width)
        self.head = _head(config)

    def forward(self, frames: Tensor) -> Tensor:
        scale = self.config.scale
        features, gain = self._fuse(frames)
        deep = self.blocks(_norm_channels(self.embed_norm, self.embed(features)))
        residual = self.head(self.after_blocks(_norm_channels(self.blocks_norm, deep)).add_(features))
        del features, deep
        with torch.autocast(frames.device.type, enabled=False):
            if gain is not None:
                residual = subpixels(gain, scale, "bilinear").mul_(residual)
            output = subpixels(frames[:, 0], scale, "bicubic").add_(residual)
            if gain is not None and not self.training:
                output.unflatten(1, (self.config.bands, -1)).clamp_(min=_floor(frames[:, 0])[:, :, None])
            return shuffle(output, scale)

    def _fuse(self, frames: Tensor) -> tuple[Tensor, Tensor | None]:
        """The features of all revisits together, and the contrast that the residual is in units of."""
        dtype = self.shallow.weight.dtype
        if self.config.normalise_contrast:
            with torch.autocast(frames.device.type, enabled=False):
                views, context, gain = contrast.normalise(frames, dtype)
        else:
            views, context, gain = frames.to(dtype).permute(1, 0, 3, 4, 2), None, None
        views = self.shallow(views.flatten(0, 1).permute(0, 3, 1, 2))
        fused = self.fusion(views.permute(0, 2, 3, 1).unflatten(0, (frames.shape[1], -1)))
        if context is not None:
            fused = torch.cat([fused, context.to(fused.dtype)], -1)
        return self.widen(fused.permute(0, 3, 1, 2)), gain


def _floor(image: Tensor) -> Tensor:
    """Sharpening must not ring down to zero, except around pixels that were measured near or below it."""
    darkest = -F.max_pool2d(-image.contiguous(memory_format=torch.channels_last), 3, 1, 1)
    return torch.minimum(darkest / 5, 2 * darkest - 0.01)


def _norm_channels(norm: nn.LayerNorm, features: Tensor) -> Tensor:
    normed: Tensor = norm(features.permute(0, 2, 3, 1))
    return normed.permute(0, 3, 1, 2)
