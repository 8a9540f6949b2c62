"""Training a segmenter on tiles in memory, from scratch or from weights that were trained on red, green and blue."""

import math
import os
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from numbers import Integral
from pathlib import Path

import numpy as np
import torch
from dask.base import tokenize
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.blocks.scheduler import make_progress_bar
from cubesr.core.nodata import valid_pixels
from cubesr.errors import InputError, ModelError
from cubesr.imaging.inpaint import inpaint
from cubesr.landcover.labels import UNLABELLED, count_confusion, score_confusion
from cubesr.landcover.tiles import LabelledTile
from cubesr.nn.hardware import choose_dtype, parse_device
from cubesr.nn.segmenter import TIMM, Segmenter, SegmenterConfig, TimmEncoder, create_timm_encoder
from cubesr.training.loop import Optimiser, make_training_pass, seed_weights

_LOWEST_RATE = 1e-8
# SATLAS takes display values from 0 to 1, which have about this mean and deviation. timm takes standard scores.
_SATLAS_MEAN_STD = 0.4, 0.2
_SATLAS_PYRAMID_WIDTH = 128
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


@dataclass(frozen=True, kw_only=True)
class SegmenterSettings:
    """docs/land-cover.md explains each."""

    encoder: str = "swin"
    weights: str | Path | None = None
    epochs: int = 30
    epoch_steps: int = 40
    patience: int = 10
    batch: int = 8
    patch_px: int = 128
    learning_rate: float | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "epoch_steps", "patience", "batch", "patch_px"):
            if not isinstance(value := getattr(self, name), Integral) or value < 1:
                raise InputError(f"{name}={value!r} must be a whole number above zero.")
        if self.patch_px % (2 * Segmenter.size_multiple):
            raise InputError(f"patch_px={self.patch_px} must be a multiple of {2 * Segmenter.size_multiple}.")

    def get_learning_rate(self, step: int) -> float:
        pretrained = self.weights or self.encoder.startswith(TIMM)
        peak = self.learning_rate or (5e-4 if pretrained else 2e-3)
        cosine = (1 + math.cos(math.pi * step / (self.epochs * self.epoch_steps))) / 2
        return _LOWEST_RATE + (peak - _LOWEST_RATE) * cosine * min((step + 1) / self.epoch_steps, 1)

    def build_network(self, classes: Sequence[str], mean: NDArray[np.floating], std: NDArray[np.floating]) -> Segmenter:
        """Ready to train, for bands with this mean and standard deviation."""
        satlas = self.weights is not None and not self.encoder.startswith(TIMM)
        centre, width = _SATLAS_MEAN_STD if satlas else (0, 1)
        gain = width / np.maximum(std, 1e-4)
        config = SegmenterConfig(
            bands=len(mean),
            classes=tuple(classes),
            encoder=self.encoder,
            width=_SATLAS_PYRAMID_WIDTH if satlas else SegmenterConfig.width,
            gain=tuple(gain.tolist()),
            offset=tuple((centre - mean * gain).tolist()),
            level=float(mean.mean()),
        )
        network = Segmenter(config)
        _load_pretrained(network, None if self.weights is None else Path(self.weights).expanduser())
        return network


