"""Sentinel-2's own pixels, and what exporters make of them, by GDAL."""

from functools import cache

import numpy as np
import pyproj
import rasterio
from affine import Affine
from helpers import BANDS, as_cube
from rasterio.crs import CRS
from rasterio.warp import Resampling, calculate_default_transform, reproject
from scipy import ndimage

from cubesr.core.grid import Grid

DEGREE = 8.983152841195215e-05  # Earth Engine's 10 m
MUNICH = 11.55, 48.1, 32632  # 33 km from the next zone


@cache
def observe(height=96, width=96, dates=2):
    """(date, band, y, x) in whole steps of Level-2A, with about its spectrum."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(5, height, width))
    ground = sum(ndimage.gaussian_filter(noise, (0, sigma, sigma)) * sigma for sigma in (0.7, 1.5, 3))
    frames = np.reshape([0.12, 0.13, 0.11, 0.3], (4, 1, 1)) + 0.02 * ground[4] + 0.005 * ground[:4]
    return quantise(frames + rng.normal(0, 0.0005, (dates, 4, height, width)))


def quantise(frames):
    return (np.round(frames * 10_000) / 10_000).astype("float32")


def native_grid(place=MUNICH, shape=(96, 96)):
    longitude, latitude, epsg = place
    x, y = np.round(pyproj.Transformer.from_crs(4326, epsg, always_xy=True).transform(longitude, latitude), -1)
    return Grid(shape, Affine(10, 0, x, 0, -10, y), CRS.from_epsg(epsg))


def export_grid(native, epsg, resolution, offset=(0.37, 0.41)):
    bounds = rasterio.transform.array_bounds(*native.shape, native.transform)
    transform, width, height = calculate_default_transform(
        native.crs, f"EPSG:{epsg}", *native.shape[::-1], *bounds, resolution=resolution
    )
    return Grid((height, width), transform * Affine.translation(*offset), CRS.from_epsg(epsg))


def warp(images, source, target, kernel="nearest"):
    """(..., y, x), with NaN beyond the source."""
    planes = images.reshape(-1, *source.shape)
    warped = np.full((len(planes), *target.shape), np.nan, "float32")
    grids = {"src_crs": source.crs, "dst_crs": target.crs, "dst_transform": target.transform}
    options = {"resampling": Resampling[kernel], "XSCALE": 1, "YSCALE": 1}
    reproject(planes, warped, source.transform, src_nodata=np.nan, dst_nodata=np.nan, **grids, **options)
    return warped.reshape(*images.shape[:-2], *target.shape)


def label(frames, grid):
    return grid.label(as_cube(frames).drop_vars("spatial_ref"))


def measure_error(result, expected, margin=32):
    """The root mean square difference of two results on the grid of ``expected``, over its standard deviation."""
    truth = expected[BANDS].to_dataarray().values
    found = warp(result[BANDS].to_dataarray().values, Grid.of(result), Grid.of(expected), "lanczos")
    return np.sqrt(np.mean((found - truth)[:, margin:-margin, margin:-margin] ** 2)) / truth[0].std()
