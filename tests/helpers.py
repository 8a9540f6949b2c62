"""Made-up ground, cubes and STAC items."""

from contextlib import contextmanager

import dask
import numpy as np
import pandas as pd
import rasterio
import rioxarray  # noqa: F401
import xarray as xr
from affine import Affine
from scipy import ndimage

from cubesr.demo.catalog import Pass, write_item

BANDS = ["red", "green", "blue", "nir"]
TARGET = "2023-06-15"
CLEAR, CLOUD, SNOW = 4, 9, 11


def texture(height, width, seed=0):
    """Reflectance (band, y, x) with detail at the scale of a few pixels."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(5, height, width)), (0, 1, 1), mode="wrap")
    return (np.reshape([0.15, 0.16, 0.14, 0.3], (4, 1, 1)) + 0.08 * noise[4] + 0.02 * noise[:4]).astype("float32")


def revisits(count, height, width, seed=0):
    """The same ground on several dates, each with noise of its own."""
    noise = np.random.default_rng(seed).normal(0, 0.001, (count, 4, height, width))
    return (texture(height, width, seed) + noise).astype("float32")


def as_cube(frames, days=None, scl=None):
    """Frames (time, band, y, x), ``days`` from the target: by default 0, 5, 10 and so on."""
    count, _, height, width = frames.shape
    days = 5 * np.arange(count) if days is None else days
    cube = xr.Dataset(
        {band: (("time", "y", "x"), frames[:, index]) for index, band in enumerate(BANDS)},
        {
            "time": pd.Timestamp(f"{TARGET}T10:30") + pd.to_timedelta(days, "D"),
            "y": 5_000_000 - 5.0 - 10 * np.arange(height),
            "x": 400_000 + 5.0 + 10 * np.arange(width),
        },
    )
    if scl is not None:
        cube["scl"] = ("time", "y", "x"), scl
    return cube.rio.write_crs(32631)


def clear_scl(frames):
    return np.full(frames[:, 0].shape, CLEAR, "uint8")


def cover(frames, scl, index):
    """Put a cloud over ``index`` of (time, y, x)."""
    scl[index] = CLOUD
    frames.swapaxes(0, 1)[:, *index] = 0.7


def pixels(result):
    """The bands as one array, band first."""
    return result[BANDS].to_dataarray().values


def item(folder, name, reflectance, *, day=0, scl=CLEAR, **options):
    """A STAC item with its COGs. ``scl`` is one class, an array at 20 m, or None."""
    if np.isscalar(scl):
        scl = np.where(np.isnan(reflectance[0, ::2, ::2]), 0, scl)
    time = pd.Timestamp(f"{TARGET}T10:30Z") + pd.Timedelta(days=day)
    return write_item(folder, Pass(name, time, reflectance, scl, **options))


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_raster(path, values, pixel, corner=(400_000, 5_000_000), crs=32631, colours=None, names=None):
    """A GeoTIFF of (band, y, x), by default at the corner of ``as_cube``'s grid."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = values.shape
    transform = Affine(pixel, 0, corner[0], 0, -pixel, corner[1])
    profile = {"crs": crs and f"EPSG:{crs}", "transform": transform, "photometric": "RGB" if colours else "MINISBLACK"}
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=values.dtype, **profile) as file:
        if colours:
            file.colorinterp = colours
        if names:
            file.descriptions = names
        file.write(values)
    return path


@contextmanager
def no_computing():
    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    with dask.config.set(scheduler=refuse):
        yield
