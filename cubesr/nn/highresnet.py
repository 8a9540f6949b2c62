"""HighRes-net (Deudon et al. 2020): encode each revisit beside a reference, fuse recursively, deconvolve."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cubesr.nn.fusion import RecursiveFusion, two_convolutions
from cubesr.nn.network import Config, Network, Prediction, conv3


@dataclass(frozen=True, kw_only=True)
class HighResNetConfig(Config):
    """The default width is the one that comes nearest to the size in the Sen4X paper."""

    width: int = 293
    blocks: int = 2


class HighResNet(Network):
    """Any number of revisits works. The reference is the target image, where the original takes the median."""

    def __init__(self, config: HighResNetConfig) -> None:
        width, scale = config.width, config.scale
        super().__init__(config, width)
        self.shallow = nn.Sequential(conv3(2 * config.bands, width), nn.PReLU())
        self.blocks = nn.ModuleList(two_convolutions(width) for _ in range(config.blocks))
        self.after_blocks = conv3(width, width)
        self.fusion = RecursiveFusion(width)
        self.head = nn.Sequential(
            nn.ConvTranspose2d(width, width, scale, scale),
            nn.PReLU(),
            nn.Conv2d(width, config.bands, 1),
            nn.PixelUnshuffle(scale),
        )

    def predict(self, frames: Tensor) -> Prediction:
        views = frames.to(self.after_blocks.weight.dtype).transpose(0, 1)
        features = self.shallow(torch.cat([views, views[:1].expand_as(views)], 2).flatten(0, 1))
        for block in self.blocks:
            features = features + block(features)
        features = self.fusion(self.after_blocks(features), len(views))
        return Prediction(features, self.head(features))
