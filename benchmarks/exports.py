"""What is left of the gain after an exporter's warp: python benchmarks/exports.py IMAGERY [--model MODEL ...]

Eight simulated revisits of held-out imagery are warped by GDAL, rounded as Level-2A is, and upscaled in memory.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from affine import Affine
from contenders import TARGET, bicubic
from quality import read, simulate
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.warp import calculate_default_transform

import cubesr
from cubesr.core.grid import Grid
from cubesr.sensors import RGBN

DEGREE = 8.983152841195215e-05  # Earth Engine's 10 m
SIDE = 160
MUNICH, NAIROBI, TROMSO = (32632, 690_000, 5_330_000), (32737, 256_000, 9_857_000), (32634, 420_000, 7_730_000)
EXPORTS = {
    "degrees, nearest": (MUNICH, 4326, DEGREE, "nearest"),
    "degrees, nearest, 1°S": (NAIROBI, 4326, DEGREE, "nearest"),
    "degrees, nearest, 70°N": (TROMSO, 4326, DEGREE, "nearest"),
    "Web Mercator, nearest": (MUNICH, 3857, 10, "nearest"),
    "next zone, nearest": (MUNICH, 32633, 10, "nearest"),
    "own zone, off the grid, nearest": (MUNICH, 32632, 10, "nearest"),
    "own zone, 12 m, nearest": (MUNICH, 32632, 12, "nearest"),
    "degrees, bilinear": (MUNICH, 4326, DEGREE, "bilinear"),
    "degrees, cubic": (MUNICH, 4326, DEGREE, "cubic"),
}


def label(frames: np.ndarray, place: tuple[int, int, int]) -> xr.Dataset:
    epsg, left, top = place
    times = np.datetime64(TARGET, "ns") + np.timedelta64(5, "D") * np.arange(len(frames))
    bands = {band: (("time", "y", "x"), frames[:, number], {"_FillValue": np.nan}) for number, band in enumerate(RGBN)}
    return Grid((SIDE, SIDE), Affine(10, 0, left, 0, -10, top), CRS.from_epsg(epsg)).label(
        xr.Dataset(bands, {"time": times})
    )


def export(cube: xr.Dataset, epsg: int, resolution: float, kernel: str) -> xr.Dataset:
    crs = CRS.from_epsg(epsg)
    grid, width, height = calculate_default_transform(
        cube.rio.crs, crs, SIDE, SIDE, *cube.rio.bounds(), resolution=resolution
    )
    grid *= Affine.translation(0.31, 0.42)
    return cube.rio.reproject(crs, shape=(height, width), transform=grid, resampling=Resampling[kernel]).round(4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path)
    parser.add_argument("--model", nargs="+", default=["sen4x", "sen4x-lite"])
    args = parser.parse_args()
    tiles = read(sorted(args.imagery.glob("aerial/test/california/*.tif"))[:100])
    mosaic = (0.02 + 0.4 * (tiles / 255) ** 2).reshape(10, 10, 4, 64, 2, 64, 2).mean((4, 6))
    frames, truth = simulate([mosaic.transpose(2, 0, 3, 1, 4).reshape(4, 4 * SIDE, 4 * SIDE)] * 8)

    def measure_gain(cube: xr.Dataset, native: xr.Dataset, model: str, way: str) -> float:
        """At the ground's true position."""
        fine, grid = (
            cubesr.upscale(cube, model, target=TARGET, export_resampling=way)[list(RGBN)],
            Grid.of(native).finer(4),
        )
        found = fine.rio.reproject(grid.crs, shape=grid.shape, transform=grid.transform, resampling=Resampling.lanczos)
        base, error = (
            np.square(image - truth)[:, 48:-48, 48:-48].mean()
            for image in (bicubic(frames), found.to_dataarray().values)
        )
        return float(10 * np.log10(base / error))

    cubes = {"not warped": (label(frames, MUNICH),) * 2}
    cubes |= {name: (export(native := label(frames, place), *how), native) for name, (place, *how) in EXPORTS.items()}
    gains = {
        (model, title): {name: measure_gain(*pair, model, way) for name, pair in cubes.items()}
        for model in args.model
        for title, way in (("as given", "none"), ("restored", "auto"))
    }
    print("dB of PSNR over bicubic", pd.DataFrame(gains).round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
