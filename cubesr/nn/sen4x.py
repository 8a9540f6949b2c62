"""Sen4x (Retnanto et al. 2025): multi-image fusion and a single-image Swin V2 prior, in either order.

Without the fusion it is Swin2SR (Conde et al. 2022).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn import contrast
from cubesr.nn.network import Config, Network, Prediction, conv3, make_subpixel_head
from cubesr.nn.swin import ResidualSwinBlock


class _PReLU(nn.PReLU):
    """In place where no gradient needs its input: the tensors of all revisits together are the largest."""

    def forward(self, features: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not features.is_cpu:
            return super().forward(features)
        return F.leaky_relu_(features, float(self.weight))


def make_residual_branch(width: int) -> nn.Sequential:
    """The branch of HighRes-net's residual block."""
    return nn.Sequential(conv3(width, width), _PReLU(), conv3(width, width), _PReLU())


def fuse_recursively(views: Tensor, count: int, merge: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Map (``count`` views x batch, channel, y, x), best view first, to (batch, channel, y, x).

    ``merge`` halves their number until one is left. The middle one of an odd number waits for the next round.
    """
    batch = len(views) // count
    while len(views) > batch:
        half = len(views) // batch // 2 * batch
        merged, middle = merge(views[:half], views[-half:]), views[half:-half]
        views = torch.cat([merged, middle]) if len(middle) else merged
    return views


class RecursiveFusion(nn.Module):
    """HighRes-net's fusion (Deudon et al. 2020), by one shared block. Any number of views works."""

    def __init__(self, width: int) -> None:
        super().__init__()
        pair = 2 * width
        self.update = make_residual_branch(pair)
        self.merge = nn.Sequential(conv3(pair, width), _PReLU())

    def forward(self, features: Tensor, count: int) -> Tensor:
        return fuse_recursively(features, count, self._merge_pairs)

    def _merge_pairs(self, better: Tensor, worse: Tensor) -> Tensor:
        pairs = torch.cat([better, worse], 1)
        return self.merge(self.update(pairs).add_(pairs)).add_(better)  # type: ignore[no-any-return]


@dataclass(frozen=True, kw_only=True)
class Sen4xConfig(Config):
    """The shape of a Sen4x network. The defaults are the paper's."""

    fusion: Literal["early", "late", "none"] = "early"  # before the Swin blocks, after them, or the first image alone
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


def _make_head(config: Sen4xConfig) -> nn.Sequential:
    """Features to the residual, as one channel for each sub-pixel of each band."""
    width = config.head_width
    if not width:
        return make_subpixel_head(config.width, config, stepwise=False)
    return nn.Sequential(conv3(config.width, width), nn.LeakyReLU(), *make_subpixel_head(width, config, stepwise=True))


class Sen4x(Network):
    """Any number of revisits works."""

    def __init__(self, config: Sen4xConfig) -> None:
        super().__init__(config, config.width)
        self.size_multiple, self.normalise_contrast = config.window, config.normalise_contrast
        if not config.normalise_contrast:
            self.halo = 8  # the paper's overlap of 16 px, shared between two tiles
        self.revisits, self.late = 1 if config.fusion == "none" else 8, config.fusion == "late"
        view_features = contrast.VIEW_FEATURES_PER_BAND if config.normalise_contrast else 1
        self.shallow = conv3(view_features * config.bands, config.view_width)
        fused = config.width if self.late else config.view_width
        self.fusion = None if config.fusion == "none" else RecursiveFusion(fused)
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
        self.head = _make_head(config)

    def predict(self, frames: Tensor) -> Prediction:
        frames = frames[:, :1] if self.fusion is None else frames
        revisits, dtype = frames.shape[1], self.shallow.weight.dtype
        if self.normalise_contrast:
            with torch.autocast(frames.device.type, enabled=False):
                inputs = contrast.normalise(frames, dtype)
            views = torch.cat(contrast.split_revisits(*inputs.list_views()), -1)
            context, gain = inputs.join_context(with_count=False), inputs.gain
        else:
            views, context, gain = frames.to(dtype).permute(1, 0, 3, 4, 2), None, None
        features = self.shallow(views.flatten(0, 1).permute(0, 3, 1, 2))
        del views
        if self.fusion is not None and not self.late:
            features = self.fusion(features, revisits)
        if context is not None:
            context = context.to(features.dtype).repeat(len(features) // len(context), 1, 1, 1)
            features = torch.cat([features, context], 1)
        features = self.backbone(self.widen(features))
        if self.fusion is not None and self.late:
            features = self.fusion(features, revisits)
        return Prediction(features, self.head(features), gain)

    def backbone(self, features: Tensor) -> Tensor:
        """Swin2SR's deep feature extractor, with its skip connection."""
        deep = self.blocks(_norm_channels(self.embed_norm, self.embed(features)))
        refined: Tensor = self.after_blocks(_norm_channels(self.blocks_norm, deep))
        return refined.add_(features)


def _norm_channels(norm: nn.LayerNorm, features: Tensor) -> Tensor:
    normed: Tensor = norm(features.permute(0, 2, 3, 1))
    return normed.permute(0, 3, 1, 2)


@dataclass(frozen=True, kw_only=True)
class LiteConfig(Config):
    width: int = 32
    blocks: int = 4  # of two convolutions


class Lite(Network):
    """The network of "sen4x-lite" checkpoints that were saved before release 0.5."""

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
            inputs = contrast.normalise(frames, self.shallow.weight.dtype)
        features = self.shallow(inputs.join_context(with_count=True))
        for block in self.blocks:
            features = block(features).add_(features)
        return Prediction(features, self.head(features), inputs.gain)
