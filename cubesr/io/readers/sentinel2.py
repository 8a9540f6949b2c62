"""``open_sentinel2``: a lazy cube of reflectance from STAC or from files."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import xarray as xr

from cubesr.core.area import Area, get_lonlat_bounds, read_bounding_box
from cubesr.core.bands import choose_bands, match_bands
from cubesr.core.times import Period
from cubesr.errors import InputError, SourceError
from cubesr.io.exports import Resampling, check_resampling
from cubesr.io.readers.access import Settings, capture_settings, to_path
from cubesr.io.readers.assets import read_headers
from cubesr.io.readers.composite import build_reflectance_cube, check_reading, skip_unusable
from cubesr.io.readers.datasets import NETCDF, is_dataset, read_dataset_headers
from cubesr.io.readers.files import (
    BUNDLES,
    IMAGES,
    BandOrder,
    Dates,
    exclude_files,
    find_files,
    make_undated_error,
    unpack_bundles,
    warn_of_unused_dates,
)
from cubesr.io.readers.layers import UNDATED, parse_sentinel2_files
from cubesr.io.readers.safe import is_product, parse_product, with_product_tags
from cubesr.io.readers.scene import NotSentinel2Error, Scene
from cubesr.io.readers.search import Query, Source, find_item_scenes, matches_pattern
from cubesr.io.readers.stac import parse_sentinel2_item
from cubesr.sensors import RGBN, SENTINEL2

_KINDS = (*IMAGES, *NETCDF, *BUNDLES, ".safe", ".zarr")
_COLLECTIONS = {
    "earth-search": ["sentinel-2-c1-l2a", "sentinel-2-l2a"],  # Collection 1 has gaps, which the older one fills
    "planetary-computer": ["sentinel-2-l2a"],
    "copernicus": ["sentinel-2-l2a"],
    None: ["sentinel-2-c1-l2a", "sentinel-2-l2a", "s2_l2a_c1", "s2_l2a", "sentinel-s2-l2a-cogs"],
}


def open_sentinel2(
    source: Source,
    *,
    bbox: Area = None,
    datetime: Period | None = None,
    collection: str | None = None,
    max_cloud_cover: float | None = None,
    exclude: str | Iterable[str] = (),
    crs: str | int | None = None,
    has_offset: bool | Mapping[str, bool] | None = None,
    bands: BandOrder | str | None = None,
    dates: Dates | None = None,
    scale: float | None = None,
    export_resampling: Resampling = "auto",
    verify: bool = False,
    engine: Literal["odc", "stackstac"] = "odc",
    chunks: int = 2048,
) -> xr.Dataset:
    """Open Sentinel-2 Level-2A as a lazy cube. Only metadata is read.

    Parameters
    ----------
    source : str, path, list or pystac object
        ``"earth-search"``, ``"planetary-computer"`` or ``"copernicus"``; the URL of a STAC API; a static
        catalog or a file of items; pystac objects; or rasters, zips of them, SAFE products, NetCDF files and Zarr
        stores, as a path, a pattern, a folder or a list.
    bbox : tuple, path or geometry, optional
        (west, south, east, north) in degrees; or polygons in any CRS, as a GeoJSON or GeoPackage file, shapely or
        a GeoDataFrame, whose bounds are taken. An API needs it; otherwise the default is all the items cover.
    datetime : str or pair of dates, optional
        ``"2023"``, ``"2023-06"`` or ``"2023-05-01/2023-08-31"``. Both ends are included.
    collection : str, optional
        By default, the source's Level-2A collections.
    max_cloud_cover : float, optional
        Leave out items with a higher percentage of cloud. Selection judges cloud tile by tile without it.
    exclude : str or list of str, optional
        The ids of items, or the names of files, to leave out. They may hold wildcards.
    crs : str or int, optional
        By default, the UTM zone whose items cover most of the area.
    has_offset : bool or dict of str to bool, optional
        Whether stored values carry ESA's +1000. A bool answers for the scenes that neither metadata nor pixels
        settle. A dict by item id, which may hold wildcards, overrides both.
    bands : "all" or list of str or None, optional
        The 20 m bands to load beside the four of 10 m: ``"all"`` that the source has, or some, as in
        ``["nir08", "swir16"]`` or ``["B8A", "B11"]``. For a file that does not name its bands, list all of them in
        its order, with None for each that is not wanted: ``["B02", "B03", "B04", None, "B08", "B11"]``.
    dates : date, list of dates or dict, optional
        When the files were taken, where their metadata and names do not say. A list is for the images in one
        file, and a dict goes by file name.
    scale : float, optional
        What turns the files' numbers into reflectance, if it is not declared, 1 or 1 / 10000.
    export_resampling : {"auto", "nearest", "bilinear", "cubic", "none"}, default "auto"
        How an exporter warped the files off Sentinel-2's own grid. Nearest neighbour is undone. ``"auto"`` tells it
        from the pixels, and the coordinate ``export_kernel`` records it. ``upscale`` follows what is given here.
    verify : bool, default False
        Open every file and settle every offset now, so that ``skipped_items`` also records the scenes that reading
        would leave out.
    engine : {"odc", "stackstac"}, default "odc"
        The library that reads the pixels. Both give the same. ``"stackstac"`` must be installed.
    chunks : int, default 2048
        The side of a Dask chunk, in pixels.

    Returns
    -------
    xarray.Dataset
        ``red``, ``green``, ``blue``, ``nir`` and any 20 m bands as float32 reflectance with NaN for no data, and
        ``scl``, as (time, y, x) on the native 10 m grid, with one step a solar day. A pixel of 20 m fills a block of
        2 x 2. If items or files were unusable, the attribute ``skipped_items`` gives the reason for each, as JSON.
        One image without a date is (y, x).

    Raises
    ------
    InputError
        If an option cannot be used as given.
    SourceError
        If the source cannot be read, or holds no usable scene for the area and period, or lacks one of ``bands``.
    ReadError
        If a file cannot be opened. For the files of STAC items, this is raised on computing.

    Examples
    --------
    >>> import cubesr.demo
    >>> catalog = cubesr.demo.make_catalog("town")
    >>> cube = cubesr.open_sentinel2(catalog, datetime="2023-06")
    >>> list(cube), cube.sizes["time"]
    (['red', 'green', 'blue', 'nir', 'scl'], 6)
    >>> list(cubesr.open_sentinel2(catalog, bands=["B8A", "B11"]))
    ['red', 'green', 'blue', 'nir', 'nir08', 'swir16', 'scl']
    """
    check_reading(scale, engine, chunks)
    bands = _check_bands(bands)
    check_resampling(export_resampling)
    area, settings = None if bbox is None else read_bounding_box(bbox), capture_settings()
    query = Query(
        get_lonlat_bounds(area) if area else None, datetime, collection, exclude, max_cloud_cover, _COLLECTIONS
    )
    if (files := find_files(source, _KINDS)) is not None:
        if collection is not None:
            raise InputError("collection= selects among STAC items, and the source is files. Leave it out.")
        scenes, roles = _parse_files(exclude_files(files, query), query, bands, dates, scale, settings)
        if datetime is not None and scenes and scenes[0].time == UNDATED:
            raise InputError(f"datetime= selects by date, and {scenes[0].id} tells none. Leave it out, or pass dates=.")
        scenes = query.select_scenes(scenes, source)
    elif dates is not None or scale is not None:
        raise InputError("dates= and scale= describe files. STAC items tell these themselves: leave them out.")
    else:
        roles = choose_bands(bands)
        scenes = _keep_level_2a(find_item_scenes(source, query, partial(parse_sentinel2_item, roles=roles)))
    scenes, skipped = skip_unusable(scenes, RGBN)
    roles = _find_present_bands(scenes, roles, required=bands != "all")
    scenes, blanket = _apply_has_offset(scenes, has_offset)
    reading: dict[str, Any] = {"engine": engine, "chunks": chunks, "verify": verify}
    reading |= {"has_offset": blanket, "export_resampling": export_resampling}
    cube = build_reflectance_cube(scenes, roles, source, skipped, area, crs, settings, **reading)
    return cube.isel(time=0).drop_vars("time") if scenes[0].time == UNDATED else cube


def _check_bands(bands: BandOrder | str | None) -> BandOrder | str | None:
    if bands is None or isinstance(bands, str):
        return bands
    names = list(bands) if isinstance(bands, Iterable) else [bands]
    if not (all(isinstance(name, str | None) for name in names) and match_bands(names)):
        raise InputError(f"bands={bands!r} must name bands, as in ['B8A', 'B11'], or be 'all'.")
    return names


def _find_present_bands(scenes: Sequence[Scene], roles: Sequence[str], *, required: bool) -> tuple[str, ...]:
    """Those of ``roles`` that some scene has. A scene that lacks a 20 m band still gives its others."""
    present = tuple(role for role in roles if any(role in scene.assets for scene in scenes))
    if required and (absent := [role for role in roles if role not in present]):
        raise SourceError(
            f"No scene has the band(s) {absent}: {scenes[0].id} has no asset, file or layer named {absent[0]} or "
            f"{SENTINEL2.get_band(absent[0]).name}. Add them to the source, or pass bands='all' for those that it has."
        )
    if lacking := {scene.id: gaps for scene in scenes if (gaps := [r for r in present if r not in scene.assets])}:
        name, gaps = next(iter(lacking.items()))
        warnings.warn(f"{len(lacking)} scene(s) lack a band, which is NaN there. {name} lacks {gaps}.", stacklevel=3)
    return present


def _parse_files(
    files: Sequence[str],
    query: Query,
    bands: BandOrder | str | None,
    dates: Dates | None,
    scale: float | None,
    settings: Settings,
) -> tuple[list[Scene], tuple[str, ...]]:
    """The scenes, and the roles that ``bands`` asks for."""
    products, headers, others = [], [], []
    for href in files:
        if is_dataset(href):
            headers += read_dataset_headers(href)
        elif is_product(href):
            products.append(href)
        else:
            others.append(href)
    headers += map(with_product_tags, read_headers(exclude_files(unpack_bundles(others), query), settings))
    if products and not headers and (dates is not None or scale is not None):
        raise InputError("dates= and scale= describe rasters. SAFE products tell these: leave them out.")
    warn_of_unused_dates(dates, [header.href for header in headers])
    loose, roles = parse_sentinel2_files(headers, bands, dates, scale)
    scenes = [scene for href in products for scene in parse_product(href, roles, settings)]
    if scenes and loose and loose[0].time == UNDATED:
        raise make_undated_error(loose[0].id)
    if files and not scenes + loose:
        raise NotSentinel2Error(
            f"None of the {len(files)} file(s), such as {to_path(files[0]).name}, is a SAFE product or holds "
            "Sentinel-2's 10 m bands. Unpack other archives, and put the band, such as B04, in the name of a one-band "
            "file. Open aerial and other 8-bit imagery with open_archive."
        )
    return scenes + loose, roles


def _keep_level_2a(scenes: Sequence[Scene]) -> list[Scene]:
    """Level-1C and other sensors in a mixed catalog are not meant."""
    if meant := [scene for scene in scenes if set(scene.bands) & set(RGBN)]:
        return meant
    raise SourceError(
        f"None of the {len(scenes)} items, such as {scenes[0].id}, is Sentinel-2 Level-2A with assets named as red or "
        "B04. Pass collection= a Level-2A collection."
    )


def _apply_has_offset(
    scenes: Sequence[Scene], has_offset: bool | Mapping[str, bool] | None
) -> tuple[list[Scene], bool | None]:
    """The scenes with the offsets that are given by id, and the answer for all doubtful scenes."""
    if has_offset is None:
        return list(scenes), None
    if isinstance(has_offset, Mapping):
        if unused := [key for key in has_offset if not any(matches_pattern(scene.id, key) for scene in scenes)]:
            warnings.warn(f"has_offset= names {unused}, and no scene has such an id.", stacklevel=3)
        return [_override_offset(scene, has_offset) for scene in scenes], None
    contrary = [scene for scene in scenes if bool(scene.assets["red"].offset) != bool(has_offset)]
    if contrary and not any(scene.is_doubtful for scene in scenes):
        raise InputError(
            f"has_offset={has_offset} is for doubtful scenes, and there are none: the metadata of {contrary[0].id} "
            f"says otherwise. Leave it out, or override the metadata of all with has_offset={{'*': {has_offset}}}."
        )
    return list(scenes), bool(has_offset)


def _override_offset(scene: Scene, has_offset: Mapping[str, bool]) -> Scene:
    matching = (value for key, value in has_offset.items() if matches_pattern(scene.id, key))
    if (present := has_offset.get(scene.id, next(matching, None))) is None:
        return scene
    offset = SENTINEL2.offset * bool(present)
    assets = {role: replace(asset, offset=offset) for role, asset in scene.assets.items()}
    return replace(scene, assets=assets, is_overridden=True)
