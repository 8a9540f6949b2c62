"""``open_archive``: a lazy time series of high-resolution images."""

import json
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from affine import Affine
from dask.base import tokenize
from odc.geo import CRS, Geometry
from odc.geo.geobox import GeoBox

from cubesr.blocks.windows import READER_KEY
from cubesr.core.area import Area, box_around, check_side, in_degrees, reproject_outline
from cubesr.core.cube import as_dataset
from cubesr.core.dates import Period, parse_date
from cubesr.core.grid import Grid, full_window, intersect_windows, shape_of
from cubesr.core.vectors import LON_LAT
from cubesr.errors import InputError, SourceError
from cubesr.io.readers.access import configured_settings, fingerprint
from cubesr.io.readers.archive_image import Image, inspect_file, mid_year
from cubesr.io.readers.archive_items import parse_item
from cubesr.io.readers.archive_mosaic import Mosaics
from cubesr.io.readers.archive_reader import ArchiveReader
from cubesr.io.readers.grids import covering, is_metric, window_of
from cubesr.io.readers.local import BandOrder, Dates, date_lookup, find_files, undated
from cubesr.io.readers.query import Query
from cubesr.io.readers.search import PROVIDERS, Source, find_items
from cubesr.sensors import BANDS


def open_archive(
    source: Source,
    *,
    like: xr.Dataset | xr.DataArray | None = None,
    resolution: float | None = None,
    bbox: Area = None,
    datetime: Period | None = None,
    collection: str | None = None,
    asset: str | None = None,
    bands: BandOrder | None = None,
    dates: Dates | None = None,
    nodata: float | None = None,
) -> xr.Dataset:
    """Open high-resolution imagery as a lazy cube.

    Parameters
    ----------
    source
        Raster files, as a path, a pattern, a folder or a list; or any STAC source that ``open_sentinel2`` takes.
    like
        A cube. The archive covers the same ground, on a grid nested in its grid.
    resolution
        In metres. By default a quarter of the pixel of ``like``, or without it that of the finest image.
    bbox
        Without ``like``: an area, as for ``open_sentinel2``. By default, all that the images cover.
    datetime
        Keep the images of this period, such as ``"2016/2020"``.
    collection, asset
        Of a STAC source. By default ``"naip"`` at a provider, and the asset with the most of our bands.
    bands
        The bands of the files in their order, where they do not say: ``["blue", "green", "red", "nir"]``.
    dates
        When the files were taken, where their metadata and names do not say: a day or a year, or a dict
        of them by file name.
    nodata
        The value of empty pixels, where the files do not say, such as 255 for a white border.

    Returns
    -------
    Those of ``red``, ``green``, ``blue`` and ``nir`` that every image has, as float32 (time, y, x) with NaN
    for no data and one step a day. Values are the files' own, after any scale and offset that they declare.
    """
    if bands is not None and not (set(bands) - {None} and set(bands) <= {*BANDS, None}):
        raise InputError(f"bands={bands!r} must list the files' bands in order, each one of {[*BANDS, None]}.")
    if like is not None and bbox is not None:
        raise InputError("Give like= or bbox=, not both. For a part of the cube, slice it first.")
    if resolution is not None and not resolution > 0:
        raise InputError(f"resolution={resolution!r} must be the size of a pixel in metres, such as 2.5.")
    grid = None if like is None else _nested(Grid.of(as_dataset(like)), resolution)
    box = grid.extent if grid else None if bbox is None else box_around(bbox)
    area = None if box is None else in_degrees(box)
    if collection is None and isinstance(source, str) and source in PROVIDERS:
        collection = "naip"
    query, configured = Query.of(area, datetime, collection, usual=()), configured_settings()
    if (files := find_files(source)) is None:
        images = [parse_item(item, asset, bands, configured) for item in find_items(source, query)]  # type: ignore[arg-type]
    else:
        with ThreadPoolExecutor(8) as pool:
            given = date_lookup(dates)
            images = list(pool.map(lambda file: _dated(inspect_file(file, bands, configured), given(file)), files))
        images = [image for image in images if query.covers(pd.Timestamp(image.time, tz="UTC"))]  # type: ignore[arg-type]
    if not images:
        raise SourceError(f"No image was found for bbox={area} and datetime={datetime!r}. Widen the search.")
    if bbox is not None:
        query.check_order(reproject_outline(image.grid.extent, LON_LAT).geom for image in images)
    grid = grid or _own_grid(images, box, resolution)

    days: dict[Any, list[Image]] = defaultdict(list)
    for image in images:
        if all(shape_of(intersect_windows(window_of(image.grid, grid, margin=0), full_window(grid.shape.yx)))):
            days[np.datetime64(image.time, "D")].append(image)  # type: ignore[call-overload]
    if not days:
        raise SourceError(f"None of the {len(images)} images, such as {images[0].id}, lies in the area {area}.")
    names = [band for band in BANDS if all(band in image.layers for day in days.values() for image in day)]
    if not names:
        raise SourceError("The images have no band in common. Open each kind by itself, or pass bands=.")
    return _lazy(Mosaics([days[day] for day in sorted(days)], names, grid, nodata, configured), sorted(days))


