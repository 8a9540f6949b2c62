"""The whole job on a made-up town, with no network or account."""

from pathlib import Path

import numpy as np
import xarray as xr
from affine import Affine
from odc.geo.geobox import GeoBox
from odc.geo.xr import xr_coords

from cubesr.demo.archive import make_archive
from cubesr.demo.catalog import Pass, write_catalog
from cubesr.demo.town import SEED, SYNTHETIC, TARGET, draw_town, observe_around, observe_town
from cubesr.demo.years import make_years
from cubesr.errors import OutputExistsError
from cubesr.inference.upscale import upscale
from cubesr.io.readers.sentinel2 import open_sentinel2
from cubesr.io.writers.zarr import to_zarr
from cubesr.plot.images import compare
from cubesr.sensors import RGBN

__all__ = ["TARGET", "make_archive", "make_catalog", "make_cube", "make_years", "run"]


def make_cube() -> xr.Dataset:
    """Make a small Sentinel-2 cube of the town's centre, in memory.

    Returns
    -------
    xarray.Dataset
        ``red``, ``green``, ``blue`` and ``nir`` in reflectance, and ``scl``, as (time, y, x): six dates of 64 x 64
        pixels of 10 m. Three dates have clouds, among them ``TARGET``. It lies within the image of `make_archive`.

    Examples
    --------
    >>> from cubesr import demo
    >>> dict(demo.make_cube().sizes)
    {'time': 6, 'y': 64, 'x': 64}
    """
    rng, start, side = np.random.default_rng(SEED), 32, 64
    window = slice(4 * start, 4 * (start + side))
    cloud_cover = {-10: 0.0, -5: 0.3, 0: 0.05, 5: 0.0, 10: 0.6, 15: 0.0}
    passes = list(observe_around(TARGET, draw_town(rng)[:, window, window], cloud_cover, rng))
    layers = dict(zip(RGBN, np.stack([each.reflectance for each in passes], 1).astype(np.float32), strict=True))
    layers["scl"] = np.stack([each.scl for each in passes]).repeat(2, 1).repeat(2, 2).astype(np.uint8)
    transform = Affine(10, 0, Pass.corner[0], 0, -10, Pass.corner[1]) * Affine.translation(start, start)
    times = np.array([each.time.replace(tzinfo=None) for each in passes], "M8[ns]")
    return xr.Dataset(
        {name: (("time", "y", "x"), values) for name, values in layers.items()},
        {"time": times, **xr_coords(GeoBox((side, side), transform, Pass.crs))},
        {"comment": SYNTHETIC},
    )


def make_catalog(folder: str | Path) -> Path:
    """Write a synthetic town with clouds as a STAC catalog of COGs, and return its ``catalog.json``."""
    return write_catalog(Path(folder), observe_town(), description=SYNTHETIC)


def run(folder: str | Path, *, overwrite: bool = False) -> tuple[Path, Path]:
    """Make the catalog and upscale it, and return the paths of the store and of a picture."""
    catalog, store, picture = (Path(folder) / name for name in ("catalog", "town.zarr", "before-after.png"))
    if not overwrite and (taken := [str(path) for path in (catalog, store, picture) if path.exists()]):
        raise OutputExistsError(f"{taken[0]} exists. Choose another folder, or pass overwrite=True (--overwrite).")
    cube = open_sentinel2(make_catalog(catalog)).assign_attrs(comment=SYNTHETIC)
    to_zarr(upscale(cube, "sen4x", target=TARGET), store, overwrite=overwrite)
    compare(xr.open_zarr(store), cube, title="Synthetic town").savefig(picture)
    return store, picture
