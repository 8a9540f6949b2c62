"""ESRGAN's generator (Wang et al. 2018), on revisits stacked as channels (Wolters et al. 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cubesr.nn.dense import DenseBlock
from cubesr.nn.network import Config, Network, Prediction, conv3
from cubesr.nn.upsample import doublings

_SLOPE = 0.2
_BRANCH_WEIGHT = 0.2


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
        for _ in range(doublings(config.scale)):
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
