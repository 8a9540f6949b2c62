"""Upscale an area from STAC or files to Zarr or a COG. Run it again to resume."""

import argparse
from typing import Any

import cubesr
from cubesr.cli.options import (
    STORING,
    add_common,
    add_model_check,
    add_sentinel2,
    add_storing,
    bbox_of,
    sentinel2_of,
    source_of,
)
from cubesr.errors import InputError

_UPSCALING = ("model", "revisits", "area", "geometry", "uncertainty", "device", "precision", "check_resolution")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    sources = "earth-search, planetary-computer, copernicus, a STAC API, catalog or item; or GeoTIFF, SAFE or NetCDF"
    add("source", nargs="+", help=f"{sources} files, a folder or a pattern")
    add("output", help="a Zarr store's path or URL, or a .tif path for a COG")
    add("--datetime", help="the period to load, such as 2023 or 2023-04-01/2023-08-31")
    add("--target", action="append", help="the day to show; repeat for several (default: a clear day near the middle)")
    add("--model", default="sen4x", help="sen4x, sen4x-lite, a checkpoint's path or hf://owner/name (default: sen4x)")
    add("--revisits", type=int, help="how many dates to fuse (default: the model's own)")
    add("--geometry", default="auto", metavar="DAY", help="the day that a series is registered to, or own")
    add("--uncertainty", action="store_true", help="add a layer of the expected error")
    add("--collection", help="the STAC collection (default: the source's Level-2A)")
    add("--max-cloud-cover", type=float, metavar="PERCENT", help="leave out cloudier items")
    add("--crs", help="the output CRS (default: the items' UTM zone)")
    add("--dates", metavar="DAY", help="when the files were taken, if they do not say")
    add("--engine", choices=["odc", "stackstac"], default="odc", help="the library that reads (default: odc)")
    add("--precision", choices=["auto", "float32"], default="auto")
    add("--dry-run", action="store_true", help="tell the area, reads, size and time, and stop")
    add_model_check(parser)
    add_common(parser)
    add_sentinel2(parser)
    add_storing(parser)


def run(args: argparse.Namespace) -> None:
    as_cog = args.output.lower().endswith((".tif", ".tiff"))
    storing = {name: True for name in STORING if getattr(args, name)}
    if as_cog and storing:
        raise InputError(f"--{next(iter(storing))} is for a Zarr store, and {args.output} would be a COG.")
    cube = cubesr.open_sentinel2(
        source_of(args.source),
        bbox=bbox_of(args),
        datetime=args.datetime,
        collection=args.collection,
        max_cloud_cover=args.max_cloud_cover,
        crs=args.crs,
        dates=args.dates,
        engine=args.engine,
        **sentinel2_of(args),
    )
    target = args.target[0] if args.target and len(args.target) == 1 else args.target
    options = {name: getattr(args, name) for name in _UPSCALING} | {"target": target}
    if args.dry_run:
        print(cubesr.dry_run(cube, **options))
        return
    fine = cubesr.upscale(cube, **options)
    write: Any = cubesr.to_cog if as_cog else cubesr.to_zarr
    write(fine, args.output, overwrite=args.overwrite, progress=not args.quiet, **storing)
    if not args.quiet:
        print(f"Wrote {fine.sizes['x']} x {fine.sizes['y']} pixels in {fine.rio.crs}, from {cube.sizes['time']} dates.")
