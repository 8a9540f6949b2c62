"""The sites of years/california as one cube and one archive, and scores against 2020."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
import xarray as xr
from affine import Affine
from rasterio.crs import CRS
from skimage.metrics import structural_similarity

from cubesr.core.grid import Grid
from cubesr.sensors import RGBN

YEARS, SITE_PX, PIXEL_M = (2016, 2018, 2020), 256, 0.6


def sites(imagery):
    """By name, (year, band, y, x) from 0 to 1."""

    def read(path):
        with warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
            return file.read(out_dtype="float32") / 255

    return {
        path.stem.replace("_2016", ""): np.stack([read(str(path).replace("_2016_", f"_{year}_")) for year in YEARS])
        for path in sorted(Path(imagery).glob("years/california/*_2016_*.tif"))
    }


def as_cube(images, years, pixel_m=PIXEL_M):
    variables = {band: (("time", "y", "x"), images[:, index]) for index, band in enumerate(RGBN[: images.shape[1]])}
    grid = Grid(images.shape[2:], Affine(pixel_m, 0, 400_000, 0, -pixel_m, 3_800_000), CRS.from_epsg(32611))
    return grid.label(xr.Dataset(variables, {"time": pd.to_datetime([f"{year}-07-01" for year in years])}))


def coarse_cube(images, years, scale):
    means = images.reshape(*images.shape[:2], -1, scale, images.shape[3] // scale, scale).mean((3, 5))
    return as_cube(means, years, scale * PIXEL_M)


def values(result):
    return result[[band for band in RGBN if band in result]].to_dataarray().values


def mosaic(images, across):
    """Sites side by side, with no data after the last."""
    padded = [*images, *[np.full_like(images[0], np.nan)] * (-len(images) % across)]
    return np.block([padded[start : start + across] for start in range(0, len(padded), across)])


def psnr(output, truth):
    return -10 * np.log10(np.mean((output - truth) ** 2))


def scores(output, truth):
    """SSIM, PSNR and MSE."""
    ssim = structural_similarity(output, truth, data_range=1, channel_axis=0)
    return ssim, psnr(output, truth), np.mean((output - truth) ** 2)
