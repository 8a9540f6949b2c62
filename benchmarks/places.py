"""Labelled aerial imagery as one cube of simulated revisits, its 2.5 m reference, labels, and a split by place.

Places lie side by side on one canvas, in a strip for each part. Pixels of 1.2 m are averaged in twos and called 2.5 m.
"""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
import shapely
import torch
import xarray as xr
from affine import Affine
from contenders import TARGET
from odc.geo import Geometry
from rasterio.crs import CRS
from scipy.cluster.hierarchy import fclusterdata

from cubesr import landcover
from cubesr.core.grid import Grid
from cubesr.core.nodata import valid_pixels
from cubesr.imaging.inpaint import inpaint
from cubesr.sensors import RGBN
from cubesr.training.simulator.change import change_atmosphere
from cubesr.training.simulator.sensor import Acquisition, observe

CLASSES = {
    "ohio": ["grass and crop", "building", "road", "bare", "forest", "water"],
    "dubai": ["building", "unpaved", "road", "vegetation", "water"],
}
PARTS = {"train": 0.5, "validation": 0.2, "test": 0.3}
_DUBAI_SCENES = {"train": (5, 7, 8), "validation": (1, 3), "test": (2, 4, 6)}
_STRIP_PX, _GAP_PX = 256, 32


class Place(NamedTuple):
    image: np.ndarray  # (band, y, x) display values at 2.5 m, NaN for none
    labels: np.ndarray


def _read(path: Path) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
        return file.read()


