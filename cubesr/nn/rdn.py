"""The residual dense network (Zhang et al. 2018), and with attention the cross-year paper's RDN_2."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn.classic import SingleImage
from cubesr.nn.dense import DenseBlock
from cubesr.nn.network import Config, Prediction, conv3, subpixel_head

_POOL_REACH_PX = 16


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
        shallow = self.shallow(self.cast(self.centred(frames)))
        levels = [self.before_blocks(shallow)]
        for block in self.blocks:
            levels.append(block(levels[-1]))
        features = shallow + self.fuse(torch.cat(levels[1:], 1))
        return Prediction(features, self.head(features) / 4)
