"""Synthetic inputs for examples and tests, and the whole workflow on them, with no network or account."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xarray as xr

from cubesr.core.bands import SCL, choose_bands
from cubesr.core.grid import Grid
from cubesr.demo.catalog import Pass, make_geobox, write_catalog, write_geotiff, write_landsat_product
from cubesr.demo.town import (
    LANDSAT_MARGIN_PX,
    SEED,
    SYNTHETIC,
    TARGET,
    draw_usual_town,
    draw_year,
    label_town,
    observe_town,
    simulate_landsat,
    simulate_passes,
)
from cubesr.errors import OutputExistsError
from cubesr.inference.upscale import upscale
from cubesr.io.readers.sentinel2 import open_sentinel2
from cubesr.io.writers.zarr import to_zarr
from cubesr.sensors import LANDSAT_OLI, RGBN, SENTINEL2

__all__ = ["TARGET", "make_archive", "make_catalog", "make_cube", "make_landsat", "make_years", "run"]

# The gamma of each year's aerial survey, and how many columns it covers from the west.
_SURVEYS = {2019: (0.5, None), 2021: (0.7, 256), 2023: (0.6, None)}


def make_cube(bands: str | Iterable[str] | None = None) -> xr.Dataset:
    """Make a small Sentinel-2 cube of the town's centre, in memory.

    Parameters
    ----------
    bands : "all" or list of str, optional
        The 20 m bands to add, as for ``open_sentinel2``.

    Returns
    -------
    xarray.Dataset
        ``red``, ``green``, ``blue`` and ``nir`` in reflectance, and ``scl``, as (time, y, x): six dates of 64 x 64
        pixels of 10 m. Three dates have clouds, among them ``TARGET``. It lies within the image of `make_archive`.

    Raises
    ------
    InputError
        If a band is none of the ten.

    Examples
    --------
    >>> from cubesr import demo
    >>> dict(demo.make_cube().sizes)
    {'time': 6, 'y': 64, 'x': 64}
    >>> list(demo.make_cube(bands=["B11"]))
    ['red', 'green', 'blue', 'nir', 'swir16', 'scl']
    """
    (town, rng), cloud_cover = draw_usual_town(), {-10: 0.0, -5: 0.3, 0: 0.05, 5: 0.0, 10: 0.6, 15: 0.0}
    roles, ground = choose_bands(bands), town[:, 128:384, 128:384]
    passes = list(simulate_passes(TARGET, ground, cloud_cover, rng, ten_bands=roles != RGBN))
    layers: dict[str, np.ndarray] = {role: np.array([p.bands[role] for p in passes], np.float32) for role in roles}
    layers[SCL] = np.array([each.scl for each in passes], np.uint8)
    layers |= {name: values.repeat(2, 1).repeat(2, 2) for name, values in layers.items() if name not in RGBN}
    times = np.array([each.time.replace(tzinfo=None) for each in passes], "M8[ns]")
    cube = xr.Dataset({name: (("time", "y", "x"), values) for name, values in layers.items()}, {"time": times})
    grid = Grid.from_geobox(make_geobox((128, 128), SENTINEL2.pixel_m, Pass.corner, Pass.crs)[32:96, 32:96])
    return grid.label(cube).assign_attrs(comment=SYNTHETIC)


def make_catalog(folder: str | Path) -> Path:
    """Write ten Sentinel-2 passes over the town, some cloudy, as a STAC catalog of COGs with all ten bands.

    Parameters
    ----------
    folder : str or pathlib.Path
        Where to write.

    Returns
    -------
    pathlib.Path
        The ``catalog.json``, for ``open_sentinel2``.

    Examples
    --------
    >>> import cubesr.demo
    >>> cubesr.open_sentinel2(cubesr.demo.make_catalog("town")).sizes["time"]
    10
    """
    return write_catalog(Path(folder), observe_town(), description=SYNTHETIC)


def make_archive(folder: str | Path) -> tuple[Path, Path]:
    """Write the town as an aerial survey delivers it: an 8-bit image at 2.5 m, and a raster of its land cover.

    Parameters
    ----------
    folder : str or pathlib.Path
        Where to write.

    Returns
    -------
    image, labels : pathlib.Path
        GeoTIFFs. The labels number ``cubesr.landcover.CLASSES`` from 0.

    Examples
    --------
    >>> from cubesr import demo
    >>> [path.name for path in demo.make_archive("town")]
    ['town_2023-06-15.tif', 'labels.tif']
    """
    image = _write_survey(Path(folder), TARGET, draw_usual_town()[0], 0.6)
    labels = label_town(np.random.default_rng(SEED))
    return image, write_geotiff(Path(folder) / "labels.tif", labels[None], ["class"], comment=SYNTHETIC)


def make_years(folder: str | Path) -> tuple[Path, Path]:
    """Write the town from 2019 to 2023. A depot in the north-west is built in 2020, and a works is gone in 2022.

    Parameters
    ----------
    folder : str or pathlib.Path
        Where to write.

    Returns
    -------
    catalog : pathlib.Path
        A ``catalog.json`` with four passes each June.
    archive : pathlib.Path
        A folder of 8-bit images at 2.5 m: of 2019, of the western half in 2021, and of 2023.

    Examples
    --------
    >>> from cubesr import demo
    >>> catalog, archive = demo.make_years("years")
    >>> len(list(archive.iterdir()))
    3
    """
    passes: list[Pass] = []
    for year in range(2019, 2024):
        day, ground = f"{year}-06-15", draw_year(year)
        passes += simulate_passes(day, ground, {-10: 0.0, -5: 0.3, 0: 0.0, 10: 0.0}, np.random.default_rng(year))
        if year in _SURVEYS:
            gamma, columns = _SURVEYS[year]
            archive = _write_survey(Path(folder), day, ground[..., :columns], gamma).parent
    return write_catalog(Path(folder) / "catalog", passes, description=SYNTHETIC), archive


def make_landsat(folder: str | Path, years: Iterable[int] = range(2009, 2021)) -> Path:
    """Write Landsat's view of the town of `make_years`, as USGS delivers it. A works is built in 2013.

    Parameters
    ----------
    folder : str or pathlib.Path
        Where to write.
    years : iterable of int
        Each gets three passes, the second of them cloudy. 2012 has only Landsat 7, with its stripes.

    Returns
    -------
    pathlib.Path
        A folder of products, for ``open_landsat``.

    Examples
    --------
    >>> from cubesr import demo
    >>> min(demo.make_landsat("town", [2012]).iterdir()).name
    'LE07_L2SP_200022_20120530_20240101_02_T1'
    """
    corner = Pass.corner[0] - 2.5 * LANDSAT_MARGIN_PX, Pass.corner[1] + 2.5 * LANDSAT_MARGIN_PX
    for year in years:
        ground, rng = draw_year(year), np.random.default_rng(year)
        mission = "LT05" if year < 2012 else "LE07" if year == 2012 else "LC08"
        for day, cloudy in {"0530": 0.0, "0615": 0.15, "0701": 0.0}.items():
            image, flags = simulate_landsat(ground, rng, cloudy=cloudy, striped=mission == "LE07")
            grid = make_geobox(image.shape, LANDSAT_OLI.pixel_m, corner, Pass.crs)
            name = f"{mission}_L2SP_200022_{year}{day}_20240101_02_T1"
            write_landsat_product(Path(folder) / "landsat", name, image, flags, grid)
    return Path(folder) / "landsat"


def _write_survey(folder: Path, day: str, ground: np.ndarray, gamma: float) -> Path:
    values = (255 * (ground / 0.45).clip(0.001, 1) ** gamma).round()
    return write_geotiff(folder / "sharp" / f"town_{day}.tif", values, RGBN, comment=SYNTHETIC)


def run(folder: str | Path, *, overwrite: bool = False) -> tuple[Path, Path]:
    """Write the town's catalog, upscale it, and draw the result beside its input.

    Parameters
    ----------
    folder : str or pathlib.Path
        Where to write.
    overwrite : bool
        Replace the files of an earlier run.

    Returns
    -------
    store, picture : pathlib.Path
        A Zarr store and a PNG.

    Raises
    ------
    OutputExistsError
        If the folder holds an earlier run.

    Examples
    --------
    >>> from cubesr import demo
    >>> [path.name for path in demo.run("demo")]
    ['town.zarr', 'before-after.png']
    """
    catalog, store, picture = (Path(folder) / name for name in ("catalog", "town.zarr", "before-after.png"))
    if not overwrite and (taken := [str(path) for path in (catalog, store, picture) if path.exists()]):
        raise OutputExistsError(f"{taken[0]} exists. Choose another folder, or pass overwrite=True (--overwrite).")
    cube = open_sentinel2(make_catalog(catalog)).assign_attrs(comment=SYNTHETIC)
    to_zarr(upscale(cube, "sen4x", target=TARGET), store, overwrite=overwrite)
    xr.open_zarr(store).sr.plot.compare(cube, title="Synthetic town").savefig(picture)
    return store, picture
