"""The ``cubesr`` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import cubesr
from cubesr.errors import CubesrError, InputError

_UPSCALING = ("model", "revisits", "area", "geometry", "uncertainty", "device", "precision")
_ARCHIVE = ("resolution", "datetime", "collection", "asset", "dates", "nodata")
_MODEL = ("model", "size", "pretrained", "recipe", "device")
_SETTINGS = ("steps", "batch", "seed", "learning_rate", "loss", "perceptual", "max_days", "align", "tile_px")


def _upscale(args: argparse.Namespace) -> None:
    from cubesr.cube.area import polygon_of

    as_cog = args.output.lower().endswith((".tif", ".tiff"))
    storing = {name: True for name in ("append", "pack", "overviews") if getattr(args, name)}
    if as_cog and storing:
        raise InputError(f"--{next(iter(storing))} is for a Zarr store, and {args.output} would be a COG.")
    cube = cubesr.open_sentinel2(
        args.source,
        bbox=args.bbox or (args.area and polygon_of(args.area).to_crs("EPSG:4326").boundingbox),
        datetime=args.datetime,
        collection=args.collection,
        max_cloud_cover=args.max_cloud_cover,
        crs=args.crs,
        has_offset=args.has_offset,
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


def _train(args: argparse.Namespace) -> None:
    import pandas as pd

    from cubesr.training.settings import Settings

    given = {name: value for name in (*_MODEL, *_SETTINGS) if (value := getattr(args, name)) is not None}
    options = {name: getattr(args, name) for name in _ARCHIVE}
    options["bands"] = args.bands and [None if band == "-" else band for band in args.bands]
    source = args.archive[0] if len(args.archive) == 1 else args.archive
    cube, archive = None, cubesr.open_archive(source, bbox=args.bbox, **options)
    if args.sentinel2:
        reach, taken = pd.Timedelta(days=given.get("max_days", Settings.max_days)), archive.indexes["time"]
        period = (taken.min() - reach).date(), (taken.max() + reach).date()
        area = args.bbox or archive.rio.transform_bounds("EPSG:4326")
        cube = cubesr.open_sentinel2(args.sentinel2, bbox=area, datetime=period)
        archive = cubesr.open_archive(source, like=cube, **options)
    weights = cubesr.train(cube, archive, out=args.out, progress=not args.quiet, **given)
    if not args.quiet:
        print(f"Weights: {weights}")


def _demo(args: argparse.Namespace) -> None:
    from cubesr import demo

    store, picture = demo.run(args.folder, overwrite=args.overwrite)
    print(f"Store:   {store}\nPicture: {picture}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cubesr", description="Super-resolve Sentinel-2 to 2.5 m.")
    parser.add_argument("--version", action="version", version=cubesr.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    upscale = commands.add_parser("upscale", help="upscale an area from STAC to Zarr or a COG; run it again to resume")
    upscale.set_defaults(run=_upscale)
    add = upscale.add_argument
    add("source", help="earth-search, planetary-computer, copernicus, a STAC API's URL, a catalog or an item file")
    add("output", help="a Zarr store's path or URL, or a .tif path for a COG")
    add("--bbox", nargs=4, type=float, metavar=("WEST", "SOUTH", "EAST", "NORTH"), help="in degrees")
    add("--area", metavar="GEOJSON", help="a polygon; nothing outside it is computed")
    add("--datetime", help="the period to load, such as 2023 or 2023-04-01/2023-08-31")
    add("--target", action="append", help="the day to show; repeat for several (default: a clear day near the middle)")
    add("--model", default="sen4x", help="sen4x, sen4x-lite, a checkpoint's path or hf://owner/name (default: sen4x)")
    add("--revisits", type=int, help="how many dates to fuse (default: the model's own)")
    add("--geometry", default="auto", metavar="DAY", help="the day that a series is registered to, or own")
    add("--uncertainty", action="store_true", help="add a layer of the expected error")
    add("--collection", help="the STAC collection (default: the source's Level-2A)")
    add("--max-cloud-cover", type=float, metavar="PERCENT", help="leave out cloudier items")
    add("--crs", help="the output CRS (default: the items' UTM zone)")
    add("--has-offset", action=argparse.BooleanOptionalAction, help="whether all items carry +1000 (default: by item)")
    add("--device", help="a torch device (default: cuda, else mps, else cpu)")
    add("--precision", choices=["auto", "float32"], default="auto")
    add("--overwrite", action="store_true", help="replace the output if it holds something else")
    add("--append", action="store_true", help="add the targets to a series")
    add("--pack", action="store_true", help="store the bands in 16 bits")
    add("--overviews", action="store_true", help="add coarser levels to the store")
    add("--dry-run", action="store_true", help="tell the area, reads, size and time, and stop")
    add("--quiet", action="store_true", help="print nothing but errors")

    train = commands.add_parser("train", help="train a network on high-resolution imagery; run it again to resume")
    train.set_defaults(run=_train)
    add = train.add_argument
    add("archive", nargs="+", help="raster files, a folder, a pattern or a STAC source")
    add("--out", required=True, help="a folder for the run")
    add("--sentinel2", metavar="SOURCE", help="where to find real revisits, as for upscale (default: simulate them)")
    add("--bbox", nargs=4, type=float, metavar=("WEST", "SOUTH", "EAST", "NORTH"), help="in degrees")
    add("--resolution", type=float, default=2.5, metavar="METRES", help="of the output (default: 2.5)")
    add("--datetime", help="use only the archive's images of this period")
    add("--collection", help="the archive's STAC collection")
    add("--asset", help="the archive's STAC asset")
    add("--bands", nargs="+", help="the files' bands in order, such as blue green red nir; - skips one")
    add("--dates", metavar="DAY", help="when the files were taken, if they do not say")
    add("--nodata", type=float, help="the value of empty pixels, if the files do not say")
    add("--model", help="an architecture, or a checkpoint to go on from (default: sen4x)")
    add("--size", choices=["compact", "paper"])
    add("--pretrained", action=argparse.BooleanOptionalAction, help="start from shipped weights (default: if they fit)")
    add("--recipe", choices=["cubesr", "paper"])
    for name in ("steps", "batch", "seed", "max-days", "tile-px"):
        add(f"--{name}", type=int)
    add("--learning-rate", type=float)
    add("--loss", choices=["relative", "l1", "adversarial"])
    add("--perceptual", metavar="WEIGHTS", help="VGG-16 for the adversarial loss: a file or hf://owner/name")
    add("--align", action=argparse.BooleanOptionalAction, help="register each pair (default: yes)")
    add("--device", help="a torch device (default: cuda, else mps, else cpu)")
    add("--quiet", action="store_true", help="print nothing but errors")

    demo = commands.add_parser("demo", help="run the whole job on a synthetic town, offline")
    demo.set_defaults(run=_demo)
    demo.add_argument("folder", nargs="?", default="cubesr-demo", help="where to write (default: cubesr-demo)")
    demo.add_argument("--overwrite", action="store_true", help="replace the files of an earlier demo")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (CubesrError, OSError) as error:
        print(f"cubesr: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("cubesr: stopped. Run the same command to go on.", file=sys.stderr)
        return 130
    return 0
