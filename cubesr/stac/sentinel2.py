"""``open_sentinel2``: a lazy cube of reflectance from STAC."""

import json
from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr
from dask.base import tokenize

from cubesr.cube.area import Area, box_around, in_degrees
from cubesr.cube.conventions import BANDS, SCL
from cubesr.cube.dates import Period
from cubesr.cube.grid import Grid
from cubesr.cube.pixels import READER_KEY
from cubesr.cube.provenance import ITEMS
from cubesr.errors import InputError, SourceError
from cubesr.stac.files import configured_settings, fingerprint
from cubesr.stac.layout import by_solar_day, native_grid
from cubesr.stac.reader import SceneReader
from cubesr.stac.scene import is_level_2a, parse_scene
from cubesr.stac.search import Query, Source, describe, find_items


def open_sentinel2(
    source: Source,
    *,
    bbox: Area = None,
    datetime: Period | None = None,
    collection: str | None = None,
    max_cloud_cover: float | None = None,
    crs: str | int | None = None,
    has_offset: bool | Mapping[str, bool] | None = None,
    chunks: int = 2048,
) -> xr.Dataset:
    """Open Sentinel-2 Level-2A as a lazy cube. Only metadata is read.

    Parameters
    ----------
    source
        ``"earth-search"``, ``"planetary-computer"`` or ``"copernicus"``; the URL of a STAC API; a static
        catalog or a file of items; or pystac objects.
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
    chunks
        The side of a Dask chunk, in pixels.

    Returns
    -------
    ``red``, ``green``, ``blue`` and ``nir`` as float32 reflectance with NaN for no data, and ``scl``, as
    (time, y, x) on the native 10 m grid, with one step a solar day.
    """
    if not isinstance(chunks, int) or chunks < 1:
        raise InputError(f"chunks={chunks!r} must be the side of a chunk in pixels, such as 2048.")
    area = None if bbox is None else box_around(bbox)
    query = Query.of(area and in_degrees(area), datetime, collection, max_cloud_cover=max_cloud_cover)
    items = find_items(source, query)
    if not items:
        asked = {"bbox": query.bbox, "datetime": datetime, "collection": collection, "max_cloud_cover": max_cloud_cover}
        filters = ", ".join(f"{key}={value!r}" for key, value in asked.items() if value is not None)
        raise SourceError(
            f"No items were found in {describe(source)!r} for {filters or 'any area or date'}. Widen the search, "
            "and check that bbox is (west, south, east, north), longitude first."
        )
    scenes = [
        parse_scene(item, has_offset.get(item.id) if isinstance(has_offset, Mapping) else has_offset)
        for item in items
        if is_level_2a(item)
    ]
    if not scenes:
        raise SourceError(
            f"None of the {len(items)} items is Sentinel-2 Level-2A with the bands {list(BANDS)}: {items[0].id} has "
            f"the assets {list(items[0].assets)}. Pass collection= a Level-2A collection."
        )

    geobox = native_grid(scenes, area, crs)
    days = by_solar_day(scenes, geobox)
    times = (
        pd.to_datetime([min(s.time for s in day) for day in days], utc=True).tz_localize(None).values.astype("M8[ns]")
    )
    identity = [
        [(s.id, [(fingerprint(a.href), a.scale, a.offset) for a in s.assets.values()]) for s in day] for day in days
    ]
    token = tokenize(json.dumps(identity), geobox, chunks)
    reader = SceneReader(days, times, geobox, chunks, token, configured_settings())
    names = [*BANDS, SCL] if any(SCL in scene.assets for scene in scenes) else BANDS
    cube = xr.Dataset(
        {name: (("time", "y", "x"), reader.array(name)) for name in names},
        {"time": times, ITEMS: ("time", np.array([json.dumps([s.id for s in day]) for day in days]))},
        {"source": describe(source)},
    )
    cube = Grid.from_geobox(geobox).label(cube)
    cube.encoding[READER_KEY] = reader
    return cube
