"""The commands that write images: ``upscale`` and ``fill-gaps``."""

import argparse
import os.path
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xarray as xr

import cubesr
from cubesr.cli.advice import rename_keywords
from cubesr.cli.options import (
    OUTPUT_HELP,
    SENTINEL2_OPTIONS,
    add_archive,
    add_common,
    add_model_check,
    add_output,
    add_sentinel2,
    choose_writer,
    get_archive_options,
    get_extent,
    list_given,
    load_sentinel2,
    load_under_archive,
    parse_bands,
    parse_source,
    writes_cogs,
)
from cubesr.core.bands import ALL_ROLES, get_band_role
from cubesr.errors import InputError

_LOADING = ("datetime", "collection", "max_cloud_cover", "crs", "dates", "engine")
_UPSCALING = ("model", "revisits", "area", "geometry", "uncertainty", "device", "precision", "check_resolution")
_FINEST_BY_DEFAULT = 8
_DATE = re.compile(r"\d{4}[-\d:TZ+/ ]*(\.\d+Z?)?")


def _is_band(word: str) -> bool:
    return word == "-" or bool(re.fullmatch(r"\w+", word) and get_band_role(word, roles=ALL_ROLES))


def separate_lists(words: Sequence[str]) -> Iterator[str]:
    """Give each listed date and band a flag of its own, or the list would swallow a source and an output."""
    lists: dict[str, Callable[[str], object]] = {"--target": _DATE.fullmatch, "--bands": _is_band}
    words = list(words)
    while words:
        word = words.pop(0)
        if word in lists and words and not words[0].startswith("--"):
            yield f"{word}={words.pop(0)}"
            while words and lists[word](words[0]):
                yield f"{word}={words.pop(0)}"
        else:
            yield word