class _Patches:
    """Patches of tiles. No-data is inpainted, as at inference, and has no label."""

    def __init__(self, tiles: Sequence[LabelledTile], side: int) -> None:
        self.side, self.tiles = side, []
        for image, labels in tiles:
            valid = valid_pixels(image)
            padding = [(0, max(side - size, -size % Segmenter.size_multiple)) for size in labels.shape]
            labels = np.pad(np.where(valid, labels, UNLABELLED), padding, constant_values=UNLABELLED)
            self.tiles.append(LabelledTile(np.pad(inpaint(image, valid), [(0, 0), *padding], "symmetric"), labels))
        self.rows, self.columns = ([(tile.labels != UNLABELLED).sum(axis) for tile in self.tiles] for axis in (1, 0))
        self.counts = np.array([row.sum() for row in self.rows])

    def draw(self, count: int, rng: np.random.Generator) -> list[LabelledTile]:
        """Augmented by rotation, flips and colour jitter. There is no blur: its effect on a map is what is tested."""
        patches = []
        for number in rng.choice(len(self.tiles), count, p=self.counts / self.counts.sum()):
            y, x = (self._draw_span(counts[number], rng) for counts in (self.rows, self.columns))
            turns, step = int(rng.integers(4)), rng.choice([-1, 1])
            image, labels = (np.rot90(part[..., y, x], turns, (-2, -1))[..., ::step] for part in self.tiles[number])
            tint = np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.03, (len(image), 1, 1)), dtype=np.float32)
            patches.append(LabelledTile(image * tint, labels))
        return patches

    def _draw_span(self, counts: NDArray[np.int_], rng: np.random.Generator) -> slice:
        """Around a row or column that is drawn by how many labels it has."""
        centre = rng.choice(len(counts), p=counts / counts.sum()) + rng.integers(self.side // 2) - self.side // 4
        start = np.clip(centre - self.side // 2, 0, len(counts) - self.side)
        return slice(start, start + self.side)

    def batch_whole_tiles(self, batch: int) -> Iterator[list[LabelledTile]]:
        for shape in {tile.labels.shape for tile in self.tiles}:
            alike = [tile for tile in self.tiles if tile.labels.shape == shape]
            yield from (alike[first : first + batch] for first in range(0, len(alike), batch))


def masked_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over the labelled pixels, and zero without any."""
    losses = F.cross_entropy(logits, labels.long(), ignore_index=UNLABELLED, reduction="none")
    return losses.sum() / (labels != UNLABELLED).sum().clamp(min=1)


def fit_segmenter(
    training: Sequence[LabelledTile],
    validation: Sequence[LabelledTile],
    classes: Sequence[str],
    settings: SegmenterSettings,
    *,
    seed: int,
    progress: bool,
    work: Path | None = None,
) -> tuple[Segmenter, list[float]]:
    """Train with early stopping. Give the network at its best epoch, and the validation mIoU after each epoch.

    The paper stops on the loss. With few labels, that rises from overconfidence before the rare classes are learnt.
    Each epoch is saved in the folder ``work``, under a hash of all that decides it, for a later call to resume.
    """
    patches, held_out = (_Patches(tiles, settings.patch_px) for tiles in (training, validation))
    sample = np.concatenate([tile.image[:, ::4, ::4][:, valid_pixels(tile.image[:, ::4, ::4])] for tile in training], 1)
    with seed_weights(seed):
        network = settings.build_network(classes, sample.mean(1, np.float64), sample.std(1, np.float64))
    device = parse_device(settings.device)
    dtype, rng = choose_dtype(device), np.random.default_rng(seed)
    first_weights = [value.numpy() for value in network.state_dict().values()]
    inputs = training, validation, first_weights, asdict(settings), seed, str(device), str(dtype), version("cubesr")
    saved = work and work / f"{tokenize(*inputs, ensure_deterministic=True)}.pt"
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = Optimiser(network, muon=False, scale_loss=dtype == torch.float16)

    # timm's networks may not be safe to capture in a CUDA graph.
    learn = make_training_pass(network, dtype, record=not settings.encoder.startswith(TIMM))
    apply = make_training_pass(network, dtype, record=False)

    def run(forward: Callable[[Tensor], Tensor], tiles: list[LabelledTile]) -> tuple[Tensor, Tensor]:
        images, labels = (torch.from_numpy(np.stack(part)).to(device) for part in zip(*tiles, strict=True))
        return forward(images[:, None]), labels

    history: list[float] = []
    best: dict[str, Tensor] = {}
    if saved and saved.exists():
        last, best, moments, rng.bit_generator.state, history = torch.load(saved, "cpu", weights_only=True)
        network.load_state_dict(last)
        optimiser.restore(moments)
    epochs = range(len(history), settings.epochs)
    for epoch in make_progress_bar(epochs, desc="segmenter", unit="epoch", leave=False, show=progress):
        if history and epoch - np.argmax(history) > settings.patience:
            break
        network.train()
        for step in range(epoch * settings.epoch_steps, (epoch + 1) * settings.epoch_steps):
            optimiser.step(
                masked_cross_entropy(*run(learn, patches.draw(settings.batch, rng))), settings.get_learning_rate(step)
            )
        network.eval()
        counts = np.zeros((len(classes),) * 2, np.int64)
        with torch.no_grad():
            for logits, labels in (run(apply, batch) for batch in held_out.batch_whole_tiles(settings.batch)):
                counts += count_confusion(labels.cpu().numpy(), logits.argmax(1).byte().cpu().numpy(), len(classes))
        history.append(float(score_confusion(counts, list(classes))["miou"]))
        if np.argmax(history) == epoch:
            best = {name: value.clone() for name, value in network.state_dict().items()}
        if saved:
            with saved.with_suffix(".partial").open("wb") as file:
                torch.save([network.state_dict(), best, optimiser.state(), rng.bit_generator.state, history], file)
                file.flush()
                os.fsync(file.fileno())
            saved.with_suffix(".partial").replace(saved)
    network.load_state_dict(best)
    return network, history


def _load_pretrained(network: Segmenter, file: Path | None) -> None:
    """Give a timm encoder its weights from the hub or ``file``, or a Swin encoder and the pyramid those of SATLAS."""
    if file is not None and not file.is_file():
        raise ModelError(f"The encoder's weights, {file}, do not exist.")
    if isinstance(network.encoder, TimmEncoder):
        source = {"pretrained_cfg_overlay": {"file": str(file)}} if file else {}
        _load_rgb_weights(
            network.encoder.model, create_timm_encoder(network.config.encoder, pretrained=True, **source).state_dict()
        )
    elif file is not None:
        try:
            found = dict(_convert_satlas(torch.load(file, map_location="cpu", weights_only=True)))
            _load_rgb_weights(nn.ModuleDict({"encoder": network.encoder, "pyramid": network.pyramid}), found)
        except (pickle.UnpicklingError, EOFError, RuntimeError, AttributeError):
            raise ModelError(
                f"{file} does not hold SATLAS weights for encoder={network.config.encoder!r}. Give a Swin V2 file "
                "such as aerial_swinb_si.pth with encoder='swin-b', or a tiny one with encoder='swin-t'."
            ) from None


def _load_rgb_weights(module: nn.Module, weights: dict[str, Tensor]) -> None:
    """Each band after the third starts from the mean of the weights of red, green and blue."""
    for name, own in module.state_dict().items():
        if own.ndim == 4 and name in weights and weights[name].shape[1] == 3:
            further = weights[name].mean(1, keepdim=True).expand(-1, own.shape[1], -1, -1)
            weights[name] = torch.cat([weights[name], further], 1)[:, : own.shape[1]]
    module.load_state_dict(weights)


def _convert_satlas(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, value in weights.items():
        if match := re.search(r"fpn\.inner_blocks\.(\d).*\.(\w+)$", name):
            yield f"pyramid.lateral.{match[1]}.{match[2]}", value
        elif match := re.search(r"fpn\.layer_blocks\.0.*\.(\w+)$", name):
            yield f"pyramid.merged.{match[1]}", value
        elif match := re.search(r"backbone\.features\.(\d)\.(\w+)\.(.+)$", name):
            stage, is_layer = divmod(int(match[1]), 2)
            if is_layer:
                yield from ((f"encoder.stages.{stage}.{match[2]}.{k}", v) for k, v in _convert_layer(match[3], value))
            elif match[2] == "reduction":  # a linear layer over four neighbours, listed column by column
                yield f"encoder.reductions.{stage}.weight", value.unflatten(1, (2, 2, -1)).permute(0, 3, 2, 1)
            else:
                yield f"encoder.{'reductions' if match[2] == '0' else 'norms'}.{stage}.{match[3]}", value


def _convert_layer(name: str, value: Tensor) -> Iterator[tuple[str, Tensor]]:
    if name.startswith("attn.qkv."):
        for part, third in zip(("query", "key", "value"), value.chunk(3), strict=True):
            if (ours := f"attention.{part}.{name.removeprefix('attn.qkv.')}") != "attention.key.bias":
                yield ours, third
    for theirs, ours in _LAYER_PARTS.items():
        if name.startswith(theirs):
            yield ours + name.removeprefix(theirs), value
