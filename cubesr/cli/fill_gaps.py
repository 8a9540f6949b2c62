"""Write one sharp image a year to Zarr, from coarse images and an archive with gaps. Run it again to resume."""

import argparse
import sys
import warnings
from typing import Any

import cubesr
from cubesr.cli.options import (
    STORING,
    add_archive,
    add_common,
    add_model_check,
    add_sentinel2,
    add_storing,
    archive_of,
    bands_of,
    bbox_of,
    cube_under,
    source_of,
)
from cubesr.errors import InputError

_FINEST_BY_DEFAULT = 8


def configure(parser: argparse.ArgumentParser) -> None:
    add, one_of = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    add("--out", required=True, help="a Zarr store's path or URL")
    one_of("--sentinel2", metavar="SOURCE", help="where to find Sentinel-2, as for upscale")
    one_of("--coarse", nargs="+", metavar="FILE", help="other coarse images: dated raster files, a folder or a pattern")
    add("--coarse-bands", nargs="+", metavar="BAND", help="their bands in order, if they do not say")
    add("--white", type=float, help="their value of white, if they are neither reflectance nor 0 to 255")
    add("--years", nargs=2, type=int, metavar=("FIRST", "LAST"), help="(default: those of --coarse, else the archive)")
    add("--day", metavar="MM-DD", help="the day to show of a year with no sharp image (default: the archive's usual)")
    add("--geometry", choices=["cube", "archive"], default="cube", help="where filled years lie (default: cube)")
    add("--resolution", type=float, metavar="METRES", help="of the output (default: the archive's, at most 8x)")
    add("--model", default="auto", help="a name or a checkpoint, or none (default: sen4x for Sentinel-2, else none)")
    add_model_check(parser)
    add_common(parser)
    add_sentinel2(parser)
    add_archive(parser)
    add_storing(parser)


def _white_of(cube: Any) -> float:
    """It only sets the contrast that the networks see. The result keeps the files' unit."""
    from cubesr.core.values import HIGHEST_REFLECTANCE, white_for

    if white_for(peak := float(cube.to_dataarray().max())) > 255:
        raise InputError(f"The coarse images reach {peak:g}. Give their value of white, such as --white 10000.")
    return 255 if peak > HIGHEST_REFLECTANCE else 1


def run(args: argparse.Namespace) -> None:
    native = cubesr.open_archive(bbox=bbox_of(args), **archive_of(args))
    years = args.years and range(args.years[0], args.years[1] + 1)
    if args.sentinel2:
        first, last = args.years or native.indexes["time"].year[[0, -1]]
        years, cube = range(first, last + 1), cube_under(native, args, f"{first}/{last}")
    else:
        cube = cubesr.open_archive(source_of(args.coarse), bbox=bbox_of(args), bands=bands_of(args.coarse_bands))
        args.white = _white_of(cube) if args.white is None else args.white
    coarse_m, sharp_m = (abs(image.rio.resolution()[0]) for image in (cube, native))
    usual = coarse_m / min(max(round(coarse_m / sharp_m), 1), _FINEST_BY_DEFAULT)
    resolution = usual if args.resolution is None else args.resolution
    archive = cubesr.open_archive(like=cube, resolution=resolution, **archive_of(args))
    model = None if args.model == "none" else args.model
    options = {name: getattr(args, name) for name in ("day", "geometry", "white", "device", "check_resolution")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cube has no image")
        series = cubesr.fill_gaps(cube, archive, model=model, years=years, **options)
    if absent := series.indexes["time"].year[~series["has_coarse_image"].values].tolist():
        print(f"cubesr: There is no coarse image of {absent}, so they hold only observed pixels.", file=sys.stderr)
    storing = {name: getattr(args, name) for name in STORING}
    cubesr.to_zarr(series, args.out, overwrite=args.overwrite, progress=not args.quiet, **storing)
    if not args.quiet:
        sizes = series.sizes
        print(f"Wrote {sizes['time']} years of {sizes['x']} x {sizes['y']} pixels of {resolution:g} m.")
