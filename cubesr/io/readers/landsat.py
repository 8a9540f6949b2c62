"""``open_landsat``: Landsat 4 to 9 Collection 2 Level-2, from STAC items, USGS's files or Earth Engine's exports."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pystac
import xarray as xr
from numpy.typing import NDArray

from cubesr.core.area import Area, get_lonlat_bounds, read_bounding_box
from cubesr.core.bands import SCL, get_band_role
from cubesr.core.metadata import drop_scaling
from cubesr.core.radiometry import BRIGHTEST_GROUND, HIGHEST_REFLECTANCE, get_raster_fields
from cubesr.core.times import Period
from cubesr.core.variables import chunk_by_date, list_images
from cubesr.errors import InputError, SourceError
from cubesr.io.readers.access import Settings, capture_settings, strip_token
from cubesr.io.readers.assets import read_file, read_headers
from cubesr.io.readers.composite import build_reflectance_cube, check_reading, skip_unusable
from cubesr.io.readers.files import (
    BUNDLES,
    IMAGES,
    BandOrder,
    Dates,
    exclude_files,
    find_files,
    make_date_lookup,
    make_undated_error,
    parse_day,
    parse_folder_day,
    unpack_bundles,
)
from cubesr.io.readers.grids import join_tiles
from cubesr.io.readers.scene import SATURATION, Asset, Header, Scene, with_packing
from cubesr.io.readers.search import Query, Source, find_item_scenes
from cubesr.io.readers.stac import get_href, parse_geobox, parse_item_crs
from cubesr.sensors import LANDSAT, LANDSAT_OLI, RGBN, Sensor

_USGS = "https://landsatlook.usgs.gov/stac-server"
_COLLECTIONS = {
    "earth-search": ["landsat-c2-l2"],
    "planetary-computer": ["landsat-c2-l2"],
    None: ["landsat-c2-l2", "landsat-c2l2-sr", "ls5_sr", "ls7_sr", "ls8_sr", "ls9_sr"],
}
_USGS_LOGIN = "https://landsatlook.usgs.gov/data/"  # these addresses answer with a login page
_MASKS = {"qa_pixel": SCL, "qa_radsat": SATURATION}
_SAMPLE_PX = 512

# A product's id, as in LC08_L2SP_047027_20201204_20210313_02_T1. Catalogs leave out the day of processing.
_PRODUCT = re.compile(
    r"L[COTEM]0\d_(?P<level>L[12][A-Z]{2})_(?P<tile>\d{6})_\d{8}(?:_(?P<processed>\d{8}))?_(?P<collection>0\d)_(?P<tier>\w\w)"
)
_MISSION = re.compile(r"(?<![a-z0-9])(?:l[cote]0?|landsat[-_ ]?|ls?)([45789])(?!\d)", re.IGNORECASE)
_BAND = re.compile(
    r"(?<![a-z0-9])(sr_b\d|qa_pixel|qa_radsat|red|green|blue|nir(?:08)?|swir\d+)(?![a-z0-9])", re.IGNORECASE
)
_COLLECTION_1_BAND = re.compile(r"sr_band\d|pixel_qa|(?<![a-z])bqa", re.IGNORECASE)
_OTHER_LAYER = re.compile(r"_ST_|_SR_(QA|CLOUD|ATMOS)")
_EXPORT_TILE = re.compile(r"-\d{10}-\d{10}$")  # as Earth Engine numbers the parts of a large image
_LEVEL_1_BAND = re.compile(r"b\d\d?", re.IGNORECASE)
_WANTED = "and open_landsat reads Collection 2 Level-2. Download the product whose id has L2SP or L2SR, and _02_."

# Bits of QA_PIXEL. Dilated cloud, cirrus and cloud are all cloud.
_FILL, _CLOUD, _SHADOW, _SNOW = 0b1, 0b1110, 1 << 4, 1 << 5
# Bits of QA_RADSAT besides those of the bands: a dropped pixel, and ground that terrain hides from the sensor.
_UNSEEN = 1 << 9 | 1 << 11


def open_landsat(
    source: Source,
    *,
    bbox: Area = None,
    datetime: Period | None = None,
    collection: str | None = None,
    max_cloud_cover: float | None = None,
    exclude: str | Iterable[str] = (),
    keep_tier2: bool = False,
    crs: str | int | None = None,
    bands: BandOrder | Literal["all"] | None = None,
    mission: int | None = None,
    dates: Dates | None = None,
    scale: float | None = None,
    engine: Literal["odc", "stackstac"] = "odc",
    chunks: int = 2048,
) -> xr.Dataset:
    """Open Landsat 4 to 9 Collection 2 Level-2 as a lazy cube.

    Parameters
    ----------
    source : str, path, list or pystac object
        ``"planetary-computer"``, ``"earth-search"`` or ``"usgs"``; any other STAC source that ``open_sentinel2``
        takes; or GeoTIFFs and ``.tar`` bundles, as a path, a pattern, a folder or a list.
    bbox : tuple, path or geometry, optional
        An area, as for ``open_sentinel2``. An API needs it; otherwise the default is all that the scenes cover.
    datetime : str or pair of dates, optional
        ``"1995"`` or ``"1990/2015"``. Both ends are included.
    collection : str, optional
        By default, the source's collections of Level-2 surface reflectance.
    max_cloud_cover : float, optional
        Leave out items with a higher percentage of cloud.
    exclude : str or list of str, optional
        The ids of items, or the names of files, to leave out. They may hold wildcards, as ``"LE07*"`` does.
    keep_tier2 : bool, default False
        Keep Tier 2 scenes, which can lie many pixels off, also where their path and row has Tier 1 scenes.
    crs : str or int, optional
        By default, the UTM zone whose scenes cover most of the area. Landsat uses the northern zones everywhere.
    bands : "all" or list of str, optional
        What to load besides the usual four: ``swir16`` and ``swir22``. For a file that does not name its bands, all
        of them in order, with None for any other: ``["SR_B2", "SR_B3", "SR_B4", "SR_B5", "QA_PIXEL"]``.
    mission : {4, 5, 7, 8, 9}, optional
        The satellite of the files whose names do not tell it. It decides which band a number means.
    dates : date or dict of str to date, optional
        When the files were taken, where their metadata and names do not say. A dict goes by file name.
    scale : float, optional
        What turns the files' numbers into reflectance with no offset, if they are neither USGS's nor reflectance.
    engine : {"odc", "stackstac"}, default "odc"
        The library that reads the pixels.
    chunks : int, default 2048
        The side of a Dask chunk, in pixels.

    Returns
    -------
    xarray.Dataset
        ``red``, ``green``, ``blue`` and ``nir`` as float32 reflectance with NaN for no data, and the quality bands
        as ``scl``, in Sentinel-2's classes. All are (time, y, x) on the native 30 m grid, with one step a solar day.
        If scenes were left out, the attribute ``skipped_items`` gives the reason for each, as JSON.

    Raises
    ------
    InputError
        If an option cannot be used as given.
    SourceError
        If the source cannot be read, or holds no usable scene. Level-1 and Collection 1 are not usable.
    ReadError
        If a file cannot be opened. For the files of STAC items, this is raised on computing.

    Examples
    --------
    >>> import cubesr.demo
    >>> cube = cubesr.open_landsat(cubesr.demo.make_landsat("town", years=[2012, 2013]))
    >>> list(cube), cube.rio.resolution()
    (['red', 'green', 'blue', 'nir', 'scl'], (30.0, -30.0))
    """
    check_reading(scale, engine, chunks)
    if mission not in (None, *LANDSAT):
        raise InputError(f"mission={mission!r} must be one of {list(LANDSAT)}, the Landsats that have Level-2.")
    order = _check_bands(bands)
    area, settings = None if bbox is None else read_bounding_box(bbox), capture_settings()
    query = Query(
        get_lonlat_bounds(area) if area else None, datetime, collection, exclude, max_cloud_cover, _COLLECTIONS
    )
    location = _USGS if isinstance(source, str) and source == "usgs" else source
    refused: dict[str, str] = {}
    if (files := find_files(location, (*IMAGES, *BUNDLES, ".gz"))) is not None:
        if max_cloud_cover is not None or collection is not None:
            raise InputError("max_cloud_cover= and collection= select STAC items. For files, use exclude=.")
        headers = read_headers(list(_list_rasters(exclude_files(files, query), query, refused)), settings)
        parts = [_with_units(part, settings) for part in _parse_headers(headers, order, mission, dates, scale, refused)]
        scenes = join_tiles(parts, lambda part: _EXPORT_TILE.sub("", part.id))
    elif any(option is not None for option in (mission, dates, scale)):
        raise InputError(
            "mission=, dates= and scale= describe files. STAC items tell these themselves: leave them out."
        )
    else:
        scenes = find_item_scenes(location, query, partial(_parse_item, refused=refused))
    if not (scenes := [scene for scene in scenes if scene.bands]) and refused:
        raise SourceError("{} {}".format(*next(iter(refused.items()))))
    if not scenes:
        raise SourceError(
            "No item or file is Landsat surface reflectance, with bands named as SR_B4 or red. Pass collection= a "
            "Level-2 collection, or put the band in the name of each one-band file."
        )
    if refused:
        name, defect = next(iter(refused.items()))
        warnings.warn(
            f"{len(refused)} scene(s) are left out (see attrs['skipped_items']). {name} {defect}", stacklevel=2
        )
    scenes = scenes if files is None else query.select_scenes(scenes, source)
    roles = _choose_roles(bands, scenes)
    scenes, skipped = skip_unusable([_select_assets(scene, roles) for scene in scenes], roles)
    unregistered = {} if keep_tier2 else _find_tier2(scenes)
    scenes, skipped = [scene for scene in scenes if scene.id not in unregistered], refused | skipped | unregistered
    cube = build_reflectance_cube(scenes, roles, source, skipped, area, crs, settings, engine=engine, chunks=chunks)
    return cube.assign_attrs(sensor=LANDSAT_OLI.name)


def translate_landsat(cube: xr.Dataset) -> xr.Dataset:
    """A cube that odc-stac, stackstac or Earth Engine loaded, as ``open_landsat`` gives it. Others stay as they are.

    Landsat is known by its ``qa_pixel``, or by names such as ``SR_B4``.
    """
    names = {name.lower(): name for name in list_images(cube)}
    is_numbered = any(name.startswith("sr_b") for name in names)
    if "qa_pixel" not in names and not is_numbered:
        return cube
    if (mission := _infer_mission(list(names))) is None and is_numbered:
        raise InputError(
            f"Which Landsat's bands are {list(names.values())}? Red is SR_B3 on Landsat 4, 5 and 7, and SR_B4 on 8 "
            "and 9. Rename them to red, green, blue and nir."
        )
    sensor, cube = LANDSAT.get(mission or 0, LANDSAT_OLI), chunk_by_date(cube, list(names.values()))
    layers: dict[str, Any] = {}
    for name in names.values():
        values = cube.variables[name]
        if (role := _find_role(name, sensor)) == SCL:
            layers[role] = values.dims, values.data.map_blocks(classify_qa_pixel, dtype=np.uint8), {}
        elif role in sensor.all_roles:
            layers[role] = values.dims, values.data.map_blocks(_decode_numbers, dtype=np.float32), {"nodata": np.nan}
    return drop_scaling(cube.drop_vars(names.values())).assign(layers).assign_attrs(sensor=sensor.name)


def _decode_numbers(values: NDArray[Any]) -> NDArray[np.float32]:
    """USGS's numbers as reflectance. Black is 7273, so values that a loader has scaled already are told apart."""
    scaled = np.where(values > HIGHEST_REFLECTANCE, values * LANDSAT_OLI.scale + LANDSAT_OLI.offset, values)
    is_fill = np.isclose(values, LANDSAT_OLI.offset) | (values == 0)
    return np.where(is_fill, np.nan, scaled).astype(np.float32)


