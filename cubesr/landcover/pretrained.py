"""Starting a segmenter from weights that were trained on red, green and blue."""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from cubesr.errors import ModelError
from cubesr.nn.encoders import TimmEncoder, timm_features
from cubesr.nn.segmenter import Segmenter

SATLAS_PYRAMID = 128
# From torchvision's names, which SATLAS uses, to ours.
_LAYER_PARTS = {
    "norm1": "attention_norm",
    "norm2": "mlp_norm",
    "attn.proj": "attention.project",
    "attn.cpb_mlp": "attention.position",
    "attn.logit_scale": "attention.logit_scale",
    "mlp.0": "mlp.0",
    "mlp.3": "mlp.2",
}


def start_from(network: Segmenter, file: Path | None) -> None:
    """Give a timm encoder its weights from the hub or ``file``, or a Swin encoder and the pyramid those of SATLAS."""
    if file is not None and not file.is_file():
        raise ModelError(f"The encoder's weights, {file}, do not exist.")
    if isinstance(network.encoder, TimmEncoder):
        source = {"pretrained_cfg_overlay": {"file": str(file)}} if file else {}
        _load(network.encoder.model, timm_features(network.config.encoder, pretrained=True, **source).state_dict())
    elif file is not None:
        try:
            found = dict(_from_satlas(torch.load(file, map_location="cpu", weights_only=True)))
            _load(nn.ModuleDict({"encoder": network.encoder, "pyramid": network.pyramid}), found)
        except (pickle.UnpicklingError, EOFError, RuntimeError, AttributeError):
            raise ModelError(
                f"{file} does not hold SATLAS weights for encoder={network.config.encoder!r}. Give a Swin V2 file "
                "such as aerial_swinb_si.pth with encoder='swin-b', or a tiny one with encoder='swin-t'."
            ) from None


def _load(module: nn.Module, weights: dict[str, Tensor]) -> None:
    """Each band after the third starts from the mean of the weights of red, green and blue."""
    for name, own in module.state_dict().items():
        if own.ndim == 4 and name in weights and weights[name].shape[1] == 3:
            further = weights[name].mean(1, keepdim=True).expand(-1, own.shape[1], -1, -1)
            weights[name] = torch.cat([weights[name], further], 1)[:, : own.shape[1]]
    module.load_state_dict(weights)


def _from_satlas(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, value in weights.items():
        if match := re.search(r"fpn\.inner_blocks\.(\d).*\.(\w+)$", name):
            yield f"pyramid.lateral.{match[1]}.{match[2]}", value
        elif match := re.search(r"fpn\.layer_blocks\.0.*\.(\w+)$", name):
            yield f"pyramid.merged.{match[1]}", value
        elif match := re.search(r"backbone\.features\.(\d)\.(\w+)\.(.+)$", name):
            stage, is_layer = divmod(int(match[1]), 2)
            if is_layer:
                yield from ((f"encoder.stages.{stage}.{match[2]}.{k}", v) for k, v in _of_layer(match[3], value))
            elif match[2] == "reduction":  # a linear layer over four neighbours, listed column by column
                yield f"encoder.reductions.{stage}.weight", value.unflatten(1, (2, 2, -1)).permute(0, 3, 2, 1)
            else:
                yield f"encoder.{'reductions' if match[2] == '0' else 'norms'}.{stage}.{match[3]}", value


def _of_layer(name: str, value: Tensor) -> Iterator[tuple[str, Tensor]]:
    if name.startswith("attn.qkv."):
        for part, third in zip(("query", "key", "value"), value.chunk(3), strict=True):
            if (ours := f"attention.{part}.{name.removeprefix('attn.qkv.')}") != "attention.key.bias":
                yield ours, third
    for theirs, ours in _LAYER_PARTS.items():
        if name.startswith(theirs):
            yield ours + name.removeprefix(theirs), value
