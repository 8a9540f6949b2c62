"""Polygons and their properties, from files and from other libraries' objects."""

import json
import os
import re
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import shapely
from odc.geo import CRS

from cubesr.errors import InputError

LON_LAT = "EPSG:4326"
_WKT = re.compile(r"(MULTI)?(POLYGON|POINT|LINESTRING)\s*Z?\s*\(|GEOMETRYCOLLECTION", re.IGNORECASE)
_NUMBERS = re.compile(r"[-+\d\s.,;()\[\]eE]*\d[\s,;][-+\d\s.,;()\[\]eE]*")


class Features(NamedTuple):
    geometries: list[shapely.Geometry]  # valid and flat, with x before y
    properties: list[dict[str, Any]]
    crs: CRS


def read_features(source: Any, *, layer: str | None = None) -> Features:
    """The features of a source that have a geometry, in their order.

    The source is a vector file, such as GeoJSON, a GeoPackage or a shapefile; GeoJSON as a dict or as text; WKT;
    a box of four numbers, also as text; a shapely or odc geometry; a GeoDataFrame or GeoSeries; or a list of
    geometries. Without a CRS of its own, it is in longitude and latitude. ``layer`` picks one of a file's layers.
    """
    try:
        pairs, crs = _read(source, layer)
        kept = [(shape, fields) for shape, fields in pairs if shape is not None and not shape.is_empty]
        shapes = [shapely.make_valid(shapely.force_2d(shape)) for shape, _ in kept]
        return Features(shapes, [fields for _, fields in kept], CRS(str(crs or LON_LAT)))
    except InputError:
        raise
    except Exception as error:  # JSON, GDAL, GEOS and PROJ errors share no base class
        name = repr(os.fspath(source))[:200] if isinstance(source, str | os.PathLike) else type(source).__name__
        raise InputError(
            f"The polygons of {name} cannot be read ({type(error).__name__}: {error}). Give (west, south, east, "
            "north), GeoJSON, a GeoPackage, a shapely polygon or a GeoDataFrame."
        ) from None


def _read(source: Any, layer: str | None) -> tuple[list[tuple[Any, dict[str, Any]]], Any]:
    if isinstance(source, str):
        text = source.strip()
        if _WKT.match(text):
            return [(shapely.from_wkt(text), {})], None
        if text.startswith("{"):
            source = json.loads(text)
        elif _NUMBERS.fullmatch(text):
            source = [float(number) for number in re.findall(r"[^\s,;()\[\]]+", text)]
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser().resolve(strict=True)
        if path.suffix.lower() not in (".json", ".geojson"):
            return _layer_of(path, layer)
        source = json.loads(path.read_bytes())
    crs, document = getattr(source, "crs", None), getattr(source, "__geo_interface__", source)
    if isinstance(document, Mapping):
        named = document["crs"]["properties"]["name"] if document.get("crs") else None
        return [_feature(feature) for feature in document.get("features", [document])], crs or named
    parts = list(source)
    if all(isinstance(part, Real | str) for part in parts):
        return [(_box([float(part) for part in parts]), {})], crs
    if len(systems := {str(own) for part in parts if (own := getattr(part, "crs", None))}) > 1:
        raise InputError(f"The polygons are in several CRSs: {sorted(systems)}. Bring them to one.")
    return [_feature(getattr(part, "__geo_interface__", part)) for part in parts], next(iter(systems), None)


def _feature(feature: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    geometry = feature.get("geometry", feature)
    return geometry and shapely.geometry.shape(geometry), dict(feature.get("properties") or {})


def _box(numbers: list[float]) -> shapely.Geometry:
    if len(numbers) != 4:
        raise InputError(f"The box {numbers} must be four numbers: (west, south, east, north), in degrees.")
    west, south, east, north = numbers
    if not (west < east and south < north):
        raise InputError(
            f"The box {tuple(numbers)} is not (west, south, east, north) with west < east and south < north. "
            "Longitude comes first. Split an area that crosses the antimeridian."
        )
    return shapely.box(west, south, east, north)


def _layer_of(path: Path, layer: str | None) -> tuple[list[tuple[Any, dict[str, Any]]], Any]:
    import pyogrio.raw

    if layer is None:
        kinds = {str(name): str(kind) for name, kind in pyogrio.list_layers(path) if kind}
        names = [name for name, kind in kinds.items() if not re.search("Point|Line", kind)] or list(kinds)
        if len(names) != 1:
            raise InputError(
                f"{path.name} has the layers {names}, and one is needed. "
                f"Pass `geopandas.read_file({path.name!r}, layer=...)`, or save that layer by itself."
            )
        layer = names[0]
    meta, _, geometries, columns = pyogrio.raw.read(path, layer=layer)
    fields = {str(name): column.tolist() for name, column in zip(meta["fields"], columns, strict=True)}
    shapes = enumerate(shapely.from_wkb(geometries))
    return [(shape, {name: values[row] for name, values in fields.items()}) for row, shape in shapes], meta["crs"]
