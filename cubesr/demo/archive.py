"""The made-up town as an aerial survey would deliver it: a sharp 8-bit image, and a map of its land cover."""

from pathlib import Path

import numpy as np
import rasterio
from numpy.typing import NDArray

from cubesr.demo.catalog import Pass
from cubesr.demo.town import SEED, SYNTHETIC, TARGET, draw_town, label_town
from cubesr.sensors import BANDS


def make_archive(folder: str | Path) -> tuple[Path, Path]:
    """Write the town of ``make_catalog`` at 2.5 m, and return the paths of the image and of its labels.

    The labels number ``cubesr.landcover.CLASSES`` from 0.
    """
    image = write_photo(Path(folder) / "sharp", TARGET, draw_town(np.random.default_rng(SEED)))
    return image, _write(Path(folder) / "labels.tif", label_town(np.random.default_rng(SEED))[None], ["class"])


def write_photo(folder: Path, day: str, ground: NDArray[np.float32], gamma: float = 0.6) -> Path:
    return _write(folder / f"town_{day}.tif", (255 * (ground / 0.45).clip(0.001, 1) ** gamma).round(), BANDS)


def _write(path: Path, values: NDArray[np.number], names: tuple[str, ...] | list[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    grid = {"crs": Pass.crs, "transform": rasterio.Affine(2.5, 0, Pass.corner[0], 0, -2.5, Pass.corner[1])}
    with rasterio.open(
        path, "w", "GTiff", *values.shape[::-1], dtype="uint8", photometric="minisblack", **grid
    ) as file:
        file.descriptions = tuple(names)
        file.update_tags(comment=SYNTHETIC)
        file.write(values.astype(np.uint8))
    return path
