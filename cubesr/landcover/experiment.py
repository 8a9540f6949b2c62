"""The labelled tiles of a comparison, and the scores of what each model makes of them: as images, maps and cost."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import ndimage
from scipy.stats import entropy

from cubesr.core.area import Area
from cubesr.core.grid import Grid, Window, find_nesting, iter_blocks
from cubesr.core.nodata import valid_pixels
from cubesr.core.radiometry import BRIGHTEST_GROUND
from cubesr.core.times import Date, is_period
from cubesr.errors import InputError
from cubesr.imaging import Image
from cubesr.inference.runner import get_runner
from cubesr.inference.upscale import upscale
from cubesr.landcover.maps import UNLABELLED, count_confusion, get_classes, get_pixels, score_confusion
from cubesr.landcover.report import IMAGE_SCORES, REFERENCE, Crop
from cubesr.landcover.segmentation import segment
from cubesr.landcover.tiles import LabelledTile, TileSplit, as_single_date
from cubesr.metrics.reference import match_reference
from cubesr.metrics.scores import evaluate
from cubesr.models import Checkpoint, Model
from cubesr.revisits.select import select_revisits
from cubesr.revisits.targets import parse_target
from cubesr.sensors import RGBN
from cubesr.training.tiles import Place

Candidate = Model | xr.Dataset  # a model, or an image that another tool upscaled
_MAX_GAP = np.timedelta64(90, "D")  # between the reference and the cube's nearest date
_CROPS, _CROP_PX, _PATCH_PX = 3, 128, 64


class Experiment:
    """``tiles`` hold the reference, matched to the cube, and the labels, where both images have data."""

    def __init__(
        self,
        cube: xr.Dataset,
        reference: xr.Dataset | xr.DataArray,
        labels: xr.DataArray,
        *,
        target: Date | None = None,
        validation: Area = None,
        test: Area = None,
        align: bool = True,
        harmonise: bool = True,
        lpips: bool = False,
        device: str | None = None,
    ) -> None:
        reference, markers = as_single_date(reference, "reference")
        self.cube, self.device, self.classes = cube, device, get_classes(labels)
        self.bands = [band for band in RGBN if band in markers]
        if not self.bands:
            raise InputError(f"The reference has {list(markers)}, and none of {list(RGBN)}. Open it with bands=.")
        grid, self.scale = Grid.of(reference), find_scale(cube, reference)
        numbers = get_pixels(labels, grid)
        self.split = split = TileSplit.of(numbers, grid, validation=validation, test=test, with_test=True)
        shown = select_revisits(cube, 1, target=target or _get_reference_day(reference, cube))
        self.target = str(shown["time"].values.astype("M8[D]"))
        if target is not None and is_period(target):
            self.target = str(parse_target(target, cube["time"].values))
        self.tested, every = split.tiles("test"), list(split.parts)
        coarse = split.cut(da.stack([shown[band].data[0] for band in self.bands]), every, self.scale)
        images, cut = self._read(reference, every), split.cut(numbers, every)
        self.tiles = {at: self._match(images.pop(at), cut[at], coarse[at], align, harmonise) for at in every}
        if not self._count_labels("test").any():
            raise InputError("The reference or the cube has no data under the test labels. Check their extents.")

        truth = {at: self.tiles[at].image for at in self.tested}
        self._reference = split.pack(truth, self.bands)
        self._coarse = split.pack({at: coarse[at] for at in truth}, self.bands, self.scale)
        sample = np.concatenate([image[:, ::3, ::3].ravel() for image in truth.values()])
        self._white = max(round(float(np.nanpercentile(sample, 99.9)), 2), 0.01)
        self._metrics = [name for name in IMAGE_SCORES if lpips or name != "lpips"]
        # For each model, the test tiles and the image scores of each run; and the maps of its first run.
        self._runs: dict[str, list[tuple[dict[Place, Image], dict[str, float]]]] = {REFERENCE: [(truth, {})]}
        self._maps: dict[str, dict[Place, NDArray[np.uint8]]] = {}

    def _read(self, image: xr.Dataset, tiles: Sequence[Place]) -> dict[Place, Image]:
        image, markers = as_single_date(image)
        if missing := [band for band in self.bands if band not in markers]:
            raise InputError(f"An upscaled image lacks {missing}, which the reference has. Leave them out of that.")
        return self.split.read(image, {band: markers[band] for band in self.bands}, tiles)

    def _match(
        self, reference: Image, labels: NDArray[np.uint8], coarse: Image, align: bool, harmonise: bool
    ) -> LabelledTile:
        """The labels were drawn on the reference, so they move with it. A tile with no match stays where it is."""
        if not harmonise and (reference > BRIGHTEST_GROUND).sum() > np.isfinite(reference).sum() / 2:
            raise InputError("The reference is not in reflectance. Leave harmonise on, to match it to the cube.")
        image, shift = match_reference(reference, coarse, self.bands, align=align, harmonise=harmonise)
        if shift is not None:
            labels = ndimage.shift(labels, [-round(distance) for distance in shift], order=0, cval=UNLABELLED)
        elif align:
            image, _ = match_reference(reference, coarse, self.bands, align=False, harmonise=harmonise)
        valid = valid_pixels(image) & valid_pixels(coarse).repeat(self.scale, 0).repeat(self.scale, 1)
        return LabelledTile(np.where(valid, image, np.nan), np.where(valid, labels, UNLABELLED))

    def upscale_tiles(self, candidate: Candidate, tiles: Sequence[Place]) -> dict[Place, Image]:
        """With data only where the reference has."""
        if not isinstance(candidate, xr.Dataset):
            candidate = upscale(self.cube, candidate, target=self.target, area=self.split.area(tiles))
        images = self._read(candidate, tiles)
        if any((~valid_pixels(image) & (self.tiles[at].labels != UNLABELLED)).any() for at, image in images.items()):
            raise InputError("An upscaled image has no data under some labels. Fill it, or leave those labels out.")
        return {at: np.where(valid_pixels(self.tiles[at].image), image, np.nan) for at, image in images.items()}

    def add_run(self, name: str, candidate: Candidate) -> None:
        """Upscale the test tiles, and score them as images."""
        tiles = self.upscale_tiles(candidate, self.tested)
        image, metrics = self.split.pack(tiles, self.bands), self._metrics
        lazy = evaluate(image, self._reference, cube=self._coarse, data_range=self._white, metrics=metrics)
        scores = {str(key): float(value) for key, value in lazy[metrics].compute().items()}
        cost = {} if isinstance(candidate, xr.Dataset) else _measure_cost(candidate, self.device)
        self._runs.setdefault(name, []).append((tiles, scores | cost))

    def score_maps(self, name: str, segmenters: Sequence[Checkpoint], control: bool = False) -> xr.Dataset:
        """The scores of each of a model's runs under each segmenter. A control has the first run's maps only."""
        results = []
        for tiles, image_scores in self._runs[name][: 1 if control else None]:
            image = self.split.pack(tiles, self.bands)
            for segmenter in segmenters:
                maps = self.split.unpack(segment(image, segmenter, device=self.device).data, self.tested)
                self._maps.setdefault(name, maps)
                results.append(self._score(maps).assign({} if control else image_scores))
        return xr.concat(results, "run")

    def score_majority(self) -> xr.Dataset:
        """Of a map that is all the commonest class of the training tiles."""
        commonest = self._count_labels("train").argmax()
        maps = {at: np.full_like(self.tiles[at].labels, commonest) for at in self.tested}
        return self._score(maps).expand_dims("run")

    def _score(self, maps: Mapping[Place, NDArray[np.uint8]]) -> xr.Dataset:
        counts = sum(count_confusion(self.tiles[at].labels, found, len(self.classes)) for at, found in maps.items())
        return score_confusion(np.asarray(counts), self.classes)

    def _count_classes(self, labels: NDArray[np.uint8]) -> NDArray[np.int64]:
        return np.bincount(labels[labels != UNLABELLED], minlength=len(self.classes))

    def _count_labels(self, part: str) -> NDArray[np.int64]:
        return np.sum([self._count_classes(self.tiles[at].labels) for at in self.split.tiles(part)], 0)

    def describe(self) -> dict[str, Any]:
        pixels = {f"{part}_pixels": int(self._count_labels(part).sum()) for part in ("train", "validation", "test")}
        return {"target": self.target, "data_range": self._white, "bands": " ".join(self.bands), **pixels}

    def pick_crops(self) -> list[Crop]:
        """The windows whose labels are most varied, whatever the models made of them."""

        def variety(spot: tuple[Place, Window]) -> float:
            counts = self._count_classes(self.tiles[spot[0]].labels[spot[1]])
            return float(counts.sum() * (entropy(counts) + 0.01)) if counts.any() else 0

        spots = [(at, window) for at in self.tested for _, window in iter_blocks(self.tiles[at].labels.shape, _CROP_PX)]
        return [
            Crop(
                self.tiles[at].labels[window],
                {name: runs[0][0][at][:, *window] for name, runs in self._runs.items()},
                {name: maps[at][window] for name, maps in self._maps.items()},
            )
            for at, window in sorted(filter(variety, spots), key=variety, reverse=True)[:_CROPS]
        ]


def find_scale(cube: xr.Dataset, image: xr.Dataset) -> int:
    coarse, fine = Grid.of(cube), Grid.of(image)
    scale, corner = find_nesting(coarse, fine)
    if corner != (0, 0) or fine.shape != coarse.finer(scale).shape or scale not in (2, 4, 8):
        raise InputError(
            f"An image of {fine.shape} px does not cover the cube's {coarse.shape} px exactly, at 2, 4 or 8 times its "
            "resolution. Open it with cubesr.open_archive(..., like=cube)."
        )
    return scale


def _get_reference_day(reference: xr.Dataset, cube: xr.Dataset) -> Any:
    if "time" not in reference.coords:
        return None
    taken, times = reference["time"].values[0], cube["time"].values
    if np.abs(times - taken).min() > _MAX_GAP:
        raise InputError(
            f"The reference is of {taken.astype('M8[D]')}, and the cube has no date within {_MAX_GAP} of it. Open the "
            "cube for that time, or choose one of its days with target= (--target)."
        )
    return np.clip(taken, times.min(), times.max())


def _measure_cost(model: Model, device: str | None) -> dict[str, float]:
    """As in the paper's Table 4: the network alone, on one patch of 64 px, or that share of its own patch."""
    network, side = model.load(), model.patch_px or _PATCH_PX
    patch = np.random.default_rng(0).random((model.spec.revisits, len(model.spec.bands), side, side), np.float32)
    runner, seconds = get_runner(model, device, "auto"), []
    for _ in range(7):
        start = time.perf_counter()
        list(runner.map([lambda: patch], False))
        seconds.append(time.perf_counter() - start)
    milliseconds = 1000 * float(np.median(seconds[2:])) * (_PATCH_PX / side) ** 2
    return {"parameters": sum(parameter.numel() for parameter in network.parameters()), "patch_ms": milliseconds}
