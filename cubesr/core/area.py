"""Areas of interest and labelled polygons, from files and from other libraries' objects."""

import json
import math
import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from odc.geo import CRS, Geometry
from rasterio.errors import NotGeoreferencedWarning
from rasterio.features import geometry_mask

from cubesr.core.grid import Grid, Window, full_window, shape_of
from cubesr.core.secrets import redact
from cubesr.errors import InputError

LON_LAT = "EPSG:4326"
_WKT = re.compile(r"(MULTI)?(POLYGON|POINT|LINESTRING)\s*Z?\s*\(|GEOMETRYCOLLECTION", re.IGNORECASE)
_NUMBERS = re.compile(r"[-+\d\s.,;()\[\]eE]*\d[\s,;][-+\d\s.,;()\[\]eE]*")
_URL = re.compile(r"\w\w+:/|/vsi")
_JSON = (".json", ".geojson")
_KML = ".kml"
_VECTOR_FILES = (*_JSON, _KML, ".shp", ".gpkg", ".gml", ".fgb", ".gdb")
_TEXT_FILES = (*_JSON, _KML, ".gml", ".xml", ".xsd", ".gfs", ".prj", ".cpg")
# What a zip may expand to. Parsing text takes many times its size in memory.
_MAX_ZIP_MB, _MAX_ZIP_TEXT_MB, _MAX_ZIP_FILES = 1000, 32, 10_000
# In degrees. A shape that keeps so near both sides of the antimeridian crosses it, and does not circle the Earth.
_NEAR_ANTIMERIDIAN, _TALLEST = 20, 30

_Records = tuple[list[tuple[Any, dict[str, Any]]], Any]  # pairs of a geometry and its properties, and their CRS


class Features(NamedTuple):
    geometries: list[shapely.Geometry]  # valid and flat, with x before y
    properties: list[dict[str, Any]]
    crs: CRS


def read_features(source: Any, *, layer: str | None = None) -> Features:
    """The features of a source that have a geometry, in their order.

    The source is a vector file, such as GeoJSON, KML, a GeoPackage or a shapefile, also zipped; GeoJSON as a dict or
    as text; WKT; a box of four numbers, also as text; a shapely or odc geometry; a GeoDataFrame or GeoSeries; or a
    list of geometries. Without a CRS of its own, it is in longitude and latitude, and across the antimeridian its
    longitudes run on past 180. ``layer`` picks one of a file's layers.
    """
    try:
        pairs, crs = _read(source, layer)
        kept = [(shape, fields) for shape, fields in pairs if shape is not None and not shape.is_empty]
        shapes, crs = [shapely.force_2d(shape) for shape, _ in kept], CRS(str(crs or LON_LAT))
        if crs.geographic and crosses_antimeridian(shapes):
            shapes = [wrap_longitudes(shape, 180) for shape in shapes]
        return Features([shapely.make_valid(shape) for shape in shapes], [fields for _, fields in kept], crs)
    except InputError:
        raise
    except Exception as error:  # JSON, GDAL, GEOS and PROJ errors share no base class
        is_path = isinstance(source, str | os.PathLike)
        name = repr(redact(os.fspath(source)).partition("?")[0][:200]) if is_path else type(source).__name__
        cause = error.strerror if isinstance(error, OSError) and error.strerror else redact(str(error))[:300]
    raise InputError(  # outside the handler, so that it holds no other error with a token in it
        f"The polygons of {name} cannot be read ({cause}). Give (west, south, east, north), GeoJSON, a GeoPackage, "
        "a shapely polygon or a GeoDataFrame."
    )


def crosses_antimeridian(shapes: Any) -> bool:
    """Whether shapes in degrees lie on both sides of 180, with longitudes that jump there."""
    lon, lat = shapely.get_coordinates(shapes).T
    distance = 180 - np.abs(lon)
    if not lon.size or not (lon.min() < 0 < lon.max() and 0 < distance.max() < _NEAR_ANTIMERIDIAN):
        return False
    return bool(np.ptp(lat) < _TALLEST)


def wrap_longitudes(shape: shapely.Geometry, centre: float) -> shapely.Geometry:
    """With each longitude within 180 degrees of ``centre``."""
    return shapely.transform(shape, lambda points: points - np.round((points - centre) / 360) * [360, 0])


def _read(source: Any, layer: str | None) -> _Records:
    if isinstance(source, str):
        text = source.strip()
        if _WKT.match(text):
            return [(shapely.from_wkt(text), {})], None
        if text.startswith("{"):
            source = json.loads(text)
        elif _NUMBERS.fullmatch(text):
            source = [float(number) for number in re.findall(r"[^\s,;()\[\]]+", text)]
    if isinstance(source, str | os.PathLike):
        _refuse_url(source)
        return _read_file(Path(source).expanduser().resolve(strict=True), layer)
    crs, document = getattr(source, "crs", None), getattr(source, "__geo_interface__", source)
    if isinstance(document, Mapping):
        named = document["crs"]["properties"]["name"] if document.get("crs") else None
        return [_parse_feature(feature) for feature in document.get("features", [document])], crs or named
    parts = list(source)
    if all(isinstance(part, Real | str) for part in parts):
        for part in parts:
            _refuse_url(part)
        return [(_parse_box([float(part) for part in parts]), {})], crs
    if len(systems := {str(own) for part in parts if (own := getattr(part, "crs", None))}) > 1:
        raise InputError(f"The polygons are in several CRSs: {sorted(systems)}. Bring them to one.")
    return [_parse_feature(getattr(part, "__geo_interface__", part)) for part in parts], next(iter(systems), None)


