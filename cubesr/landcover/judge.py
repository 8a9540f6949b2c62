"""Scoring upscaled test tiles: as images, as maps, and by what they cost."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.stats import entropy

from cubesr.blocks.images import Image
from cubesr.core.grid import Window, blocks
from cubesr.inference.runner import runner_for
from cubesr.landcover.accuracy import confusion, scores_of
from cubesr.landcover.classes import UNLABELLED
from cubesr.landcover.ground import Contender, Ground
from cubesr.landcover.segment import segment
from cubesr.metrics.scores import evaluate
from cubesr.models import Checkpoint, load
from cubesr.models.foreign import Wrapped
from cubesr.training.split import Place

REFERENCE, MAJORITY, BICUBIC = "sharp image", "majority class", "bicubic"
# Each image score, and whether more is better.
IMAGE_SCORES = {
    "psnr": True,
    "ssim": True,
    "sam": False,
    "lpips": False,
    "hallucination": False,
    "omission": False,
    "improvement": True,
}
_CROPS, _CROP_PX, _PATCH_PX = 3, 128, 64


class Crop(NamedTuple):
    """One window of the test ground. The dicts are by row, the reference first."""

    labels: NDArray[np.uint8]
    images: dict[str, Image]
    maps: dict[str, NDArray[np.uint8]]


class Judge:
    def __init__(self, ground: Ground, lpips: bool, device: str | None) -> None:
        self.ground, self.device, self.tested = ground, device, ground.places.tiles("test")
        self.metrics = [name for name in IMAGE_SCORES if lpips or name != "lpips"]
        truth = {at: ground.tiles[at].image for at in self.tested}
        self.reference, self.coarse = (
            ground.lazy(truth),
            ground.lazy({at: ground.coarse[at] for at in truth}, ground.scale),
        )
        sample = np.concatenate([image[:, ::3, ::3].ravel() for image in truth.values()])
        self.white = max(round(float(np.nanpercentile(sample, 99.9)), 2), 0.01)
        self.runs: dict[str, list[tuple[dict[Place, Image], dict[str, float]]]] = defaultdict(list)
        self.runs[REFERENCE].append((truth, {}))
        self.maps: dict[str, dict[Place, NDArray[np.uint8]]] = {}

    def add(self, name: str, tiles: dict[Place, Image], contender: Contender) -> None:
        image = self.ground.lazy(tiles)
        scores = evaluate(image, self.reference, cube=self.coarse, data_range=self.white, metrics=self.metrics)
        found = {str(key): float(value) for key, value in scores[self.metrics].compute().items()}
        self.runs[name].append((tiles, found | self._cost(contender)))

    def _cost(self, model: Contender) -> dict[str, float]:
        """As in the paper's Table 4: the network alone, on one patch of 64 px, or that share of its own patch."""
        if isinstance(model, xr.Dataset):
            return {}
        network, side = (model.module, model.patch_px) if isinstance(model, Wrapped) else (load(model), _PATCH_PX)
        patch = np.random.default_rng(0).random((model.spec.revisits, len(model.spec.bands), side, side), np.float32)
        runner, seconds = runner_for(model, self.device, "auto"), []
        for _ in range(7):
            start = time.perf_counter()
            list(runner.map([lambda: patch], False))
            seconds.append(time.perf_counter() - start)
        milliseconds = 1000 * float(np.median(seconds[2:])) * (_PATCH_PX / side) ** 2
        return {"parameters": sum(parameter.numel() for parameter in network.parameters()), "patch_ms": milliseconds}

    def mapped(self, name: str, segmenters: Sequence[Checkpoint], control: bool = False) -> xr.Dataset:
        """The scores of each of a model's runs under each segmenter."""
        results = []
        for tiles, others in self.runs[name][: 1 if control else None]:
            image = self.ground.lazy(tiles)
            for segmenter in segmenters:
                maps = self.ground.places.unpasted(segment(image, segmenter, device=self.device).data, self.tested)
                self.maps.setdefault(name, maps)
                results.append(self._scored(maps).assign({} if control else others))
        return xr.concat(results, "run")

    def majority(self) -> xr.Dataset:
        """Of a map that is all the commonest class of the training tiles."""
        tiles = self.ground.tiles
        commonest = sum(self._counts(tiles[at].labels) for at in self.ground.places.tiles("train")).argmax()  # type: ignore[union-attr]
        return self._scored({at: np.full_like(tiles[at].labels, commonest) for at in self.tested}).expand_dims("run")

    def _counts(self, labels: NDArray[np.uint8]) -> NDArray[np.int64]:
        return np.bincount(labels[labels != UNLABELLED], minlength=len(self.ground.classes))

    def _scored(self, maps: Mapping[Place, NDArray[np.uint8]]) -> xr.Dataset:
        classes = self.ground.classes
        counts = sum(confusion(self.ground.tiles[at].labels, found, len(classes)) for at, found in maps.items())
        return scores_of(np.asarray(counts), classes)

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"data_range": self.white, "bands": " ".join(self.ground.bands)}
        for part in ("train", "validation", "test"):
            tiles = (self.ground.tiles[at] for at in self.ground.places.tiles(part))
            facts[f"{part}_pixels"] = sum(int(self._counts(tile.labels).sum()) for tile in tiles)
        return facts

    def crops(self) -> list[Crop]:
        """The windows whose labels are most varied, whatever the models made of them."""

        def variety(spot: tuple[Place, Window]) -> float:
            counts = self._counts(self.ground.tiles[spot[0]].labels[spot[1]])
            return float(counts.sum() * (entropy(counts) + 0.01)) if counts.any() else 0

        spots = [
            (at, window) for at in self.tested for _, window in blocks(self.ground.tiles[at].labels.shape, _CROP_PX)
        ]
        return [
            Crop(
                self.ground.tiles[at].labels[window],
                {name: runs[0][0][at][:, *window] for name, runs in self.runs.items()},
                {name: maps[at][window] for name, maps in self.maps.items()},
            )
            for at, window in sorted(filter(variety, spots), key=variety, reverse=True)[:_CROPS]
        ]


def summarised(rows: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """Along ``model`` and ``run``, with the share of the gap in mIoU, from bicubic to the sharp image, closed."""
    names = dict.fromkeys(name for row in rows.values() for name in row)
    whole = [
        row.assign(
            {name: ("run", np.full(row.sizes["run"], np.nan)) for name in names if name not in row}
        ).assign_coords(run=np.arange(row.sizes["run"]))
        for row in rows.values()
    ]
    scores = xr.concat(whole, xr.Variable("model", list(rows)), join="outer")
    # Each run is held against bicubic under the same segmenter. Segmenters differ more than models do.
    low = rows[BICUBIC]["miou"].values
    gap = float(rows[REFERENCE]["miou"].mean()) - low.mean()
    lead = scores["miou"] - xr.DataArray(np.resize(low, scores.sizes["run"]), dims="run")
    return scores.assign(gap_closed=lead.where(scores["model"] != MAJORITY) / (gap if gap > 0 else np.nan))
