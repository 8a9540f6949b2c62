"""Networks of residual dense blocks.

RDN (Zhang et al. 2018) with attention is the cross-year paper's RDN_2. ESRGAN's generator (Wang et al. 2018) takes the
revisits stacked as channels (Wolters et al. 2023).
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn.classic import SingleImage
from cubesr.nn.network import Config, Network, Prediction, conv3, count_doublings, subpixel_head

_POOL_REACH_PX = 16
_SLOPE = 0.2
_BRANCH_WEIGHT = 0.2


class DenseBlock(nn.Module):
    """The defaults are RDN's. ESRGAN has leaky activations, a wider last kernel and a damped branch."""

    def __init__(
        self, width: int, growth: int, layers: int, *, slope: float = 0, fuse_px: int = 1, branch_weight: float = 1
    ) -> None:
        super().__init__()
        self.slope, self.branch_weight = slope, branch_weight
        self.grow = nn.ModuleList(conv3(width + layer * growth, growth) for layer in range(layers))
        self.fuse = nn.Conv2d(width + layers * growth, width, fuse_px, padding=fuse_px // 2)

    def forward(self, features: Tensor) -> Tensor:
        grown = features
        for conv in self.grow:
            grown = torch.cat([grown, F.leaky_relu(conv(grown), self.slope, inplace=True)], 1)
        return features.add(self.fuse(grown), alpha=self.branch_weight)


@dataclass(frozen=True, kw_only=True)
class RdnConfig(Config):
    width: int = 64
    growth: int = 64
    blocks: int = 16
    layers: int = 8
    attention: bool = False
    stepwise: bool = True


class Attention(nn.Module):
    """Channel attention from average and max pooling, then spatial attention.

    Training pools over the whole patch. Pooling over a whole tile would give each tile a look of its own, so
    afterwards each pixel pools over the patch around it (Chu et al. 2022).
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(width // 16, 4)
        self.channels = nn.Sequential(nn.Conv2d(width, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, width, 1))
        self.places = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            mean, peak = features.mean((2, 3), keepdim=True), features.amax((2, 3), keepdim=True)
        else:
            mean = peak = features
            for reach in ((_POOL_REACH_PX, 0), (0, _POOL_REACH_PX)):
                side = [2 * pixels + 1 for pixels in reach]
                mean = F.avg_pool2d(F.pad(mean, (reach[1],) * 2 + (reach[0],) * 2, "replicate"), side, 1)
                peak = F.max_pool2d(peak, side, 1, reach)
        features = features * (self.channels(mean) + self.channels(peak)).sigmoid()
        summary = torch.cat([features.mean(1, keepdim=True), features.amax(1, keepdim=True)], 1)
        return features * self.places(summary).sigmoid()


class Rdn(SingleImage):
    def __init__(self, config: RdnConfig) -> None:
        width = config.width
        super().__init__(config, width)
        self.shallow, self.before_blocks = conv3(config.bands, width), conv3(width, width)
        self.blocks = nn.ModuleList(DenseBlock(width, config.growth, config.layers) for _ in range(config.blocks))
        self.fuse = nn.Sequential(nn.Conv2d(config.blocks * width, width, 1), conv3(width, width))
        if config.attention:
            self.fuse.append(Attention(width))
            self.halo = 24 + _POOL_REACH_PX
        self.head = subpixel_head(width, config, config.stepwise)

    def predict(self, frames: Tensor) -> Prediction:
        shallow = self.shallow(self.cast(self.centre(frames)))
        levels = [self.before_blocks(shallow)]
        for block in self.blocks:
            levels.append(block(levels[-1]))
        features = shallow + self.fuse(torch.cat(levels[1:], 1))
        return Prediction(features, self.head(features) / 4)


@dataclass(frozen=True, kw_only=True)
class EsrganConfig(Config):
    """The defaults are the Sen4X paper's."""

    revisits: int = 8
    width: int = 64
    growth: int = 32
    blocks: int = 23


class Esrgan(Network):
    """It has a slot for each revisit. The target image fills empty slots, and revisits past the last go unused."""

    def __init__(self, config: EsrganConfig) -> None:
        width = config.width
        super().__init__(config, width)
        self.revisits = config.revisits
        self.shallow = conv3(config.revisits * config.bands, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(
                    DenseBlock(width, config.growth, 4, slope=_SLOPE, fuse_px=3, branch_weight=_BRANCH_WEIGHT)
                    for _ in range(3)
                )
            )
            for _ in range(config.blocks)
        )
        self.after_blocks = conv3(width, width)
        self.head = nn.Sequential()
        for _ in range(count_doublings(config.scale)):
            self.head.extend([nn.Upsample(scale_factor=2), conv3(width, width), nn.LeakyReLU(_SLOPE, inplace=True)])
        self.head.extend([conv3(width, width), nn.LeakyReLU(_SLOPE, inplace=True)])
        self.head.extend([conv3(width, config.bands), nn.PixelUnshuffle(config.scale)])

    def predict(self, frames: Tensor) -> Prediction:
        slots = [frames[:, slot if slot < frames.shape[1] else 0] for slot in range(self.revisits)]
        deep = features = self.shallow(torch.cat(slots, 1).to(self.shallow.weight.dtype))
        for block in self.blocks:
            deep = deep.add(block(deep), alpha=_BRANCH_WEIGHT)
        features = features + self.after_blocks(deep)
        return Prediction(features, self.head(features))
