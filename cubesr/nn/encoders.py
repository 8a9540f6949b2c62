"""Encoders of the segmenter. Each maps (batch, band, y, x) to features at 1/4, 1/8, 1/16 and 1/32 of the size."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.errors import ModelError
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


def timm_features(name: str, **options: Any) -> Any:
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
        self.model = timm_features(name, in_chans=bands)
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
