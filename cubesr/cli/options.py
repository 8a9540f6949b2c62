"""Options that several commands share."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any

import pandas as pd
import xarray as xr

import cubesr

STORING = ("append", "pack", "overviews")


def add_common(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--bbox", nargs=4, type=float, metavar=("WEST", "SOUTH", "EAST", "NORTH"), help="in degrees")
    add("--area", metavar="FILE", help="polygons in any CRS: GeoJSON, a GeoPackage or a shapefile; or W,S,E,N")
    add("--device", help="a torch device (default: cuda, else mps, else cpu)")
    add("--quiet", action="store_true", help="print nothing but errors")


def add_model_check(parser: ArgumentParser) -> None:
    told = "run a model on pixels of another size than it was trained for"
    parser.add_argument("--no-check-resolution", dest="check_resolution", action="store_false", help=told)


def bbox_of(args: Namespace) -> Any:
    """What to load."""
    return args.bbox or args.area


def add_storing(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the output").add_argument
    add("--overwrite", action="store_true", help="replace the output if it holds something else")
    add("--append", action="store_true", help="add the dates to a series")
    add("--pack", action="store_true", help="store the bands in 16 bits")
    add("--overviews", action="store_true", help="add coarser levels to the store")


def add_archive(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the archive").add_argument
    add("archive", nargs="+", help="sharp images: raster files, a folder, a pattern or a STAC source")
    add("--datetime", help="use only the images of this period")
    add("--collection", help="the STAC collection")
    add("--asset", help="the STAC asset")
    add("--bands", nargs="+", help="the files' bands in order, such as blue green red nir; - skips one")
    add("--dates", metavar="DAY", help="when the files were taken, if they do not say")
    add("--nodata", type=float, help="the value of empty pixels, if the files do not say")


def archive_of(args: Namespace) -> dict[str, Any]:
    """Arguments of ``open_archive``."""
    plain = {name: getattr(args, name) for name in ("datetime", "collection", "asset", "dates", "nodata")}
    return plain | {"source": source_of(args.archive), "bands": bands_of(args.bands)}


def add_sentinel2(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("what the Sentinel-2 source does not say").add_argument
    add("--has-offset", action=BooleanOptionalAction, help="whether all scenes carry +1000 (default: by scene)")
    add("--sentinel2-bands", nargs="+", metavar="BAND", help="the files' bands in order, such as B02 B03 B04 B08")
    add("--reflectance-scale", type=float, metavar="FACTOR", help="what turns the files' numbers into reflectance")


def sentinel2_of(args: Namespace) -> dict[str, Any]:
    """Arguments of ``open_sentinel2``."""
    return {"has_offset": args.has_offset, "bands": bands_of(args.sentinel2_bands), "scale": args.reflectance_scale}


def cube_around(archive: xr.Dataset, args: Namespace, days: int, target: str | None = None) -> xr.Dataset:
    """Sentinel-2 of the archive's ground, within so many days of its dates or of ``target``."""
    from cubesr.core.dates import parse_date

    taken, reach = pd.DatetimeIndex([parse_date(target)] if target else archive["time"]), pd.Timedelta(days=days)
    return cube_under(archive, args, ((taken.min() - reach).date(), (taken.max() + reach).date()))


def cube_under(archive: xr.Dataset, args: Namespace, period: Any) -> xr.Dataset:
    """Sentinel-2 of the archive's ground."""
    area = bbox_of(args) or archive.rio.transform_bounds("EPSG:4326")
    return cubesr.open_sentinel2(args.sentinel2, bbox=area, datetime=period, **sentinel2_of(args))


def source_of(places: list[str]) -> str | list[str]:
    return places[0] if len(places) == 1 else places


def bands_of(names: list[str] | None) -> list[str | None] | None:
    return [None if name == "-" else name for name in names] if names else None