def _dated(image: Image, given: Any) -> Image:
    if given is not None:
        year = str(given).strip().isdigit() and len(str(given).strip()) == 4
        return replace(image, time=mid_year(int(str(given))) if year else pd.Timestamp(parse_date(given)))
    if image.time is None:
        raise undated(image.id)
    return image


def _nested(coarse: Grid, resolution: float | None) -> GeoBox:
    if not coarse.crs.is_projected:
        raise InputError(f"like= is in {coarse.crs}, whose pixels have no size in metres. Give a cube in a UTM zone.")
    pixel = abs(coarse.transform.a)
    scale = 4 if resolution is None else pixel / resolution
    if abs(scale - round(scale)) > 1e-3 * scale:
        raise InputError(
            f"Pixels of {resolution} m do not nest in the cube's of {pixel:g} m. Use {pixel / max(round(scale), 1):g}."
        )
    return coarse.finer(round(scale)).geobox


def _own_grid(images: Sequence[Image], bbox: Geometry | None, resolution: float | None) -> GeoBox:
    """On the finest image's pixels, or in its UTM zone if they are not upright squares in metres."""

    def metric(grid: GeoBox) -> GeoBox:
        upright = grid.axis_aligned and is_metric(grid.crs)  # type: ignore[arg-type]
        return grid if upright else grid.to_crs(CRS.utm(grid.footprint(LON_LAT)))

    finest = min((metric(grid) for grid in {image.grid: None for image in images}), key=lambda g: abs(g.transform.a))
    pixel = resolution or round(abs(finest.transform.a), 9)
    outlines = [bbox] if bbox else [image.grid.extent for image in images]
    boxes = [reproject_outline(outline, finest.crs).boundingbox for outline in outlines]
    grid = covering(boxes, Affine(pixel, 0, finest.transform.c, 0, -pixel, finest.transform.f), finest.crs)  # type: ignore[arg-type]
    check_side(max(grid.shape) * pixel / 1000)
    return grid


def _lazy(mosaics: Mosaics, days: Sequence[np.datetime64]) -> xr.Dataset:
    layers = [[image.layers[band] for image in day for band in mosaics.bands] for day in mosaics.days]
    identity = json.dumps([[(fingerprint(layer.href), *layer[1:]) for layer in day] for day in layers])
    reader = ArchiveReader(mosaics, np.array(days, "M8[ns]"), tokenize(identity, mosaics.grid, mosaics.nodata))
    variables = {band: (("time", "y", "x"), reader.array(band)) for band in mosaics.bands}
    archive = Grid.from_geobox(mosaics.grid).label(xr.Dataset(variables, {"time": reader.times}))
    archive.encoding[READER_KEY] = reader
    return archive
