"""HighRes-net (Deudon et al. 2020), and its recursive pairwise fusion of revisits, which Sen4x shares."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn.network import Config, Network, Prediction, conv3


class _PReLU(nn.PReLU):
    """In place where no gradient needs its input: the tensors of all revisits together are the largest."""

    def forward(self, features: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not features.is_cpu:
            return super().forward(features)
        return F.leaky_relu_(features, float(self.weight))


def make_residual_branch(width: int) -> nn.Sequential:
    """The branch of HighRes-net's residual block."""
    return nn.Sequential(conv3(width, width), _PReLU(), conv3(width, width), _PReLU())


class RecursiveFusion(nn.Module):
    """Halve the number of views with one shared block until a single one is left.

    Any number of views works: the middle one of an odd number waits for the next round.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        pair = 2 * width
        self.update = make_residual_branch(pair)
        self.merge = nn.Sequential(conv3(pair, width), _PReLU())

    def forward(self, features: Tensor, count: int) -> Tensor:
        """Map (``count`` views x batch, channel, y, x), best view first, to (batch, channel, y, x)."""
        views = features.permute(0, 2, 3, 1).unflatten(0, (count, -1))
        while len(views) > 1:
            half = len(views) // 2
            better, middle, worse = views[:half], views[half:-half], views[-half:]
            pairs = torch.cat([better, worse], -1).flatten(0, 1).permute(0, 3, 1, 2)
            merged = self.merge(self.update(pairs).add_(pairs)).permute(0, 2, 3, 1)
            views = merged.unflatten(0, (half, -1)).add_(better)
            if len(middle):
                views = torch.cat([views, middle])
        return views[0].permute(0, 3, 1, 2)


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
        self.blocks = nn.ModuleList(make_residual_branch(width) for _ in range(config.blocks))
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
