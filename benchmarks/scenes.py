"""Synthetic input: the demo's town and clouds, repeated in space and time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
from affine import Affine
from scipy import ndimage

from cubesr.demo.catalog import Pass, write_catalog
from cubesr.demo.town import TARGET, draw_town, observe_town

town = cache(lambda: list(observe_town()))


def passes(side: int, dates: int, *, days_apart: float = 5, overcast: float = 0) -> Iterator[Pass]:
    """Around the target. Half the dates have some cloud, and a share ``overcast`` more are 95% covered."""
    repeats = side // 128 + 1
    for number, step in enumerate(range(-(dates // 2), dates - dates // 2)):
        scene, rng = town()[(step + 5) % len(town())], np.random.default_rng(number)
        covered = overcast and step % round(1 / (1 - overcast)) != 7
        scene = town()[0] if overcast else scene
        image = np.tile(scene.reflectance, (1, repeats, repeats))[:, :side, :side]
        image = image + 0.001 * rng.standard_normal(image.shape, np.float32)
        scl = np.tile(scene.scl, (repeats, repeats))[: side // 2, : side // 2]
        if covered:
            depth = ndimage.zoom(rng.normal(size=(side // 64 + 1,) * 2), 32, order=1)[: side // 2, : side // 2]
            cloud = depth > np.quantile(depth, 0.05)
            scl, image = np.where(cloud, 9, scl), np.where(cloud.repeat(2, 0).repeat(2, 1), image + 0.6, image)
        when = pd.Timestamp(TARGET, tz="UTC") + pd.Timedelta(days=days_apart * step, hours=10)
        yield replace(scene, id=f"pass-{number}", time=when, reflectance=image, scl=scl)


def clear_frames(side: int) -> np.ndarray:
    """Eight clear revisits, as (revisit, band, y, x)."""
    return np.stack([scene.reflectance for scene in passes(side, 20) if np.isin(scene.scl, (4, 5, 6)).all()][:8])


def catalog(folder: Path, side: int, dates: int, **options: float) -> Path:
    """COGs and their STAC catalog, written once for each folder."""
    folder = folder / "-".join(map(str, [side, dates, *options.values()]))
    if not (folder / "catalog.json").exists():
        write_catalog(folder, passes(side, dates, **options), description="synthetic")
    return folder / "catalog.json"


def yearly(folder: Path, side: int) -> Path:
    """8-bit images, ``side`` px at 4 m of 2016 to 2018 in coarse/, and at 0.5 m of 2016 and 2018 in sharp/."""
    folder, repeats = folder / f"years-{side}", side // 64 + 1
    for year in [] if (folder / "coarse/2018.tif").exists() else [2016, 2017, 2018]:
        rng = np.random.default_rng(year)
        sharp = np.roll(draw_town(np.random.default_rng(4)), rng.integers(-2, 3, 2), (1, 2))
        sharp = 500 * sharp + rng.normal(0, 3, sharp.shape)
        for kind, scale in [("sharp", 8), ("coarse", 1)][year % 2 :]:
            image = sharp.reshape(4, 64 * scale, -1, 64 * scale, 8 // scale).mean((2, 4)).clip(1, 255).astype("uint8")
            image = np.tile(image, (1, repeats, repeats))[:, : scale * side, : scale * side]
            (folder / kind).mkdir(parents=True, exist_ok=True)
            grid = {"crs": "EPSG:32631", "transform": Affine(4 / scale, 0, 400_000, 0, -4 / scale, 5_000_000)}
            options = {"dtype": "uint8", "tiled": True, "photometric": "minisblack"} | grid
            with rasterio.open(folder / kind / f"{year}.tif", "w", "GTiff", *image.shape[::-1], **options) as file:
                file.write(image)
    return folder