def _refuse_url(source: object) -> None:
    """Any part of a URL may be a token, so none is shown."""
    if _URL.match(str(source).strip()):
        raise InputError("Polygons are not read from a URL. Download the file, or pass `geopandas.read_file(url)`.")


def _parse_feature(feature: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    geometry = feature.get("geometry", feature)
    return geometry and shapely.geometry.shape(geometry), dict(feature.get("properties") or {})


def _parse_box(numbers: list[float]) -> shapely.Geometry:
    if len(numbers) != 4:
        raise InputError(f"The box {numbers} must be four numbers: (west, south, east, north), in degrees.")
    west, south, east, north = numbers
    if west > 0 > east and east + 360 - west < 180:
        east += 360  # across the antimeridian, as GeoJSON writes it
    if not (west < east and south < north):
        raise InputError(
            f"The box {tuple(numbers)} is not (west, south, east, north) with west < east and south < north. "
            "Longitude comes first."
        )
    return shapely.box(west, south, east, north)


def _read_file(path: Path, layer: str | None) -> _Records:
    if path.suffix.lower() == ".gz":
        raise InputError(f"{path.name} is compressed with gzip. Unpack it, and give the file in it.")
    if not zipfile.is_zipfile(path):
        return _read_layers([path], path.name, layer)
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
        _check_zip(archive.infolist(), path.name)
        archive.extractall(folder)  # which, unlike GDAL, stops at the sizes that were checked
        files = [file for file in Path(folder).rglob("[!.]*") if file.suffix.lower() in _VECTOR_FILES]
        return _read_layers(sorted(files), path.name, layer)


def _check_zip(members: list[zipfile.ZipInfo], name: str) -> None:
    total = sum(member.file_size for member in members) / 1e6
    text = sum(member.file_size for member in members if member.filename.lower().endswith(_TEXT_FILES)) / 1e6
    if total > _MAX_ZIP_MB or text > _MAX_ZIP_TEXT_MB or len(members) > _MAX_ZIP_FILES:
        raise InputError(
            f"{name} expands to {total:,.0f} MB in {len(members):,} file(s), and the limits are {_MAX_ZIP_TEXT_MB} MB "
            f"of XML or JSON, {_MAX_ZIP_MB:,} MB in all and {_MAX_ZIP_FILES:,} files. Save only the polygons that you "
            "need, as a GeoPackage."
        )


def _read_layers(files: list[Path], name: str, layer: str | None) -> _Records:
    """The one layer of polygons in ``files``. GDAL makes a layer of each folder of KML, so those are all read."""
    import pyogrio

    if len(files) == 1 and files[0].suffix.lower() in _JSON:
        return _read(json.loads(files[0].read_bytes()), None)
    kinds = {(file, str(own)): str(kind) for file in files for own, kind in pyogrio.list_layers(file) if kind}
    if layer is None:
        found = [key for key, kind in kinds.items() if not re.search("Point|Line", kind)] or list(kinds)
    else:
        found = [key for key in kinds if key[1] == layer]
    if not found or (len(found) > 1 and any(file.suffix.lower() != _KML for file, _ in found)):
        raise InputError(
            f"{name} has the layers {[own for _, own in found or kinds]}, and one of polygons is needed. "
            f"Pass `geopandas.read_file({name!r}, layer=...)`, or save that layer by itself."
        )
    layers = [_read_layer(*key) for key in found]
    return [pair for pairs, _ in layers for pair in pairs], layers[0][1]


def _read_layer(path: Path, layer: str) -> _Records:
    import pyogrio.raw

    meta, _, geometries, columns = pyogrio.raw.read(path, layer=layer)
    fields = {str(name): column.tolist() for name, column in zip(meta["fields"], columns, strict=True)}
    shapes = enumerate(shapely.from_wkb(geometries))
    return [(shape, {name: values[row] for name, values in fields.items()}) for row, shape in shapes], meta["crs"]


Area = Any  # what ``read_features`` takes
Bbox = tuple[float, float, float, float]
MAX_SIDE_KM = 600
SWAPPED = "Latitude and longitude seem to be swapped. Longitude comes first."
_KM_PER_DEGREE = 111.2
_SURROUNDINGS_PX = 5000

# rasterio silences this warning about its own scratch arrays, in a way that fails among threads.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module=r"rasterio\.(warp|features)")


def read_polygon(area: Area) -> Geometry:
    """The union of an area's polygons, in its own CRS."""
    geometries, _, crs = read_features(area)
    union = shapely.union_all(geometries)
    if not union.area:
        raise InputError("The area has no extent. Give a polygon, not points or lines.")
    if union.geom_type == "GeometryCollection":
        union = shapely.union_all([part for part in union.geoms if part.area])
    west, south, east, north = union.bounds
    x, y = max(-west, east - 180 if west < 180 else east), max(-south, north)
    if crs.geographic and (x > 180 or y > 90):
        remedy = (
            SWAPPED
            if max(-west, east) <= 90 and y <= 180
            else "Longitudes run from -180 to 180. For another CRS, give a file or a GeoDataFrame that names it."
        )
        raise InputError(f"The area's bounds {union.bounds} are not (west, south, east, north) in degrees. {remedy}")
    return Geometry(union, crs)


def read_bounding_box(area: Area) -> Geometry:
    """The bounding box of an area in its own CRS, if that is small enough to load."""
    box = read_polygon(area).envelope
    west, south, east, north = get_lonlat_bounds(box)
    check_area_size(_KM_PER_DEGREE * max(north - south, (east - west) * math.cos(math.radians((north + south) / 2))))
    return box


def reproject_outline(outline: Geometry, crs: Any) -> Geometry:
    """In another CRS, where its straight sides are curved. Across the antimeridian, longitudes run on past 180."""
    moved = Geometry(shapely.segmentize(outline.geom, outline.geom.length / 64), outline.crs).to_crs(crs)
    if moved.crs and moved.crs.geographic and crosses_antimeridian(moved.geom):
        return Geometry(wrap_longitudes(moved.geom, 180), moved.crs)
    return moved


def split_antimeridian(shape: shapely.Geometry) -> shapely.Geometry:
    """A shape in degrees with longitudes from -180 to 180, as STAC and GeoJSON need it."""
    world = shapely.box(-180, -90, 180, 90)
    return shape if world.covers(shape) else _clip_periodic(shape, world)


def _clip_periodic(shape: shapely.Geometry, box: shapely.Geometry) -> shapely.Geometry:
    """The parts of a shape in degrees that lie in ``box``, whichever side of the antimeridian each is written on."""
    parts = (shapely.affinity.translate(shape, turn).intersection(box) for turn in (-360, 0, 360))
    return shapely.union_all([part for part in parts if part.area])


def get_lonlat_bounds(outline: Geometry) -> Bbox:
    west, south, east, north = bounds = reproject_outline(outline, LON_LAT).geom.bounds
    if not np.isfinite(bounds).all():
        raise InputError(f"The area's bounds {outline.geom.bounds} are not on Earth in {outline.crs}. Check its CRS.")
    return west, south, east, north


def check_area_size(km: float) -> None:
    if km > MAX_SIDE_KM:
        raise InputError(
            f"The area is {km:,.0f} km across, and the limit is {MAX_SIDE_KM} km. Pass a smaller bbox, as "
            "(west, south, east, north)."
        )


def swap_axes(geometry: shapely.Geometry) -> shapely.Geometry:
    return shapely.transform(geometry, lambda points: points[:, ::-1])


def project_to_pixels(area: Area, grid: Grid) -> shapely.Geometry:
    """The part of an area that lies on ``grid``, as (column, row)."""
    polygon = read_polygon(area)
    # What lies far from the cube may have no place in its CRS.
    own = grid.geobox
    around = reproject_outline(own.pad(_SURROUNDINGS_PX).extent, polygon.crs).geom.envelope
    clip = _clip_periodic if polygon.crs and polygon.crs.geographic else shapely.intersection
    near = polygon.geom if around.contains(polygon.geom) else clip(polygon.geom, around)
    if near.area:
        flat = Geometry(near, polygon.crs).segmented(np.sqrt(near.area) / 64).to_crs(own.crs).geom  # type: ignore[arg-type]
        if grid.crs.is_geographic:
            flat = wrap_longitudes(flat, own.extent.geom.centroid.x)
        moved = shapely.affinity.affine_transform(flat, (~grid.transform).to_shapely())
        if (inside := clip_to_window(shapely.make_valid(moved), full_window(grid.shape))).area:
            return inside
    ground = reproject_outline(own.extent, polygon.crs).geom
    remedy = SWAPPED if swap_axes(polygon.geom).intersects(ground) else "Check the area's CRS and the cube's bbox."
    raise InputError(
        f"The area, with bounds {polygon.geom.bounds} in {polygon.crs}, lies outside the cube, which has "
        f"{tuple(round(side, 4) for side in ground.bounds)}. {remedy}"
    )


def clip_to_window(area: shapely.Geometry, window: Window, margin: int = 0) -> shapely.Geometry:
    ys, xs = window
    return area.intersection(shapely.box(xs.start - margin, ys.start - margin, xs.stop + margin, ys.stop + margin))


def rasterise_outside(area: shapely.Geometry, window: Window) -> NDArray[np.bool_]:
    """The pixels of a window that the area does not touch."""
    if not area.area:
        return np.ones(shape_of(window), bool)
    corner = Affine.translation(window[1].start, window[0].start)
    return geometry_mask([area.buffer(-1e-6)], shape_of(window), corner, all_touched=True)