def _halved(image: np.ndarray, labels: np.ndarray) -> Place:
    height, width = (size // 8 * 4 for size in image.shape[1:])
    step = 2 * labels.shape[-1] // image.shape[-1]
    halved = image[:, : 2 * height, : 2 * width].reshape(-1, height, 2, width, 2).mean((2, 4), np.float32)
    return Place(halved, labels[0, step // 2 :: step, step // 2 :: step][:height, :width])


def dubai(folder: Path) -> dict[str, list[Place]]:
    def whole(scene: int, suffix: str) -> np.ndarray:
        pieces = [_read(folder / f"{scene}_{piece}{suffix}") for piece in range(1, 10)]
        height, width = np.min([piece.shape[1:] for piece in pieces], 0)
        return np.block([[piece[:, :height, :width] for piece in pieces[row : row + 3]] for row in (0, 3, 6)])

    return {p: [_halved(whole(n, ".jpg"), whole(n, "_labels.png")) for n in some] for p, some in _DUBAI_SCENES.items()}


def ohio(folder: Path) -> dict[str, list[Place]]:
    """Tiles within 1 km of each other are one place. The split is the one that shares out the classes most evenly."""
    paths, corners = sorted(folder.glob("*[0-9].tif")), []
    for path in paths:
        with rasterio.open(path) as file:
            corners.append([-file.bounds.top / 153.6, file.bounds.left / 153.6])
    cells = np.round(corners - np.min(corners, 0)).astype(int)
    groups, places = fclusterdata(cells, 1000 / 153.6, "distance"), []
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        at = 64 * (cells[members] - cells[members].min(0))
        place = Place(np.full((4, *at.max(0) + 64), np.nan, np.float32), np.full(at.max(0) + 64, 255, np.uint8))
        for member, (y, x) in zip(members, at, strict=True):
            tile = _halved(_read(paths[member]), _read(paths[member].with_stem(paths[member].stem + "_labels")))
            place.image[:, y : y + 64, x : x + 64], place.labels[y : y + 64, x : x + 64] = tile
        places.append(place)
    counts = np.array([np.bincount(place.labels.ravel(), minlength=256)[:6] for place in places])
    draws = np.random.default_rng(0).integers(3, size=(50_000, len(places)))
    shares = np.stack([(draws == part) @ (counts / counts.sum(0)) for part in range(3)], 1)
    best = draws[np.abs(shares - np.array([*PARTS.values()])[:, None]).max((1, 2)).argmin()]
    return {part: [places[n] for n in np.flatnonzero(best == number)] for number, part in enumerate(PARTS)}


def _reflectance(display: np.ndarray) -> np.ndarray:
    """Where there is no nir, the upscalers get one made from greenness, which is not scored."""
    if len(display) == 3:
        red, green, blue = display
        display = np.concatenate([display, [np.clip(50 + 0.6 * green + 2 * green - red - blue, 0, 255)]])
    return 0.02 + 0.4 * (display / 255) ** 2


def _revisits(truth: np.ndarray, shifts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Of a place and its gap, into which the ground is mirrored."""
    height, width = np.add(truth.shape[1:], 2 * _GAP_PX)
    padding = [(0, 0), *((_GAP_PX, max(height, width) - size - _GAP_PX) for size in truth.shape[1:])]
    ground = torch.from_numpy(np.pad(inpaint(truth, valid_pixels(truth)), padding, "symmetric"))
    frames = [observe(ground, Acquisition(), rng)]
    frames += [
        change_atmosphere(observe(ground, Acquisition(shift_px=tuple(shift)), rng), 0.7, rng) for shift in shifts
    ]
    return torch.stack(frames).numpy()[..., : height // 4, : width // 4]


class Study(NamedTuple):
    comparison: dict[str, object]  # the arguments of ``landcover.compare``
    archive: xr.Dataset  # the training places alone, in four bands, for ``cubesr.train``


def study(imagery: Path, name: str) -> Study:
    parts = {"ohio": ohio, "dubai": dubai}[name](imagery / "landcover" / name)
    width = max(1024, *(place.labels.shape[1] + 2 * _GAP_PX for places in parts.values() for place in places))
    spots, rows, top = [], {}, 0
    for part, places in parts.items():
        first, left, bottom = top, 0, top
        for place in sorted(places, key=lambda place: -len(place.labels)):
            height, breadth = np.add(place.labels.shape, 2 * _GAP_PX)
            top, left = (top, left) if left + breadth <= width else (bottom, 0)
            spots.append(
                (place, np.s_[top + _GAP_PX : top + height - _GAP_PX], np.s_[left + _GAP_PX : left + breadth - _GAP_PX])
            )
            left, bottom = left + breadth, max(bottom, top + height)
        top = bottom + -bottom % _STRIP_PX
        rows[part] = first, top
    truth, labels = np.full((4, top, width), np.nan, np.float32), np.full((top, width), 255, np.uint8)
    frames, rng = np.full((8, 4, top // 4, width // 4), np.nan, np.float32), np.random.default_rng(0)
    shifts = rng.normal(0, 0.3, (7, 2))
    for place, ys, xs in spots:
        truth[:, ys, xs], labels[ys, xs] = _reflectance(place.image), place.labels
        coarse = (slice((span.start - _GAP_PX) // 4, (span.stop + _GAP_PX) // 4) for span in (ys, xs))
        frames[..., *coarse] = _revisits(truth[:, ys, xs], shifts, rng)

    fine = Grid((top, width), Affine(2.5, 0, 400_000, 0, -2.5, 5_000_000), CRS.from_epsg(32631))
    times = np.datetime64(TARGET, "ns") + np.timedelta64(5, "D") * np.arange(8)
    cube = xr.Dataset({band: (("time", "y", "x"), frames[:, n]) for n, band in enumerate(RGBN)}, {"time": times})
    sharp = fine.label(xr.Dataset({band: (("y", "x"), truth[n]) for n, band in enumerate(RGBN)}))
    reference = sharp[list(RGBN[: len(spots[0][0].image)])]
    strips = {
        part: Geometry(shapely.box(*fine.transform * (0, last), *fine.transform * (width, first)), "EPSG:32631")
        for part, (first, last) in rows.items()
    }
    raster = fine.label(xr.Dataset({"labels": (("y", "x"), labels)}))["labels"]
    comparison = {
        "cube": fine.coarser(4).label(cube),
        "reference": reference,
        "labels": landcover.open_labels(raster, like=reference, classes=CLASSES[name]),
        "target": TARGET,
        "validation": strips["validation"],
        "test": strips["test"],
    }
    return Study(comparison, sharp.isel(y=slice(*rows["train"])).expand_dims(time=times[:1]))
