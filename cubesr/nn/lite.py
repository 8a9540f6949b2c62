"""A multi-image network for speed on a CPU: a fixed, agreement-weighted fusion, then plain convolutions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cubesr.nn import contrast
from cubesr.nn.network import Config, Network, Prediction, conv3


@dataclass(frozen=True, kw_only=True)
class LiteConfig(Config):
    width: int = 32
    blocks: int = 4  # of two convolutions


class Lite(Network):
    """Any number of revisits works, and the order of all but the first does not matter."""

    halo = 12

    def __init__(self, config: LiteConfig) -> None:
        width = config.width
        super().__init__(config, width)
        self.shallow = conv3((contrast.CONTEXT_FEATURES_PER_BAND + 1) * config.bands, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv3(width, width), nn.ReLU(inplace=True), conv3(width, width)) for _ in range(config.blocks)
        )
        self.head = conv3(width, config.bands * config.scale**2)

    def predict(self, frames: Tensor) -> Prediction:
        with torch.autocast(frames.device.type, enabled=False):
            seen = contrast.normalise(frames, self.shallow.weight.dtype)
        # Past a few agreeing revisits, more change little: the reciprocal levels off as their worth does.
        features = self.shallow(torch.cat([seen.context, 2 / seen.agreeing - 1], -1).permute(0, 3, 1, 2))
        for block in self.blocks:
            features = block(features).add_(features)
        return Prediction(features, self.head(features), seen.gain)
