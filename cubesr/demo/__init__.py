"""The whole job on a made-up town, with no network or account."""

from pathlib import Path

import xarray as xr

from cubesr.demo.archive import make_archive
from cubesr.demo.catalog import write_catalog
from cubesr.demo.town import SYNTHETIC, TARGET, observe_town
from cubesr.demo.years import make_years
from cubesr.errors import OutputExistsError
from cubesr.inference.upscale import upscale
from cubesr.io.readers.sentinel2 import open_sentinel2
from cubesr.io.writers.zarr import to_zarr
from cubesr.plot.images import compare

__all__ = ["TARGET", "make_archive", "make_catalog", "make_years", "run"]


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
