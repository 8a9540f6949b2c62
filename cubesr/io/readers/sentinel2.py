"""``open_sentinel2``: a lazy cube of reflectance from STAC or from files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from dask.base import tokenize

from cubesr.blocks.windows import READER_KEY
from cubesr.core.area import Area, box_around, in_degrees
from cubesr.core.bands import find_bands
from cubesr.core.cube import SCL
from cubesr.core.dates import Period
from cubesr.core.grid import Grid
from cubesr.core.provenance import ITEMS
from cubesr.errors import InputError, SourceError
from cubesr.io.readers.access import configured_settings, fingerprint
from cubesr.io.readers.daily import SceneReader
from cubesr.io.readers.grids import by_solar_day, native_grid
from cubesr.io.readers.local import IMAGES, BandOrder, Dates, date_lookup, find_files, path_of
from cubesr.io.readers.netcdf import SUFFIXES, scenes_of_netcdf
from cubesr.io.readers.query import Query
from cubesr.io.readers.rasters import scenes_of_rasters
from cubesr.io.readers.safe import is_product, scenes_of_product
from cubesr.io.readers.scene import Scene, is_level_2a, parse_scene
from cubesr.io.readers.search import Source, describe, find_items
from cubesr.sensors import BANDS


def open_sentinel2(
    source: Source,
    *,
    bbox: Area = None,
    datetime: Period | None = None,
    collection: str | None = None,
    max_cloud_cover: float | None = None,
    crs: str | int | None = None,
    has_offset: bool | Mapping[str, bool] | None = None,
    bands: BandOrder | None = None,
    dates: Dates | None = None,
    scale: float | None = None,
    engine: Literal["odc", "stackstac"] = "odc",
    chunks: int = 2048,
) -> xr.Dataset:
    """Open Sentinel-2 Level-2A as a lazy cube. Only metadata is read.

    Parameters
    ----------
    source
        ``"earth-search"``, ``"planetary-computer"`` or ``"copernicus"``; the URL of a STAC API; a static
        catalog or a file of items; pystac objects; or GeoTIFFs, SAFE products and NetCDF files, as a path,
        a pattern, a folder or a list.
    bbox
        (west, south, east, north) in degrees; or polygons in any CRS, as a GeoJSON or GeoPackage file, shapely or
        a GeoDataFrame, whose bounds are taken. An API needs it; otherwise the default is all the items cover.
    datetime
        ``"2023"``, ``"2023-06"``, ``"2023-05-01/2023-08-31"`` or a pair of dates. Both ends are included.
    collection
        By default, the source's Level-2A collections.
    max_cloud_cover
        Leave out items with a higher percentage of cloud. Selection judges cloud tile by tile without it.
    crs
        By default, the UTM zone whose items cover most of the area.
    has_offset
        Whether stored values carry ESA's +1000, for all items or by item id. It overrides the metadata.
    bands
        All the bands of multi-band files in their order, where they do not say: ``["B02", "B03", "B04", "B08"]``.
    dates
        When the files were taken, where their metadata and names do not say: a day, or a dict of them by file name.
    scale
        What turns the files' numbers into reflectance, if it is not declared, 1 or 1 / 10000.
    engine
        The library that reads the pixels. Both give the same. ``"stackstac"`` must be installed.
    chunks
        The side of a Dask chunk, in pixels.

    Returns
    -------
    ``red``, ``green``, ``blue`` and ``nir`` as float32 reflectance with NaN for no data, and ``scl``, as
    (time, y, x) on the native 10 m grid, with one step a solar day.
    """
    if not isinstance(chunks, int) or chunks < 1:
        raise InputError(f"chunks={chunks!r} must be the side of a chunk in pixels, such as 2048.")
    if scale is not None and not 0 < scale <= 1:
        raise InputError(f"scale={scale!r} must turn stored numbers into reflectance by multiplying, as 1e-4 does.")
    if bands is not None and not (all(isinstance(name, str | None) for name in bands) and find_bands(bands)):
        raise InputError(f"bands={bands!r} must name the files' bands in order, as in ['B02', 'B03', 'B04', 'B08'].")
    if engine not in ("odc", "stackstac"):
        raise InputError(f"engine={engine!r} is unknown. Use 'odc' or 'stackstac'.")
    if engine == "stackstac" and not find_spec("stackstac"):
        raise InputError("engine='stackstac' needs `pip install --no-deps stackstac`, which leaves pandas as it is.")
    area, configured = None if bbox is None else box_around(bbox), configured_settings()
    query = Query.of(in_degrees(area) if area else None, datetime, collection, max_cloud_cover=max_cloud_cover)
    if (files := find_files(source, (*IMAGES, *SUFFIXES, ".zip"))) is not None:
        scenes = _from_files(files, query, bands, dates, scale, configured)
    elif any(option is not None for option in (bands, dates, scale)):
        raise InputError("bands=, dates= and scale= describe files. STAC items tell these themselves: leave them out.")
    else:
        scenes = _from_items(source, query)
    if not scenes:
        asked = {"bbox": query.bbox, "datetime": datetime, "collection": collection, "max_cloud_cover": max_cloud_cover}
        filters = ", ".join(f"{key}={value!r}" for key, value in asked.items() if value is not None)
        raise SourceError(
            f"No items were found in {describe(source)!r} for {filters or 'any area or date'}. Widen the search, "
            "and check that bbox is (west, south, east, north), longitude first."
        )
    scenes = [s.told(has_offset.get(s.id) if isinstance(has_offset, Mapping) else has_offset) for s in scenes]
    if engine == "stackstac":
        if any(scene.engine == "xarray" for scene in scenes):
            raise InputError("stackstac does not read NetCDF. Leave engine= out.")
        scenes = [replace(scene, engine=engine) for scene in scenes]

    geobox = native_grid(scenes, area, crs)
    days = by_solar_day(scenes, geobox)
    times = (
        pd.to_datetime([min(s.time for s in day) for day in days], utc=True).tz_localize(None).values.astype("M8[ns]")
    )
    token = tokenize(json.dumps([[_identity(scene) for scene in day] for day in days]), geobox, chunks)
    reader = SceneReader(days, times, geobox, chunks, token, configured)
    names = [*BANDS, SCL] if any(SCL in scene.assets for scene in scenes) else BANDS
    cube = xr.Dataset(
        {name: (("time", "y", "x"), reader.array(name)) for name in names},
        {"time": times, ITEMS: ("time", np.array([json.dumps([s.id for s in day]) for day in days]))},
        {"source": describe(source)},
    )
    cube = Grid.from_geobox(geobox).label(cube)
    cube.encoding[READER_KEY] = reader
    return cube


def _from_items(source: Source, query: Query) -> list[Scene]:
    items = find_items(source, query)
    scenes = [parse_scene(item) for item in items if is_level_2a(item)]
    if items and not scenes:
        raise SourceError(
            f"None of the {len(items)} items is Sentinel-2 Level-2A with the bands {list(BANDS)}: {items[0].id} has "
            f"the assets {list(items[0].assets)}. Pass collection= a Level-2A collection."
        )
    return scenes


def _from_files(
    files: Sequence[str],
    query: Query,
    bands: BandOrder | None,
    dates: Dates | None,
    scale: float | None,
    configured: Mapping[str, Any],
) -> list[Scene]:
    scenes, rasters, given = [], [], date_lookup(dates)
    for href in files:
        if is_product(href):
            scenes += scenes_of_product(href, configured)
        elif href.lower().endswith(SUFFIXES):
            scenes += scenes_of_netcdf(href, given(href), scale)
        else:
            rasters.append(href)
    scenes += scenes_of_rasters(rasters, bands, dates, scale, configured)
    if not scenes:
        raise SourceError(
            f"None of the {len(files)} file(s), such as {path_of(files[0]).name}, is a SAFE product or holds "
            "Sentinel-2's bands. Unzip other archives, and put the band, such as B04, in the name of a one-band "
            "file. Open aerial and other 8-bit imagery with open_archive."
        )
    query.check_order(scene.footprint for scene in scenes)
    return [scene for scene in scenes if query.wants(scene.time, scene.cloud_cover, scene.footprint)]


def _identity(scene: Scene) -> list[object]:
    """All that its pixels depend on. A store is resumed only if this is unchanged."""
    assets = [[fingerprint(a.href), a.scale, a.offset, *[a.index] * bool(a.index)] for a in scene.assets.values()]
    return [scene.id, assets, *[scene.engine] * (scene.engine != "odc")]
