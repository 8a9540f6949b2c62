"""A synthetic town, and passes of a simulated Sentinel-2 over it."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import ndimage

from cubesr.demo.catalog import Pass
from cubesr.imaging.psf import blur_bands
from cubesr.sensors import BANDS_20M, SENTINEL2
from cubesr.training.simulator.sensor import Acquisition, observe

SYNTHETIC = "Synthetic data made by cubesr. It shows no real place."
TARGET = "2023-06-15"
SEED = 4
_SIDE = 512  # pixels of 2.5 m
_BLOCK = (40, 64)
# Red, green, blue and nir.
_GRASS, _TREE, _WATER = (0.05, 0.09, 0.04, 0.36), (0.025, 0.05, 0.025, 0.28), (0.025, 0.045, 0.05, 0.015)
_ROAD, _SOIL, _CLOUD = (0.13, 0.13, 0.13, 0.16), (0.19, 0.15, 0.10, 0.27), (0.7, 0.7, 0.72, 0.72)
_ROOFS = ((0.26, 0.12, 0.08, 0.28), (0.33, 0.33, 0.32, 0.36), (0.2, 0.2, 0.22, 0.24), (0.22, 0.15, 0.11, 0.26))
# Each of the 20 m bands as a mix of red, green, blue and nir, and the share of it that wet ground absorbs.
_MIXES_20M = (
    (0.5, 0.35, 0, 0.16),
    (0.2, 0.1, 0, 0.7),
    (0.1, 0, 0, 0.9),
    (0, 0, 0, 1.02),
    (1.1, 0, -0.45, 0.45),
    (1.1, 0, -0.3, 0.15),
)
_WET_20M, _CLOUD_20M = (0, 0, 0, 0, 0.35, 0.5), (0.71, 0.72, 0.72, 0.72, 0.5, 0.4)
# Cloud cover, by days from the target.
_CLOUD_COVER = {-25: 0.0, -20: 0.3, -15: 0.0, -10: 0.85, -5: 0.1, 0: 0.04, 5: 0.0, 10: 0.4, 15: 0.0, 20: 0.0}

# Landsat's pixel, and how far north and west of the town its grid starts, in pixels of 2.5 m.
_LANDSAT_PX, LANDSAT_MARGIN_PX = 12, 6
_QA_CLEAR, _QA_CLOUD = 21824, 22280
# Red, green, blue and nir: Landsat's bands and atmospheric correction are not Sentinel-2's.
_LANDSAT_GAIN, _LANDSAT_BIAS = (0.95, 0.97, 0.92, 1.05), (-0.003, -0.002, -0.006, 0.005)


def _draw_noise(rng: np.random.Generator, side: int, sigma: float) -> NDArray[np.float64]:
    field = ndimage.gaussian_filter(rng.normal(size=(side, side)), sigma)
    return field / field.std()


def _draw_block(rng: np.random.Generator, built_up: bool) -> NDArray[np.float64]:
    """One field, park, warehouse or street of houses, as (y, x, band)."""
    height, width = _BLOCK
    block = np.tile(_GRASS, (height, width, 1))
    if not built_up:
        return block + rng.random() ** 2 * (np.array(_SOIL) - block)
    kind = rng.random()
    if kind < 0.15:
        block[:] = _ROAD
        block[10:32, 10 : rng.integers(30, 58)] = _ROOFS[1]
    elif kind < 0.88:
        for top in (7, 28):
            for left in range(6, width - 8, 11):
                block[top : top + rng.integers(6, 10), left : left + rng.integers(5, 8)] = _ROOFS[rng.integers(4)]
    block[:4], block[:, :4] = _ROAD, _ROAD
    return block


def _draw_surfaces(rng: np.random.Generator) -> NDArray[np.float64]:
    """The reflectance of each surface, without texture, as (y, x, band)."""
    rows = [
        np.hstack([_draw_block(rng, np.hypot(row - 8.5, 1.6 * (column - 5)) < 6.5) for column in range(11)])
        for row in range(18)
    ]
    town = ndimage.rotate(np.vstack(rows), 17, reshape=False, order=1)[100 : 100 + _SIDE, 100 : 100 + _SIDE]
    red, _, _, nir = np.moveaxis(town, -1, 0)
    town[(nir > 4 * red) & (_draw_noise(rng, _SIDE, 2) + 0.6 * _draw_noise(rng, _SIDE, 25) > 1.2)] = _TREE
    y, x = np.mgrid[:_SIDE, :_SIDE]
    town[np.abs(y - 440 + 0.15 * x - 22 * np.sin(x / 55)) < 9] = _WATER
    return town


def draw_town(rng: np.random.Generator) -> NDArray[np.float32]:
    """Reflectance (band, y, x) at 2.5 m."""
    return (
        (_draw_surfaces(rng) * (1 + 0.04 * _draw_noise(rng, _SIDE, 1))[..., None]).transpose(2, 0, 1).astype(np.float32)
    )


def draw_usual_town() -> tuple[NDArray[np.float32], np.random.Generator]:
    """The town of ``SEED``, and the generator as drawing it leaves it."""
    return deepcopy(_draw_usual_town())


@cache
def _draw_usual_town() -> tuple[NDArray[np.float32], np.random.Generator]:
    return draw_town(rng := np.random.default_rng(SEED)), rng


def draw_year(year: int) -> NDArray[np.float32]:
    """``draw_town`` in another year. A depot is built in 2020, and a works stands from 2013 to 2021."""
    town, _ = draw_usual_town()
    for (y, x), roof, stands in [((24, 40), _ROOFS[1], year >= 2020), ((20, 420), _ROOFS[0], 2013 <= year < 2022)]:
        if stands:
            town[:, y : y + 44, x : x + 68] = np.reshape(_ROAD, (4, 1, 1))
            for left in range(x + 6, x + 62, 20):
                town[:, y + 6 : y + 38, left : left + 16] = np.reshape(roof, (4, 1, 1))
    return town


def draw_20m_bands(ground: NDArray[np.float32]) -> NDArray[np.float32]:
    """The bands of ``BANDS_20M`` at 2.5 m, with a disc of wet ground south-east of the centre that only SWIR sees."""
    y, x = np.ogrid[: ground.shape[1], : ground.shape[2]]
    is_wet = np.hypot(y - y.size / 2 - 56, x - x.size / 2 - 56) < 28
    bands = np.tensordot(np.array(_MIXES_20M, np.float32), ground, 1)
    bands[:, is_wet] *= 1 - np.array(_WET_20M, np.float32)[:, None]
    return bands


def label_town(rng: np.random.Generator) -> NDArray[np.uint8]:
    """The land cover of ``draw_town``, numbered as the Sen4X paper's classes are: each pixel's nearest surface."""
    colours = np.array([*_ROOFS, _ROAD, _WATER, _TREE, _GRASS, np.add(_GRASS, _SOIL) / 2, _SOIL])
    nearest = np.square(_draw_surfaces(rng)[:, :, None] - colours).sum(-1).argmin(-1)
    return np.maximum(nearest - len(_ROOFS) + 1, 0).astype(np.uint8)


def observe_town() -> Iterator[Pass]:
    town, rng = draw_usual_town()
    return simulate_passes(TARGET, town, _CLOUD_COVER, rng, ten_bands=True)


def simulate_passes(
    day: str,
    ground: NDArray[np.float32],
    cloud_cover: Mapping[int, float],
    rng: np.random.Generator,
    *,
    ten_bands: bool = False,
) -> Iterator[Pass]:
    """One pass over ``ground`` for each entry of ``cloud_cover``, whose keys are days from ``day``."""
    town, blurred = torch.from_numpy(ground), None
    if ten_bands:
        sigmas = [8 * SENTINEL2.psf_sigma_px[role] for role in BANDS_20M]
        blurred = blur_bands(torch.from_numpy(draw_20m_bands(ground)), sigmas).numpy()
    for number, (days, cloudy) in enumerate(cloud_cover.items()):
        dy, dx = rng.normal(0, 0.3, 2) if days else (0, 0)
        gain = rng.normal(1, 0.03)
        image = observe(town * gain, Acquisition(shift_px=(dy, dx)), rng).numpy()
        coarse = None if blurred is None else gain * _sample_20m(blurred, dy, dx, np.random.default_rng(number))
        red, _, _, nir = image
        scl = np.where(nir < 0.05, 6, np.where(nir > 3 * red, 4, 5))  # water, vegetation or bare soil
        if cloudy:
            depth = _draw_noise(rng, len(scl), 9)
            opacity = np.clip(3 * (depth - np.quantile(depth, 1 - cloudy)), 0, 1)
            shade = ndimage.shift(opacity, (-6, -4), order=0)
            image = _add_clouds(image, _CLOUD, opacity, shade)
            coarse = None if coarse is None else _add_clouds(coarse, _CLOUD_20M, opacity[::2, ::2], shade[::2, ::2])
            scl[ndimage.maximum_filter(shade, 3) > 0] = 3
            scl[ndimage.maximum_filter(opacity, 3) > 0] = 9
        time = pd.Timestamp(f"{day}T10:30Z") + pd.Timedelta(days=days)
        baseline = "05.09" if number % 2 else "03.01"
        yield Pass(f"synthetic-{time:%Y%m%d}", time, image, scl[::2, ::2], baseline, reflectance_20m=coarse)


def _sample_20m(blurred: NDArray[np.float32], dy: float, dx: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """Noisy pixels of 20 m, from blurred bands at 2.5 m and a shift in pixels of 10 m."""
    centres = np.mgrid[4 : blurred.shape[1] : 8, 4 : blurred.shape[2] : 8] - 0.5 + 4 * np.reshape((dy, dx), (2, 1, 1))
    image = np.stack([ndimage.map_coordinates(band, centres, order=1, mode="nearest") for band in blurred])
    return image + rng.normal(0, 0.0005, image.shape)


def _add_clouds(image: NDArray[Any], colour: Sequence[float], opacity: NDArray[Any], shade: NDArray[Any]) -> Any:
    return image * (1 - 0.65 * shade) * (1 - opacity) + np.reshape(colour, (-1, 1, 1)) * opacity


def simulate_landsat(
    ground: NDArray[np.float32], rng: np.random.Generator, *, cloudy: float, striped: bool
) -> tuple[NDArray[np.float64], NDArray[np.int_]]:
    """The reflectance and the QA_PIXEL of one pass. ``striped`` leaves the gaps of Landsat 7."""
    side = -(-(_SIDE + LANDSAT_MARGIN_PX) // _LANDSAT_PX)
    margins = LANDSAT_MARGIN_PX, side * _LANDSAT_PX - _SIDE - LANDSAT_MARGIN_PX
    blurred = ndimage.gaussian_filter(np.pad(ground, [(0, 0), margins, margins], "edge"), _LANDSAT_PX / 3, axes=(1, 2))
    image = blurred.reshape(-1, side, _LANDSAT_PX, side, _LANDSAT_PX)
    image = image.mean((2, 4)) * np.reshape(_LANDSAT_GAIN, (4, 1, 1)) + np.reshape(_LANDSAT_BIAS, (4, 1, 1))
    image += rng.normal(0, 0.001, image.shape)
    depth = _draw_noise(rng, side, 3)
    is_cloud = depth > np.quantile(depth, 1 - cloudy)
    image[:, is_cloud] = np.reshape(_CLOUD, (4, 1))
    if striped:
        y, x = np.mgrid[:side, :side]
        image[:, (y + x // 7 + rng.integers(32)) % 32 < 5] = np.nan
    return image, np.where(is_cloud, _QA_CLOUD, _QA_CLEAR)