def classify_qa_pixel(flags: NDArray[Any]) -> NDArray[np.uint8]:
    """QA_PIXEL as the classes of the SCL. Every seen pixel has some bit set, so 0 is one that an export masked."""
    bits, classes = _to_bits(flags), LANDSAT_OLI.mask
    cases = [(bits == 0) | (bits & _FILL > 0), bits & _CLOUD > 0, bits & _SHADOW > 0, bits & _SNOW > 0]
    return np.select(cases, [0, classes.cloud[0], classes.shadow[0], classes.snow], classes.unclassified).astype(
        np.uint8
    )


def _test_bits(flags: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    return (_to_bits(flags) & bits > 0).astype(np.uint8)


def _to_bits(flags: NDArray[Any]) -> NDArray[np.uint16]:
    """An export may hold floats, and its no-data may be NaN or negative."""
    return np.asarray(np.nan_to_num(flags).clip(0, np.uint16(2**16 - 1)), np.uint16)


def _check_bands(bands: BandOrder | str | None) -> BandOrder | None:
    """``bands`` as a list, which may be the order of a file's."""
    if bands is None or (isinstance(bands, str) and bands == "all"):
        return None
    if isinstance(bands, str) or not all(isinstance(name, str | None) for name in bands):
        raise InputError(f"bands={bands!r} must be 'all' or a list of names, such as ['swir16'].")
    return list(bands)


def _choose_roles(bands: BandOrder | str | None, scenes: Sequence[Scene]) -> list[str]:
    """The usual four, and those that ``bands`` adds."""
    known, sensors = LANDSAT_OLI.all_roles, {scene.sensor for scene in scenes}
    if isinstance(bands, str):
        return [role for role in known if role in RGBN or all(role in scene.assets for scene in scenes)]
    wanted = set(RGBN)
    for name in filter(None, bands or ()):
        meanings = {_find_role(name, sensor) for sensor in sensors}
        if len(meanings) > 1:
            raise InputError(f"{name} is another band on Landsat 8 and 9 than on 4 to 7. Name it as one of {known}.")
        if meanings == {None} and not _BAND.fullmatch(name):
            raise InputError(f"bands= names {name!r}. Use some of {known}, and None for a file's other bands.")
        wanted |= set(filter(None, meanings))
    return [role for role in known if role in wanted]


def _find_role(name: str, sensor: Sensor) -> str | None:
    numbered = {band.name.lower(): band.role for band in sensor.bands} | _MASKS
    return numbered.get(name.lower()) or get_band_role(name, sentinel2=False, roles=sensor.all_roles)


def _select_assets(scene: Scene, roles: Sequence[str]) -> Scene:
    """With ``roles`` and the masks, each of which knows how its bits are read."""
    assets = {role: scene.assets[role] for role in roles if role in scene.assets}
    if SCL in scene.assets:
        assets[SCL] = replace(scene.assets[SCL], to_classes=classify_qa_pixel)
    if SATURATION in scene.assets:
        saturated = sum(1 << (int(scene.sensor.get_band(role).name[-1]) - 1) for role in roles)
        assets[SATURATION] = replace(scene.assets[SATURATION], to_classes=partial(_test_bits, bits=saturated | _UNSEEN))
    return replace(scene, assets=assets)


def _find_tier2(scenes: Sequence[Scene]) -> dict[str, str]:
    """By id, the Tier 2 scenes of each path and row that has better ones."""
    products = {scene.id: match for scene in scenes if (match := _PRODUCT.search(scene.id))}
    registered = {product["tile"] for product in products.values() if product["tier"] == "T1"}
    return {
        name: "is Tier 2, and may lie many pixels off. Pass keep_tier2=True to use it."
        for name, product in products.items()
        if product["tier"] == "T2" and product["tile"] in registered
    }


def _describe_wrong_product(name: str, bands: Sequence[str] = ()) -> str | None:
    """What a scene is instead of Collection 2 Level-2, if its name or its bands' tell."""
    product = _PRODUCT.search(name)
    if (product and product["collection"] == "01") or _COLLECTION_1_BAND.search(" ".join([name, *bands])):
        return f"is Collection 1, which has other scales and quality bits, {_WANTED}"
    is_level_1 = sum(bool(_LEVEL_1_BAND.fullmatch(band)) for band in bands) > 1 and "QA_PIXEL" in bands
    if product["level"].startswith("L1") if product else is_level_1:
        return f"is Level-1, at the top of the atmosphere, {_WANTED}"
    return None


def _find_mission(*names: str) -> int | None:
    return next((int(match[1]) for name in names if (match := _MISSION.search(name))), None)


def _label_product(scene: Scene, name: str, mission: int | None) -> Scene:
    """With what tells the processings of one pass from other scenes."""
    product = _PRODUCT.search(name)
    tile, generated = (f"{mission} {product['tile']}", product["processed"] or "") if product else (name, "")
    return replace(scene, sensor=LANDSAT.get(mission or 0, LANDSAT_OLI), tile=tile, generated=generated)


def _parse_item(item: pystac.Item, outline: Scene, refused: dict[str, str]) -> Scene:
    """Other products and sensors give a scene without bands. The former are noted in ``refused``."""
    properties, assets = item.properties, {}
    names = " ".join([item.id, *(Path(strip_token(asset.href)).name for asset in item.assets.values())])
    if defect := _describe_wrong_product(names):
        refused[item.id] = defect
    if defect or not (mission := _find_mission(str(properties.get("platform")), names)):
        return outline
    for key, asset in item.assets.items():
        if role := _find_role(key, sensor := LANDSAT[mission]):
            href, fields = get_href(asset), asset.extra_fields
            if href.startswith(_USGS_LOGIN):
                href = fields.get("alternate", {}).get("s3", {}).get("href", href)
            declared = get_raster_fields(fields)
            scale = declared.get("scale", sensor.scale)
            offset = declared.get("offset", sensor.offset if scale == sensor.scale else 0)
            assets[role] = Asset(href, parse_geobox(properties | fields), scale=scale, offset=offset)
    scene = replace(outline, assets=assets, declared_crs=parse_item_crs(properties))
    return _label_product(scene, names, mission)


def _list_rasters(files: Sequence[str], query: Query, refused: dict[str, str]) -> Iterator[str]:
    """The files to open, those in bundles too. A product's files are judged by their names alone."""
    for href in unpack_bundles(files):
        name = Path(strip_token(href)).stem
        product = _PRODUCT.search(name)
        if defect := _describe_wrong_product(name):
            refused[product[0] if product else name] = defect
        elif not href.endswith(".gz") and not (product and (query.excludes(product[0]) or _OTHER_LAYER.search(name))):
            yield href


def _parse_headers(
    headers: Sequence[Header],
    order: BandOrder | None,
    mission: int | None,
    dates: Dates | None,
    scale: float | None,
    refused: dict[str, str],
) -> Iterator[Scene]:
    """One scene for the files whose paths differ only in the band."""
    groups: dict[tuple[Path, str], dict[str, tuple[Header, int]]] = defaultdict(dict)
    for header in headers:
        names = _name_bands(header, order)
        if defect := _describe_wrong_product(header.path.stem, names):
            refused[header.path.stem] = defect
            continue
        for index, name in enumerate(names):
            rest, band = _split_band(name)
            # Earth Engine's toBands() puts each image's id, with its date, before its bands.
            stem = rest if parse_day(rest) or name == header.path.stem else header.path.stem
            if band and groups[header.path.parent, stem].setdefault(band, (header, index)) != (header, index):
                raise SourceError(f"{header.path.name} gives {stem} a second {band}. Put a date in each band's name.")
    get_date = make_date_lookup(dates)
    for (folder, stem), bands in groups.items():
        first = next(iter(bands.values()))[0]
        told = (
            _find_mission(stem)
            or mission
            or _infer_mission([*bands, *first.descriptions])
            or _find_mission(folder.name)
        )
        if told is None and any(name.lower().startswith("sr_b") for name in bands):
            raise SourceError(
                f"Which Landsat took {first.path.name}? Red is SR_B3 on Landsat 4, 5 and 7, and SR_B4 on 8 and 9. "
                "Put it in the file's name, as LT05 or LC08, or pass mission=8 or the like."
            )
        given = [get_date(header.href) for header, _ in bands.values()]
        told_dates = parse_day(first.acquired), parse_day(stem), parse_folder_day(first.path)
        if not (time := next(filter(None, [*given, *told_dates]), None)):
            raise make_undated_error(first.path.name)
        scene = _label_product(Scene(stem if parse_day(stem) else f"{folder.name}/{stem}", time, {}), stem, told)
        assets = {
            role: _make_asset(*bands[name], role, scale) for name in bands if (role := _find_role(name, scene.sensor))
        }
        if told is None:  # the bits of saturation go by band number
            assets.pop(SATURATION, None)
        yield replace(scene, assets=assets)


def _split_band(name: str) -> tuple[str, str | None]:
    """A name without the last band in it, and that band."""
    if not (found := list(_BAND.finditer(name))):
        return name, None
    return (name[: found[-1].start()].rstrip("_.- ") + name[found[-1].end() :]).strip("_.- "), found[-1][0]


def _name_bands(header: Header, order: BandOrder | None) -> Sequence[str]:
    """By the file's name, its descriptions or ``order``. A picture or another product needs no names."""
    stem, described = header.path.stem, header.descriptions
    if header.count == 1:
        return [stem] if _BAND.search(stem) else described
    if header.dtype == "uint8" or any(map(_BAND.search, described)) or _describe_wrong_product(stem, described):
        return described
    if order is None or len(order) != header.count:
        raise SourceError(
            f"Which of the {header.count} bands of {header.path.name} are red, green, blue and nir? The file does not "
            "say. Name all of them in its order, with None for any other, as in bands=['blue', 'green', 'red', 'nir']."
        )
    return [name or "" for name in order]


def _infer_mission(bands: Sequence[str]) -> int | None:
    """One that numbers its bands as these are. Band 6 is thermal up to Landsat 7."""
    names = {name.upper() for name in bands}
    if names & {"SR_B6", "ST_B10", "SR_QA_AEROSOL"}:
        return 8
    return 5 if names & {"ST_B6", "SR_CLOUD_QA", "SR_ATMOS_OPACITY"} else None


def _make_asset(header: Header, index: int, role: str, scale: float | None) -> Asset:
    asset = header.make_asset(index)
    if role in _MASKS.values():
        return replace(asset, nodata=None)
    asset = with_packing(asset, header.path.name, header.dtype, header.scales[index], header.offsets[index], scale)
    if asset.scale is not None:
        return replace(asset, offset=asset.offset or 0.0)
    is_original = header.dtype == "uint16" and header.count == 1 and _PRODUCT.search(header.path.name)
    return replace(asset, scale=LANDSAT_OLI.scale, offset=LANDSAT_OLI.offset) if is_original else asset


def _with_units(scene: Scene, settings: Settings) -> Scene:
    """With the scale and offset of an export, which holds USGS's numbers or reflectance, by a sample of its pixels."""
    if not scene.is_doubtful or not {"red", "green"} <= set(scene.assets):
        return scene
    grid, sensor = scene.geobox.zoom_to(min(_SAMPLE_PX, max(scene.geobox.shape))), scene.sensor  # type: ignore[union-attr]
    values = read_file(scene, "green", grid, settings, sample=True)
    values = values[(values > 0) & (values != scene.assets["green"].nodata)]
    usual = np.median(values) if values.size else np.inf
    if BRIGHTEST_GROUND < usual < -0.85 * sensor.offset / sensor.scale:
        raise SourceError(
            f"The green of {scene.id} is about {usual:g}, which is neither reflectance nor USGS's numbers, where black "
            "is 7273. Pass scale= the factor that gives reflectance, such as scale=1e-4."
        )
    scale, offset = (sensor.scale, sensor.offset) if usual > BRIGHTEST_GROUND else (1.0, 0.0)
    bands = {role: replace(asset, scale=scale, offset=offset) for role, asset in scene.bands.items()}
    return replace(scene, assets={**scene.assets, **bands})
