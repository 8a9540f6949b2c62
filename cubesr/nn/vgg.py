"""VGG-16's convolutions, for perceptual losses and scores."""

from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.errors import ModelError
from cubesr.imaging.filters import cache_constant
from cubesr.nn.network import conv3

# The convolutions of each stage, as torchvision and timm number them.
_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Vgg16(nn.Module):
    """The first ``stages`` of the network, frozen, from a safetensors file."""

    def __init__(self, path: Path, stages: int = len(_STAGES)) -> None:
        super().__init__()
        self.stages = nn.ModuleList(nn.Sequential() for _ in range(stages))
        try:
            with safe_open(path, "pt") as file:
                for stage, numbers in zip(self.stages, _STAGES, strict=False):
                    for number in numbers:
                        weights = {name: file.get_tensor(f"features.{number}.{name}") for name in ("weight", "bias")}
                        conv = conv3(weights["weight"].shape[1], len(weights["weight"]))
                        conv.load_state_dict(weights)
                        stage.extend([nn.ReLU(inplace=True)] * bool(stage) + [conv])  # type: ignore[operator]
        except SafetensorError as error:
            raise ModelError(f"{path} does not hold VGG-16's weights as safetensors ({error}).") from None
        self.requires_grad_(False)

    def forward(self, rgb: Tensor) -> Iterator[Tensor]:
        """From (batch, 3, y, x) between 0 and 1, each stage's last convolution, before its activation."""
        mean, std = (cache_constant(values, rgb)[:, None, None] for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        features = (rgb - mean) / std
        for number, stage in enumerate(self.stages):
            features = stage(F.max_pool2d(features, 2).relu() if number else features)
            yield features
