"""Options that several commands share."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr

import cubesr
from cubesr.cli.advice import rename_keywords
from cubesr.core.secrets import redact
from cubesr.errors import InputError

_FILE_SUFFIX = re.compile(r"(?<=[^/\\])\.[a-zA-Z][a-zA-Z0-9]{1,7}$")  # not the ".5m" of "hanoi-2.5m"
_TIFF = (".tif", ".tiff")
_ANSWERS = {"true": True, "yes": True, "false": False, "no": False}
SENTINEL2_OPTIONS = ("has_offset", "scene_has_offset", "sentinel2_bands", "reflectance_scale", "verify")
OUTPUT_HELP = "a Zarr store's path or URL; a .tif path for a COG; or with --cog, a folder for one COG a date"


def add_common(parser: ArgumentParser, *, masks_area: bool = False) -> None:
    """Where ``--area`` does not mask, it only says what to load, as ``--bbox`` does."""
    add = parser.add_argument
    place = add if masks_area else parser.add_mutually_exclusive_group().add_argument
    place("--bbox", nargs=4, type=float, metavar=("WEST", "SOUTH", "EAST", "NORTH"), help="in degrees")
    place("--area", metavar="FILE", help="polygons in any CRS: GeoJSON, a GeoPackage or a shapefile; or W,S,E,N")
    add("--exclude", nargs="+", default=(), metavar="ID", help="items or files to leave out; wildcards work")
    add("--device", help="a torch device (default: cuda, else mps, else cpu)")
    add("--quiet", action="store_true", help="print nothing but errors")


def add_model_check(parser: ArgumentParser) -> None:
    meaning = "run a model on pixels of another size than it was trained for"
    parser.add_argument("--no-check-resolution", dest="check_resolution", action="store_false", help=meaning)


def get_extent(args: Namespace) -> Any:
    """The ground to load."""
    return args.bbox or args.area


def shows_progress(args: Namespace) -> bool:
    return not args.quiet and os.environ.get("TQDM_DISABLE", "").lower() in ("", "0", "false")


def add_output(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the output").add_argument
    add("--overwrite", action="store_true", help="replace the output if it holds something else")
    add("--pack", action="store_true", help="store the bands in 16 bits")
    add("--append", action="store_true", help="add the dates to a Zarr store's series")
    add("--overviews", action="store_true", help="add coarser levels to a Zarr store")
    add("--cog", action="store_true", help="write a folder with one COG a date, and a STAC collection")
    add("--true-colour", action="store_true", help="write COGs of 8-bit red, green and blue, for a GIS or a web map")


def writes_cogs(output: str, args: Namespace) -> bool:
    return redact(output).rstrip("/").lower().endswith(_TIFF) or args.cog or args.true_colour


def choose_writer(output: str, args: Namespace) -> Callable[[xr.Dataset], None]:
    """The function that writes a result to ``output``, in the format that its name and the flags agree on."""
    shown = redact(output)
    suffix = match[0].lower() if (match := _FILE_SUFFIX.search(shown.rstrip("/"))) else ""
    is_tiff = suffix in _TIFF
    if suffix not in ("", ".zarr") and not is_tiff and not os.path.isdir(output):  # noqa: PTH112
        raise InputError(
            f"{shown} names a {suffix} file, which cubesr does not write. End the name in .zarr for a Zarr store, "
            "or in .tif for a COG, with --true-colour for a picture."
        )
    common = {"overwrite": args.overwrite, "pack": args.pack, "progress": shows_progress(args)}
    if not writes_cogs(output, args):
        return partial(cubesr.to_zarr, store=output, append=args.append, overviews=args.overviews, **common)
    if suffix == ".zarr":
        raise InputError(
            f"--cog and --true-colour write COGs, and {shown} names a Zarr store. Give a .tif or a folder."
        )
    if args.append or args.overviews:
        raise InputError(f"--append and --overviews are for a Zarr store, and {shown} would hold COGs.")
    return partial(cubesr.to_cog, path=output if is_tiff else f"{output}/", true_colour=args.true_colour, **common)


def add_archive(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the archive").add_argument
    add("archive", nargs="+", help="sharp images: raster files, a folder, a pattern or a STAC source")
    add("--datetime", help="use only the images of this period")
    add("--collection", help="the STAC collection")
    add("--asset", help="the STAC asset")
    add("--bands", nargs="+", help="the files' bands in order, such as blue green red nir; - skips one")
    add("--dates", metavar="DAY", help="when the files were taken, if they do not say")
    add("--nodata", type=float, help="the value of empty pixels, if the files do not say")


def get_archive_options(args: Namespace) -> dict[str, Any]:
    """Arguments of ``open_archive``."""
    plain = {name: getattr(args, name) for name in ("datetime", "collection", "exclude", "asset", "dates", "nodata")}
    return plain | {"source": parse_source(args.archive), "bands": parse_bands(args.bands)}


def add_sentinel2(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("what the Sentinel-2 source does not say")
    add, one_of = group.add_argument, group.add_mutually_exclusive_group().add_argument
    one_of("--has-offset", action=BooleanOptionalAction, help="whether the scenes in doubt carry +1000")
    meaning = "whether these scenes do, whatever their metadata says; an ID of '*' stands for all"
    one_of("--scene-has-offset", nargs="+", type=_parse_answer, metavar="ID=yes|no", help=meaning)
    add("--sentinel2-bands", nargs="+", metavar="BAND", help="the files' bands in order, such as B02 B03 B04 B08")
    add("--reflectance-scale", type=float, metavar="FACTOR", help="what turns the files' numbers into reflectance")
    meaning = "how an exporter warped the files (default: auto, which tells it from the pixels)"
    add("--export-resampling", choices=["auto", "nearest", "bilinear", "cubic", "none"], help=meaning)
    add("--verify", action="store_true", default=None, help="check every scene first, and record those left out")


def list_given(args: Namespace, names: Iterable[str]) -> list[str]:
    """The flags among these that the user gave."""
    return [f"--{name.replace('_', '-')}" for name in names if getattr(args, name) not in (None, ())]


def _parse_answer(word: str) -> tuple[str, bool]:
    scene, _, answer = word.rpartition("=")
    if not scene or answer.lower() not in _ANSWERS:
        raise ArgumentTypeError(f"{word!r} must be ID=yes or ID=no")
    return scene, _ANSWERS[answer.lower()]


def load_sentinel2(source: str | list[str], args: Namespace, **options: Any) -> xr.Dataset:
    options["has_offset"] = dict(args.scene_has_offset) if args.scene_has_offset else args.has_offset
    bands = "all" if args.sentinel2_bands == ["all"] else parse_bands(args.sentinel2_bands)
    options |= {"bands": bands, "scale": args.reflectance_scale}
    options |= {"export_resampling": args.export_resampling or "auto", "verify": bool(args.verify)}
    with rename_keywords(bands="sentinel2_bands" if "archive" in args else "bands", scale="reflectance_scale"):
        return cubesr.open_sentinel2(source, exclude=args.exclude, **options)


def load_near_dates(archive: xr.Dataset, args: Namespace, days: int, target: str | None = None) -> xr.Dataset:
    """Sentinel-2 of the archive's ground, within so many days of its dates or of ``target``."""
    from cubesr.core.times import parse_date

    taken, reach = pd.DatetimeIndex([parse_date(target)] if target else archive["time"]), pd.Timedelta(days=days)
    return load_under_archive(archive, args, ((taken.min() - reach).date(), (taken.max() + reach).date()))


def load_under_archive(archive: xr.Dataset, args: Namespace, period: Any) -> xr.Dataset:
    """Sentinel-2 of the archive's ground."""
    area = get_extent(args) or archive.rio.transform_bounds("EPSG:4326")
    return load_sentinel2(args.sentinel2, args, bbox=area, datetime=period)


def parse_source(places: list[str]) -> str | list[str]:
    return places[0] if len(places) == 1 else places


def parse_bands(names: list[str] | None) -> list[str | None] | None:
    return [None if name == "-" else name for name in ",".join(names).split(",")] if names else None
