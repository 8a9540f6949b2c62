"""The shipped networks: Sen4x cut down to what a CPU runs quickly, in convolutions that work in 8 bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn import contrast
from cubesr.nn.network import Config, Network, Prediction
from cubesr.nn.quantise import Conv, Encoding
from cubesr.nn.sen4x import fuse_recursively
from cubesr.nn.swin import SwinLayer

_CELL_PX, _WINDOW_CELLS = 4, 4


@dataclass(frozen=True, kw_only=True)
class CompactConfig(Config):
    view_width: int = 8  # channels of each revisit until fusion; 0 takes their agreement-weighted mean alone
    width: int = 64
    blocks: int = 2
    block_convs: int = 4
    mlp_ratio: int = 2  # of the pointwise layers that open a block; 0 for none
    attention: bool = True  # between the first block and the second
    hidden_widths: tuple[tuple[int, ...], ...] = ()  # of each block's layers, its MLP first, if they were pruned
    head_rank: int = 0  # channels of a linear bottleneck, after which the head is pointwise; 0 for none

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden_widths", tuple(map(tuple, self.hidden_widths)))  # JSON gives lists


def _join_channels(parts: list[Tensor]) -> Tensor:
    """Concatenate (..., y, x, channel) parts as (batch, channel, y, x). Bytes are copied four at a time."""
    if parts[0].dtype == torch.uint8 and not any(part.shape[-1] % 4 for part in parts):
        words = [word for part in parts for word in part.view(torch.int32).unbind(-1)]
        joined = torch.stack(words, -1).view(torch.uint8)
    else:
        joined = torch.cat(parts, -1)
    return joined.flatten(0, -4).permute(0, 3, 1, 2)


class _Fusion(nn.Module):
    """Embeds each revisit, and merges them in pairs by HighRes-net's residual block until one is left."""

    def __init__(self, bands: int, width: int) -> None:
        super().__init__()
        inputs = [Encoding(bands) for _ in range(contrast.VIEW_FEATURES_PER_BAND)]
        self.inputs, self.view, self.hidden = nn.ModuleList(inputs), Encoding(width), Encoding(2 * width)
        self.embed = Conv(inputs, [self.view])
        self.first = Conv([self.view] * 2, [self.hidden], leak=8)
        self.second = Conv([self.hidden], [self.view] * 2, leak=4)
        self.merge = Conv([self.view] * 2, [self.view], leak=8)

    def forward(self, parts: list[Tensor]) -> Tensor:
        """Map parts of (batch, revisit and feature, y, x) to (batch, channel, y, x)."""
        parts = [part.contiguous(memory_format=torch.channels_last) for part in parts]
        encoded = [encoding(part) for encoding, part in zip(self.inputs, parts, strict=True)]
        views = self.embed(_join_channels(contrast.split_revisits(*encoded)))
        return fuse_recursively(views, len(views) // len(parts[0]), self._merge_pairs)

    def _merge_pairs(self, better: Tensor, worse: Tensor) -> Tensor:
        pairs = _join_channels([better.permute(0, 2, 3, 1), worse.permute(0, 2, 3, 1)])
        return self.view.add(self.merge(self.view.add(pairs, self.second(self.first(pairs)))), better)


class _Block(nn.Module):
    """A Swin layer's MLP, then 3 x 3 convolutions, inside one skip connection."""

    def __init__(self, stream: Encoding, widths: Sequence[int], has_mlp: bool) -> None:
        super().__init__()
        hidden = [Encoding(width, signed=False) for width in widths[has_mlp:]]
        self.hidden = nn.ModuleList(hidden)
        self.convs = nn.ModuleList(Conv([reads], [writes]) for reads, writes in pairwise([stream, *hidden, stream]))
        self.wide = Encoding(widths[0], signed=False) if has_mlp else None
        if self.wide is not None:
            self.widen, self.narrow = Conv([stream], [self.wide], 1), Conv([self.wide], [stream], 1)

    def forward(self, features: Tensor) -> Tensor:
        branch = features if self.wide is None else self.narrow(self.widen(features), features.clone())
        for conv in self.convs[:-1]:
            branch = conv(branch)
        return self.convs[-1](branch, features)  # type: ignore[no-any-return]


class _CellAttention(nn.Module):
    """A Swin layer on the mean activity of cells of pixels. Wide context tells how sharp the optics are."""

    def __init__(self, stream: Encoding, width: int) -> None:
        super().__init__()
        self.squeeze, self.embed = Conv([stream], width // 4, 1), nn.Linear(width // 4, width // 2)
        self.layer = SwinLayer(width // 2, 1, _WINDOW_CELLS, mlp_ratio=2, bias_width=32, shifted=False)
        self.expand = nn.Linear(width // 2, width)
        for parameter in self.expand.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        """What to add to each cell, in floating point."""
        activity = (F.avg_pool2d(self.squeeze(features).square(), _CELL_PX) + 0.01).log()
        height, width = activity.shape[2:]
        padded = F.pad(activity, (0, -width % _WINDOW_CELLS, 0, -height % _WINDOW_CELLS), mode="replicate")
        cells: Tensor = self.expand(self.layer(self.embed(padded.permute(0, 2, 3, 1))))
        return cells[:, :height, :width].permute(0, 3, 1, 2)


class Compact(Network):
    """Any number of revisits works."""

    config: CompactConfig
    halo = 8

    def __init__(self, config: CompactConfig) -> None:
        super().__init__(config, config.width)
        self.context = Encoding((contrast.CONTEXT_FEATURES_PER_BAND + 1) * config.bands)
        self.stream = Encoding(config.width)
        self.fusion = _Fusion(config.bands, config.view_width) if config.view_width else None
        self.embed = Conv([*([self.fusion.view] if self.fusion else []), self.context], [self.stream])
        full = [config.mlp_ratio * config.width] * bool(config.mlp_ratio) + [config.width] * (config.block_convs - 1)
        widths = config.hidden_widths or [full] * config.blocks
        self.blocks = nn.ModuleList(_Block(self.stream, each, bool(config.mlp_ratio)) for each in widths)
        self.attention = _CellAttention(self.stream, config.width) if config.attention else None
        self.size_multiple = _CELL_PX if config.attention else 1
        self.components = Encoding(config.head_rank) if config.head_rank else None
        self.bottleneck = Conv([self.stream], [self.components]) if self.components else nn.Identity()
        self.head = Conv([self.components or self.stream], config.bands * config.scale**2, 1 if self.components else 3)

    def predict(self, frames: Tensor) -> Prediction:
        with torch.autocast(frames.device.type, enabled=False):
            inputs = contrast.normalise(frames, self.embed.weight.dtype, reject_change=True)
        features = self.context(inputs.join_context(with_count=True))
        if self.fusion is not None:
            fused = self.fusion(inputs.list_views())
            features = _join_channels([fused.permute(0, 2, 3, 1), features.to(fused.dtype).permute(0, 2, 3, 1)])
        features, gain = self.embed(features), inputs.gain
        del inputs
        for number, block in enumerate(self.blocks):
            if number == 1 and self.attention is not None:
                cells = self.stream(self.attention(features)).permute(0, 2, 3, 1)[:, :, None, :, None]
                spread = cells.expand(-1, -1, _CELL_PX, -1, _CELL_PX, -1).flatten(3, 4).flatten(1, 2)
                features = self.stream.add(features, spread.permute(0, 3, 1, 2))
            features = block(features)
        return Prediction(features, self.head(self.bottleneck(features)), gain)

    def decode(self, features: Tensor) -> Tensor:
        return self.stream.decode(features)
