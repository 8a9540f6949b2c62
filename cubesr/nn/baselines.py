"""The networks that the two papers compare with.

On one image: ESPCN (Shi et al. 2016), DRCN (Kim et al. 2016), EDSR (Lim et al. 2017) and RDN (Zhang et al. 2018), which
with attention is the cross-year paper's RDN_2. On revisits: HighRes-net (Deudon et al. 2020), and ESRGAN's generator
(Wang et al. 2018) with the revisits stacked as channels (Wolters et al. 2023).
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.imaging.filters import upsample
from cubesr.nn.network import Config, Network, Prediction, conv3, count_doublings, make_subpixel_head
from cubesr.nn.sen4x import RecursiveFusion, make_residual_branch

_POOL_REACH_PX = 16
_SLOPE = 0.2
_BRANCH_WEIGHT = 0.2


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
        self.head = make_subpixel_head(width // 2, config, stepwise=False)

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
            image = upsample(image, enlargement, "bicubic")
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
        self.head = make_subpixel_head(width, config, config.stepwise)

    def predict(self, frames: Tensor) -> Prediction:
        deep = features = self.shallow(self.cast(self.centre(frames)))
        for block in self.blocks:
            deep = deep.add(block(deep), alpha=self.branch_weight)
        features = features + self.after_blocks(deep)
        return Prediction(features, self.head(features) / 4)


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
        self.head = make_subpixel_head(width, config, config.stepwise)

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