def configure_upscale(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    sources = "earth-search, planetary-computer, copernicus, a STAC API, catalog or item; or rasters, SAFE, NetCDF"
    add("source", nargs="+", help=f"{sources}, Zarr or zips, as files, a folder or a pattern")
    add("output", help=OUTPUT_HELP)
    add("--datetime", help="the period to load, such as 2023 or 2023-04-01/2023-08-31")
    periods = "days or periods to show, such as 2023-06-15, 2023-06 or 2023-06/2023-08"
    add("--target", nargs="+", action="extend", help=f"the {periods} (default: a clear day near the middle)")
    add("--every", metavar="FREQUENCY", help="divide the target, or all that is loaded, into periods; MS is months")
    meaning = "the 20 m bands to add: all, or some such as B8A B11; or a file's bands in order, where - skips one"
    add("--bands", dest="sentinel2_bands", nargs="+", action="extend", metavar="BAND", help=meaning)
    add("--max-days", type=float, metavar="DAYS", help="how far from the target a pixel may be (default: 90)")
    add("--model", default="sen4x", help="sen4x, sen4x-lite, a checkpoint's path or hf://owner/name (default: sen4x)")
    add("--revisits", type=int, help="how many dates to fuse (default: the model's own)")
    add("--geometry", default="auto", metavar="DAY", help="the day that a series is registered to, or own")
    add("--uncertainty", action="store_true", help="add a layer of the expected error")
    add("--collection", help="the STAC collection (default: the source's Level-2A)")
    add("--max-cloud-cover", type=float, metavar="PERCENT", help="leave out cloudier items")
    add("--crs", help="the output CRS (default: the items' UTM zone)")
    meaning = "when the files were taken, if they do not say; for a file of several images, days joined by commas"
    add("--dates", metavar="DAY", type=lambda text: text.split(","), help=meaning)
    add("--engine", choices=["odc", "stackstac"], help="the library that reads (default: odc)")
    add("--precision", choices=["auto", "float32"], default="auto")
    add("--dry-run", action="store_true", help="tell the area, reads, size and time, and stop")
    add_model_check(parser)
    add_common(parser, masks_area=True)
    add_sentinel2(parser)
    add_output(parser)


def _load_cube(args: argparse.Namespace) -> xr.Dataset:
    """Sentinel-2; or a saved cube of other imagery as it is, which is for the model to take or refuse."""
    from cubesr.io.readers.datasets import is_dataset, open_groups
    from cubesr.io.readers.scene import NotSentinel2Error

    source = parse_source(args.source)
    loading = {name: value for name in _LOADING if (value := getattr(args, name)) is not None}
    try:
        return load_sentinel2(source, args, bbox=get_extent(args), **loading)
    except NotSentinel2Error:
        is_saved = isinstance(source, str) and is_dataset(source)
        if not is_saved or list_given(args, (*_LOADING, *SENTINEL2_OPTIONS, "bbox", "exclude")):
            raise
        cube = next(iter(open_groups(str(source), mask_and_scale=True).values()), None)
        if cube is None:
            raise
    return cube.assign_attrs(export_resampling=args.export_resampling) if args.export_resampling else cube


def run_upscale(args: argparse.Namespace) -> None:
    """Upscale an area from STAC or files to Zarr or COGs. Run it again to resume."""
    from cubesr.core.cube import LAYERS

    write = choose_writer(args.output, args)
    cube = _load_cube(args)
    target = args.target[0] if args.target and len(args.target) == 1 else args.target
    options = {name: value for name in (*_UPSCALING, "every", "max_days") if (value := getattr(args, name)) is not None}
    options["target"] = target
    if args.dry_run:
        print(cubesr.dry_run(cube, **options))
        return
    fine = cubesr.upscale(cube, **options)
    write(fine)
    if not args.quiet:
        dates = f", from {cube.sizes['time']} dates" if "time" in cube.dims else ""
        bands = sum(name not in LAYERS for name in fine)
        print(f"Wrote {fine.sizes['x']} x {fine.sizes['y']} pixels of {bands} bands in {fine.rio.crs}{dates}.")
        for tags in _read_date_tags(args, fine.sizes.get("time", 1)) if "time" in fine.coords else ():
            filled = f"{float(tags['filled_share']):.1%} filled from outside the target"
            shown = f"shows {tags['dates'].replace(',', ', ')}; {filled}" if tags["dates"] else "no data"
            print(f"{tags['time'][:10]}: {shown}.")


def _read_date_tags(args: argparse.Namespace, steps: int) -> Iterator[dict[str, str]]:
    """What the last ``steps`` dates of the output show. Asking the lazy result would upscale it again."""
    import rasterio

    from cubesr.io.writers.cog import list_cogs, summarise_dates

    if writes_cogs(args.output, args):
        for path in list_cogs(args.output):
            with rasterio.open(path) as file:
                yield file.tags()
    else:
        stored = xr.open_zarr(os.path.expanduser(args.output), decode_timedelta=False)  # noqa: PTH111
        dates = [stored.isel(time=step) for step in range(-steps, 0)] if "time" in stored.dims else [stored]
        yield from map(summarise_dates, dates)


def configure_fill_gaps(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, help=OUTPUT_HELP)
    add("--sentinel2", metavar="SOURCE", help="where to find Sentinel-2, as for upscale")
    add("--landsat", metavar="SOURCE", help="where to find Landsat: a provider, STAC, a folder or a .tar bundle")
    add("--coarse", nargs="+", metavar="FILE", help="other coarse images: dated raster files, a folder or a pattern")
    add("--coarse-bands", nargs="+", metavar="BAND", help="their bands in order, if they do not say")
    add("--white", type=float, help="their value of white, if they are neither reflectance nor 0 to 255")
    add("--years", nargs=2, type=int, metavar=("FIRST", "LAST"), help="(default: those of the archive and --coarse)")
    add("--day", metavar="MM-DD", help="the day to show of a year with no sharp image (default: the archive's usual)")
    add("--geometry", choices=["cube", "archive"], default="cube", help="where filled years lie (default: cube)")
    add("--resolution", type=float, metavar="METRES", help="of the output (default: the archive's, at most 8x)")
    add("--model", default="auto", help="a name or a checkpoint, or none (default: sen4x for Sentinel-2, else none)")
    add_model_check(parser)
    add_common(parser)
    add_sentinel2(parser)
    add_archive(parser)
    add_output(parser)


def _guess_white(cube: Any) -> float:
    """It only sets the contrast that the networks see. The result keeps the files' unit."""
    from cubesr.core.radiometry import HIGHEST_REFLECTANCE, guess_white

    if guess_white(peak := float(cube.to_dataarray().max())) > 255:
        raise InputError(f"The coarse images reach {peak:g}. Give their value of white, such as --white 10000.")
    return 255 if peak > HIGHEST_REFLECTANCE else 1


def _load_satellites(archive: xr.Dataset, args: argparse.Namespace, period: str) -> Iterator[xr.Dataset]:
    """The cubes of the archive's ground, the finest first."""
    if args.sentinel2:
        yield load_under_archive(archive, args, period)
    if args.landsat:
        area = get_extent(args) or archive.rio.transform_bounds("EPSG:4326")
        yield cubesr.open_landsat(args.landsat, bbox=area, datetime=period, exclude=args.exclude)


def run_fill_gaps(args: argparse.Namespace) -> None:
    """Write one sharp image a year, from coarse images and an archive with gaps. Run it again to resume."""
    if bool(args.coarse) == bool(args.sentinel2 or args.landsat):
        raise InputError("Where are the coarse images? Give --sentinel2, --landsat or both, or else --coarse alone.")
    for source, names in (("sentinel2", (*SENTINEL2_OPTIONS, "export_resampling")), ("coarse", ("coarse_bands",))):
        if not getattr(args, source) and (unused := list_given(args, names)):
            raise InputError(f"{unused[0]} describes the images of --{source}, which is not given. Leave it out.")
    write = choose_writer(args.out, args)
    native = cubesr.open_archive(bbox=get_extent(args), **get_archive_options(args))
    years = args.years and range(args.years[0], args.years[1] + 1)
    if args.coarse:
        with rename_keywords(bands="coarse_bands"):
            cube = cubesr.open_archive(
                parse_source(args.coarse),
                bbox=get_extent(args),
                bands=parse_bands(args.coarse_bands),
                exclude=args.exclude,
            )
        args.white = _guess_white(cube) if args.white is None else args.white
        others = []
    else:
        first, last = args.years or native.indexes["time"].year[[0, -1]]
        years, (cube, *others) = range(first, last + 1), _load_satellites(native, args, f"{first}/{last}")
    coarse_m, sharp_m = (abs(image.rio.resolution()[0]) for image in (cube, native))
    usual = coarse_m / min(max(round(coarse_m / sharp_m), 1), _FINEST_BY_DEFAULT)
    resolution = usual if args.resolution is None else args.resolution
    archive = cubesr.open_archive(like=cube, resolution=resolution, **get_archive_options(args))
    model = None if args.model == "none" else args.model
    options = {name: getattr(args, name) for name in ("day", "geometry", "white", "device", "check_resolution")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cube has no image")
        series = cubesr.fill_gaps([cube, *others], archive, model=model, years=years, **options)
    if absent := series.indexes["time"].year[~series["has_coarse_image"].values].tolist():
        print(f"cubesr: There is no coarse image of {absent}, so they hold only observed pixels.", file=sys.stderr)
    write(series)
    if not args.quiet:
        sizes = series.sizes
        print(f"Wrote {sizes['time']} years of {sizes['x']} x {sizes['y']} pixels of {resolution:g} m.")
