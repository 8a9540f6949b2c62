"""The baselines of the cross-year paper: ESPCN (Shi et al. 2016), DRCN (Kim et al. 2016) and EDSR (Lim et al. 2017)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.imaging.filters import interpolate_subpixels, shuffle_subpixels
from cubesr.nn.network import Config, Network, Prediction, conv3, subpixel_head


class SingleImage(Network):
    """It sees the target image alone, about a mean of zero and a spread of one."""

    revisits = 1

    def centre(self, frames: Tensor) -> Tensor:
        return 4 * frames[:, 0] - 1

    def cast(self, image: Tensor) -> Tensor:
        return image.to(next(self.get_submodule("head").parameters()).dtype)


@dataclass(frozen=True, kw_only=True)
class EspcnConfig(Config):
    width: int = 64


class Espcn(SingleImage):
    halo = 8

    def __init__(self, config: EspcnConfig) -> None:
        width = config.width
        super().__init__(config, width // 2)
        self.body = nn.Sequential(
            nn.Conv2d(config.bands, width, 5, padding=2), nn.Tanh(), conv3(width, width // 2), nn.Tanh()
        )
        self.head = subpixel_head(width // 2, config, stepwise=False)

    def predict(self, frames: Tensor) -> Prediction:
        features = self.body(self.cast(self.centre(frames)))
        return Prediction(features, self.head(features) / 4)


@dataclass(frozen=True, kw_only=True)
class DrcnConfig(Config):
    width: int = 256
    recursions: int = 16
    interpolate_first: bool = True  # work at the output's size, as the original does


class Drcn(SingleImage):
    """One convolution applied again and again. The output is a learnt mean of what each recursion reconstructs."""

    def __init__(self, config: DrcnConfig) -> None:
        width = config.width
        super().__init__(config, width)
        self.enlargement = config.scale if config.interpolate_first else 1
        self.embed = nn.Sequential(conv3(config.bands, width), nn.ReLU(), conv3(width, width), nn.ReLU())
        self.recur, self.reconstruct = conv3(width, width), conv3(width, width)
        nn.init.dirac_(self.recur.weight)
        self.shares = nn.Parameter(torch.zeros(config.recursions))
        self.head = conv3(width, config.bands * (config.scale // self.enlargement) ** 2)

    def predict(self, frames: Tensor) -> Prediction:
        image, enlargement = self.centre(frames), self.enlargement
        if enlargement > 1:
            image = shuffle_subpixels(interpolate_subpixels(image, enlargement, "bicubic"), enlargement)
        features = self.embed(self.cast(image))
        mean = torch.zeros_like(features)
        for share in self.shares.softmax(0):  # the last layer is linear, so it can follow the mean
            features = self.recur(features).relu()
            mean = mean + share * self.reconstruct(features).relu()
        return Prediction(F.avg_pool2d(mean, enlargement), F.pixel_unshuffle(self.head(mean), enlargement) / 4)


@dataclass(frozen=True, kw_only=True)
class EdsrConfig(Config):
    width: int = 256
    blocks: int = 32
    branch_weight: float = 0.1
    stepwise: bool = True


class Edsr(SingleImage):
    def __init__(self, config: EdsrConfig) -> None:
        width = config.width
        super().__init__(config, width)
        self.branch_weight = config.branch_weight
        self.shallow, self.after_blocks = conv3(config.bands, width), conv3(width, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv3(width, width), nn.ReLU(inplace=True), conv3(width, width)) for _ in range(config.blocks)
        )
        self.head = subpixel_head(width, config, config.stepwise)

    def predict(self, frames: Tensor) -> Prediction:
        deep = features = self.shallow(self.cast(self.centre(frames)))
        for block in self.blocks:
            deep = deep.add(block(deep), alpha=self.branch_weight)
        features = features + self.after_blocks(deep)
        return Prediction(features, self.head(features) / 4)
