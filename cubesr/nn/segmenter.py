"""The land-cover network of the Sen4X paper, section 4.3: an encoder, a feature pyramid and a U-Net decoder."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.imaging.filters import cache_constant
from cubesr.nn.encoders import STRIDES, build_encoder
from cubesr.nn.network import Config, Network, conv3


@dataclass(frozen=True, kw_only=True)
class SegmenterConfig(Config):
    scale: int = 1
    classes: tuple[str, ...]
    encoder: str = "swin"
    width: int = 64  # channels of the pyramid; the decoder halves them at each doubling
    gain: tuple[float, ...]  # each band reaches the encoder as value * gain + offset
    offset: tuple[float, ...]
    level: float  # the mean value of the training images, which tells their unit


class Pyramid(nn.Module):
    """The top-down path of Lin et al. 2017, of which only the finest level is used."""

    def __init__(self, widths: list[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in widths)
        self.merged = conv3(width, width)

    def forward(self, levels: list[Tensor]) -> Tensor:
        *finer, total = (conv(level) for conv, level in zip(self.lateral, levels, strict=True))
        for level in reversed(finer):
            total = level + F.interpolate(total, scale_factor=2)
        return self.merged(total)


def _make_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU(), conv3(outputs, outputs), nn.ReLU())


class Segmenter(Network):
    """Map one image, as (batch, 1, band, y, x), to logits (batch, class, y, x).

    The encoder starts at a quarter of the size, so a thin path over the image gives the decoder its skip connections.
    """

    config: SegmenterConfig
    size_multiple = halo = STRIDES[-1]
    revisits = 1

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__(config, 0)
        half, quarter = config.width // 2, config.width // 4
        self.encoder = build_encoder(config.encoder, config.bands)
        self.pyramid = Pyramid(self.encoder.widths, config.width)
        self.down = nn.ModuleList([_make_block(config.bands, quarter), _make_block(quarter, half, stride=2)])
        self.up = nn.ModuleList([_make_block(config.width + half, half), _make_block(half + quarter, quarter)])
        self.head = nn.Conv2d(quarter, len(config.classes), 1)

    def forward(self, frames: Tensor, *, with_error: bool = False) -> Tensor:
        gain, offset = (
            cache_constant(values, frames)[:, None, None] for values in (self.config.gain, self.config.offset)
        )
        skips = [(frames[:, 0] * gain + offset).to(self.head.weight.dtype, memory_format=torch.channels_last)]
        features = self.pyramid(self.encoder(skips[0]))
        for block in self.down:
            skips.append(block(skips[-1]))
        for block in self.up:
            features = block(torch.cat([F.interpolate(features, scale_factor=2), skips.pop()], 1))
        return self.head(features).float()

    def cells(self, frames: Tensor, *, with_error: bool = False) -> list[Tensor]:
        """One layer, the number of each pixel's class."""
        return [self(frames).argmax(1).float()[:, :, None, :, None]]
