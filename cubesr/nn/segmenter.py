"""The land-cover network of the Sen4X paper, section 4.3: an encoder, a feature pyramid and a U-Net decoder."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.errors import ModelError
from cubesr.imaging.filters import cache_constant
from cubesr.nn.network import Config, Network, conv3
from cubesr.nn.swin import SwinLayer

STRIDES = (4, 8, 16, 32)
TIMM = "timm/"
_HEAD_WIDTH = 32


class SwinShape(NamedTuple):
    width: int
    depths: tuple[int, ...]
    window: int = 8
    bias_width: int = 512


# The last two are Swin V2's published tiny and base sizes, which SATLAS has weights for.
SWINS = {
    "swin": SwinShape(32, (2, 2, 2, 1), window=4, bias_width=32),
    "swin-t": SwinShape(96, (2, 2, 6, 2)),
    "swin-b": SwinShape(128, (2, 2, 18, 2)),
}


class SwinEncoder(nn.Module):
    """Swin V2 (Liu et al. 2022). One window spans the last stage of a training patch, so that stage never shifts."""

    def __init__(self, bands: int, shape: SwinShape) -> None:
        super().__init__()
        self.widths, self.multiple = [shape.width * 2**stage for stage in range(4)], shape.window * STRIDES[-1]
        self.reductions = nn.ModuleList([nn.Conv2d(bands, shape.width, 4, 4)])
        self.reductions.extend(nn.Conv2d(width // 2, width, 2, 2, bias=False) for width in self.widths[1:])
        self.norms = nn.ModuleList(map(nn.LayerNorm, self.widths))
        self.stages = nn.ModuleList(nn.Sequential() for _ in self.widths)
        for number, (stage, width, depth) in enumerate(zip(self.stages, self.widths, shape.depths, strict=True)):
            for layer in range(depth):
                shifted = layer % 2 == 1 and number < 3
                stage.append(SwinLayer(width, width // _HEAD_WIDTH, shape.window, 4, shape.bias_width, shifted))  # type: ignore[operator]

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [F.pad(image, (0, -image.shape[3] % self.multiple, 0, -image.shape[2] % self.multiple), "replicate")]
        for reduce, norm, stage in zip(self.reductions, self.norms, self.stages, strict=True):
            features.append(stage(norm(reduce(features[-1]).permute(0, 2, 3, 1))).permute(0, 3, 1, 2))
        sizes = ([size // stride for size in image.shape[2:]] for stride in STRIDES)
        return [level[..., :height, :width] for level, (height, width) in zip(features[1:], sizes, strict=True)]


def create_timm_encoder(name: str, **options: Any) -> Any:
    try:
        import timm
    except ImportError:
        raise ModelError(f"The encoder {name!r} needs timm. Install cubesr with the extra [timm].") from None
    options |= {"strict_img_size": False} if name.removeprefix(TIMM).startswith("swin") else {}
    try:
        model: Any = timm.create_model(name.removeprefix(TIMM), features_only=True, **options)
    except RuntimeError as error:
        raise ModelError(f"timm cannot give the encoder {name!r} ({error}). See timm.list_models().") from None
    if tuple(model.feature_info.reduction()[-4:]) != STRIDES:
        raise ModelError(f"{name!r} has no features at the strides {STRIDES}. Try 'timm/resnet18.a1_in1k'.")
    return model


class TimmEncoder(nn.Module):
    def __init__(self, bands: int, name: str) -> None:
        super().__init__()
        self.model = create_timm_encoder(name, in_chans=bands)
        self.widths = self.model.feature_info.channels()[-4:]

    def forward(self, image: Tensor) -> list[Tensor]:
        last = getattr(self.model, "output_fmt", None) == "NHWC"
        return [level.permute(0, 3, 1, 2) if last else level for level in self.model(image)[-4:]]


def build_encoder(name: str, bands: int) -> SwinEncoder | TimmEncoder:
    if name in SWINS:
        return SwinEncoder(bands, SWINS[name])
    if name.startswith(TIMM):
        return TimmEncoder(bands, name)
    raise ModelError(f"encoder={name!r} is unknown. Use one of {list(SWINS)}, or 'timm/' and the name of a timm model.")


@dataclass(frozen=True, kw_only=True)
class SegmenterConfig(Config):
    scale: int = 1
    classes: tuple[str, ...]
    encoder: str = "swin"
    width: int = 64  # channels of the pyramid; the decoder halves them at each doubling
    gain: tuple[float, ...]  # each band reaches the encoder as value * gain + offset
    offset: tuple[float, ...]
    level: float  # the mean value of the training images, which tells their unit


class Pyramid(nn.Module):
    """The top-down path of Lin et al. 2017, of which only the finest level is used."""

    def __init__(self, widths: list[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in widths)
        self.merged = conv3(width, width)

    def forward(self, levels: list[Tensor]) -> Tensor:
        *finer, total = (conv(level) for conv, level in zip(self.lateral, levels, strict=True))
        for level in reversed(finer):
            total = level + F.interpolate(total, scale_factor=2)
        return self.merged(total)


def _make_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU(), conv3(outputs, outputs), nn.ReLU())


class Segmenter(Network):
    """Map one image, as (batch, 1, band, y, x), to logits (batch, class, y, x).

    The encoder starts at a quarter of the size, so a thin path over the image gives the decoder its skip connections.
    """

    config: SegmenterConfig
    size_multiple = halo = STRIDES[-1]
    revisits = 1

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__(config, 0)
        half, quarter = config.width // 2, config.width // 4
        self.encoder = build_encoder(config.encoder, config.bands)
        self.pyramid = Pyramid(self.encoder.widths, config.width)
        self.down = nn.ModuleList([_make_block(config.bands, quarter), _make_block(quarter, half, stride=2)])
        self.up = nn.ModuleList([_make_block(config.width + half, half), _make_block(half + quarter, quarter)])
        self.head = nn.Conv2d(quarter, len(config.classes), 1)

    def forward(self, frames: Tensor, *, with_error: bool = False) -> Tensor:
        gain, offset = (
            cache_constant(values, frames)[:, None, None] for values in (self.config.gain, self.config.offset)
        )
        skips = [(frames[:, 0] * gain + offset).to(self.head.weight.dtype, memory_format=torch.channels_last)]
        features = self.pyramid(self.encoder(skips[0]))
        for block in self.down:
            skips.append(block(skips[-1]))
        for block in self.up:
            features = block(torch.cat([F.interpolate(features, scale_factor=2), skips.pop()], 1))
        return self.head(features).float()

    def cells(self, frames: Tensor, *, with_error: bool = False) -> list[Tensor]:
        """One layer, the number of each pixel's class."""
        return [self(frames).argmax(1).float()[:, :, None, :, None]]
