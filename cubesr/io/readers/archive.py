"""``open_archive``: a lazy time series of high-resolution images."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import pandas as pd
import xarray as xr

from cubesr.core.area import Area, get_lonlat_bounds, read_bounding_box
from cubesr.core.cube import normalise_cube
from cubesr.core.grid import Grid, full_window, intersect_windows, shape_of
from cubesr.core.times import Period
from cubesr.errors import InputError, SourceError
from cubesr.io.readers.access import capture_settings
from cubesr.io.readers.assets import read_headers
from cubesr.io.readers.averaging import AveragedMosaic
from cubesr.io.readers.files import (
    BUNDLES,
    IMAGES,
    BandOrder,
    Dates,
    exclude_files,
    find_files,
    unpack_bundles,
    warn_of_unused_dates,
)
from cubesr.io.readers.grids import choose_finest_grid, enclose_grid, nest_grid
from cubesr.io.readers.mosaic import CELL_PX
from cubesr.io.readers.rasters import parse_image_rasters
from cubesr.io.readers.scene import Scene
from cubesr.io.readers.search import PROVIDERS, Query, Source, find_item_scenes
from cubesr.io.readers.stac import parse_image_item
from cubesr.sensors import RGBN


def open_archive(
    source: Source,
    *,
    like: xr.Dataset | xr.DataArray | None = None,
    resolution: float | None = None,
    bbox: Area = None,
    datetime: Period | None = None,
    collection: str | None = None,
    exclude: str | Iterable[str] = (),
    asset: str | None = None,
    bands: BandOrder | None = None,
    dates: Dates | None = None,
    nodata: float | None = None,
) -> xr.Dataset:
    """Open high-resolution imagery as a lazy cube.

    Parameters
    ----------
    source : str, path, list or pystac object
        Raster files, also in a zip or tar, as a path, a pattern, a folder or a list; or any STAC source that
        ``open_sentinel2`` takes.
    like : xarray.Dataset or xarray.DataArray, optional
        A cube. The archive covers the same ground, on a grid nested in its grid.
    resolution : float, optional
        In metres. By default a quarter of the pixel of ``like``, or without it that of the finest image.
    bbox : tuple, path or geometry, optional
        Without ``like``: an area, as for ``open_sentinel2``. By default, all that the images cover.
    datetime : str or pair of dates, optional
        Keep the images of this period, such as ``"2016/2020"``.
    collection : str, optional
        Of a STAC source. By default ``"naip"`` at a provider.
    exclude : str or list of str, optional
        The ids of items, or the names of files, to leave out. They may hold wildcards.
    asset : str, optional
        The key of the items' asset, which may hold wildcards. By default the asset with the most of our bands.
    bands : list of str or None, optional
        The bands of the files in their order, where they do not say: ``["blue", "green", "red", "nir"]``.
    dates : date, int or dict, optional
        When the files were taken, where their metadata and names do not say: a day or a year, or a dict
        of them by file name.
    nodata : float, optional
        The value of empty pixels, where the files do not say, such as 255 for a white border.

    Returns
    -------
    xarray.Dataset
        Those of ``red``, ``green``, ``blue`` and ``nir`` that every image has, as float32 (time, y, x) with NaN
        for no data and one step a day. Values are the files' own, after any scale and offset that they declare.

    Raises
    ------
    InputError
        If an option cannot be used as given.
    SourceError
        If no image lies in the area and period, or an image's bands, date or position cannot be told.
    ReadError
        If a file cannot be opened.

    Examples
    --------
    >>> import cubesr.demo
    >>> cube = cubesr.demo.make_cube()
    >>> _ = cube.isel(time=0).sr.to_cog("photo_2021.tif")
    >>> archive = cubesr.open_archive("photo_2021.tif", like=cube, resolution=5)
    >>> list(archive), archive.rio.resolution()
    (['red', 'green', 'blue', 'nir'], (5.0, -5.0))
    """
    named = [band for band in bands or () if band is not None]
    if bands is not None and not 0 < len(named) == len(set(named) & set(RGBN)):
        raise InputError(f"bands={bands!r} must list the files' bands in order: each of {list(RGBN)} once, or None.")
    if like is not None and bbox is not None:
        raise InputError("Give like= or bbox=, not both. For a part of the cube, slice it first.")
    if resolution is not None and not resolution > 0:
        raise InputError(f"resolution={resolution!r} must be the size of a pixel in metres, such as 2.5.")
    grid = None if like is None else nest_grid(Grid.of(normalise_cube(like)), resolution)
    area, settings = grid.extent if grid else None if bbox is None else read_bounding_box(bbox), capture_settings()
    usual = dict.fromkeys(PROVIDERS, ("naip",))
    query = Query(get_lonlat_bounds(area) if area else None, datetime, collection, exclude, usual_collections=usual)  # type: ignore[arg-type]
    if (files := find_files(source, IMAGES + BUNDLES)) is not None:
        if collection is not None or asset is not None:
            raise InputError("collection= and asset= select among STAC items, and the source is files. Leave them out.")
        rasters = exclude_files(unpack_bundles(exclude_files(files, query)), query)
        warn_of_unused_dates(dates, rasters)
        headers = read_headers(rasters, settings)
        scenes = query.select_scenes(parse_image_rasters(headers, bands, dates), source)
        is_bytes = all(each.dtype == "uint8" and {*each.scales} == {1} and not any(each.offsets) for each in headers)
    elif dates is not None:
        raise InputError("dates= describes files. STAC items tell their dates themselves: leave it out.")
    else:
        scenes = find_item_scenes(source, query, partial(parse_image_item, key=asset, order=bands, settings=settings))
        is_bytes = False
    grid = grid or choose_finest_grid(scenes, area, resolution)

    days: dict[pd.Timestamp, list[Scene]] = defaultdict(list)
    for scene in scenes:
        extent = enclose_grid(scene.geobox, grid, margin=0)  # type: ignore[arg-type]
        if all(shape_of(intersect_windows(extent, full_window(grid.shape.yx)))):
            days[scene.time.normalize()].append(scene)
    if not days:
        raise SourceError(f"None of the {len(scenes)} images, such as {scenes[0].id}, lies in the area {query.bbox}.")
    roles = [role for role in RGBN if all(role in scene.assets for day in days.values() for scene in day)]
    if not roles:
        raise SourceError("The images have no band in common. Open each kind by itself, or pass bands=.")
    times = sorted(days)
    archive = AveragedMosaic([days[time] for time in times], roles, grid, settings, nodata).build_cube(times, CELL_PX)
    for role in roles if is_bytes else ():
        archive[role].encoding["source_dtype"] = "uint8"  # from which fill_gaps knows the value of white
    return archive
