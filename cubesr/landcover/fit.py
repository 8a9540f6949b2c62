"""Training a segmenter on tiles in memory: masked cross-entropy, Adam with cosine decay, and early stopping."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import trange

from cubesr.core.nodata import valid_pixels
from cubesr.errors import InputError
from cubesr.imaging.inpaint import inpaint
from cubesr.landcover.accuracy import confusion, scores_of
from cubesr.landcover.classes import UNLABELLED
from cubesr.landcover.pretrained import SATLAS_PYRAMID, start_from
from cubesr.nn.encoders import TIMM
from cubesr.nn.hardware import device_named, fast_dtype
from cubesr.nn.segmenter import Segmenter, SegmenterConfig
from cubesr.training.optimiser import Optimiser
from cubesr.training.replay import training_pass

_LOWEST_RATE = 1e-8
# SATLAS takes display values from 0 to 1, which have about this mean and spread. timm takes standard scores.
_DISPLAY = 0.4, 0.2


class Tile(NamedTuple):
    image: NDArray[np.float32]  # (band, y, x), NaN for no data
    labels: NDArray[np.uint8]


@dataclass(frozen=True, kw_only=True)
class Settings:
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

    def rate_at(self, step: int) -> float:
        pretrained = self.weights or self.encoder.startswith(TIMM)
        peak = self.learning_rate or (5e-4 if pretrained else 2e-3)
        cosine = (1 + math.cos(math.pi * step / (self.epochs * self.epoch_steps))) / 2
        return _LOWEST_RATE + (peak - _LOWEST_RATE) * cosine * min((step + 1) / self.epoch_steps, 1)

    def network(self, classes: Sequence[str], mean: NDArray[np.floating], spread: NDArray[np.floating]) -> Segmenter:
        """Ready to train, for bands with this mean and spread."""
        satlas = self.weights is not None and not self.encoder.startswith(TIMM)
        centre, width = _DISPLAY if satlas else (0, 1)
        gain = width / np.maximum(spread, 1e-4)
        config = SegmenterConfig(
            bands=len(mean),
            classes=tuple(classes),
            encoder=self.encoder,
            width=SATLAS_PYRAMID if satlas else SegmenterConfig.width,
            gain=tuple(gain.tolist()),
            offset=tuple((centre - mean * gain).tolist()),
            level=float(mean.mean()),
        )
        network = Segmenter(config)
        start_from(network, None if self.weights is None else Path(self.weights).expanduser())
        return network


class _Patches:
    """Patches of tiles. Where an image has no data it is continued, as at inference, and has no label."""

    def __init__(self, tiles: Sequence[Tile], side: int) -> None:
        self.side, self.tiles = side, []
        for image, labels in tiles:
            known, short = (
                valid_pixels(image),
                [(0, max(side - size, -size % Segmenter.size_multiple)) for size in labels.shape],
            )
            labels = np.pad(np.where(known, labels, UNLABELLED), short, constant_values=UNLABELLED)
            self.tiles.append(Tile(np.pad(inpaint(image, known), [(0, 0), *short], "symmetric"), labels))
        self.rows, self.columns = ([(tile.labels != UNLABELLED).sum(axis) for tile in self.tiles] for axis in (1, 0))
        self.counts = np.array([row.sum() for row in self.rows])

    def draw(self, count: int, rng: np.random.Generator) -> list[Tile]:
        """Turned, mirrored and slightly tinted. Nothing blurs them: how blur harms a map is what is being tested."""
        patches = []
        for number in rng.choice(len(self.tiles), count, p=self.counts / self.counts.sum()):
            y, x = (self._span(counts[number], rng) for counts in (self.rows, self.columns))
            turns, step = int(rng.integers(4)), rng.choice([-1, 1])
            image, labels = (np.rot90(part[..., y, x], turns, (-2, -1))[..., ::step] for part in self.tiles[number])
            tint = np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.03, (len(image), 1, 1)), dtype=np.float32)
            patches.append(Tile(image * tint, labels))
        return patches

    def _span(self, counts: NDArray[np.int_], rng: np.random.Generator) -> slice:
        """Around a row or column that is drawn by how many labels it has."""
        centre = rng.choice(len(counts), p=counts / counts.sum()) + rng.integers(self.side // 2) - self.side // 4
        start = np.clip(centre - self.side // 2, 0, len(counts) - self.side)
        return slice(start, start + self.side)

    def whole(self, batch: int) -> Iterator[list[Tile]]:
        for shape in {tile.labels.shape for tile in self.tiles}:
            alike = [tile for tile in self.tiles if tile.labels.shape == shape]
            yield from (alike[first : first + batch] for first in range(0, len(alike), batch))


def masked_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over the labelled pixels, and zero without any."""
    losses = F.cross_entropy(logits, labels.long(), ignore_index=UNLABELLED, reduction="none")
    return losses.sum() / (labels != UNLABELLED).sum().clamp(min=1)


def fit(
    training: Sequence[Tile],
    validation: Sequence[Tile],
    classes: Sequence[str],
    settings: Settings,
    *,
    seed: int,
    progress: bool,
) -> tuple[Segmenter, list[float]]:
    """The network as it was when it validated best, and the validation mIoU after each epoch.

    The paper watches the loss. With few labels, that rises from overconfidence before the rare classes are learnt.
    """
    patches, held_out = (_Patches(tiles, settings.patch_px) for tiles in (training, validation))
    sample = np.concatenate([tile.image[:, ::4, ::4][:, valid_pixels(tile.image[:, ::4, ::4])] for tile in training], 1)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = settings.network(classes, sample.mean(1, np.float64), sample.std(1, np.float64))
    device = device_named(settings.device)
    dtype, rng = fast_dtype(device), np.random.default_rng(seed)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = Optimiser(network, muon=False, scale_loss=dtype == torch.float16)

    # What timm's networks do in a pass is not known, so they are not recorded.
    learn = training_pass(network, dtype, record=not settings.encoder.startswith(TIMM))
    apply = training_pass(network, dtype, record=False)

    def run(forward: Callable[[Tensor], Tensor], tiles: list[Tile]) -> tuple[Tensor, Tensor]:
        images, labels = (torch.from_numpy(np.stack(part)).to(device) for part in zip(*tiles, strict=True))
        return forward(images[:, None]), labels

    history: list[float] = []
    for epoch in trange(settings.epochs, desc="segmenter", unit="epoch", leave=False, disable=not progress):
        network.train()
        for step in range(epoch * settings.epoch_steps, (epoch + 1) * settings.epoch_steps):
            optimiser.step(masked_cross_entropy(*run(learn, patches.draw(settings.batch, rng))), settings.rate_at(step))
        network.eval()
        counts = np.zeros((len(classes),) * 2, np.int64)
        with torch.no_grad():
            for logits, labels in (run(apply, batch) for batch in held_out.whole(settings.batch)):
                counts += confusion(labels.cpu().numpy(), logits.argmax(1).byte().cpu().numpy(), len(classes))
        history.append(float(scores_of(counts, list(classes))["miou"]))
        if (flat := epoch - np.argmax(history)) == 0:
            best = {name: value.clone() for name, value in network.state_dict().items()}
        elif flat >= settings.patience:
            break
    network.load_state_dict(best)
    return network, history
