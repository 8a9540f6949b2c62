"""The ``cubesr`` command."""

import argparse
import sys
from collections.abc import Sequence

import cubesr
from cubesr.errors import CubesrError


def _upscale(args: argparse.Namespace) -> None:
    cube = cubesr.open_sentinel2(
        args.source,
        bbox=args.bbox,
        datetime=args.datetime,
        collection=args.collection,
        max_cloud_cover=args.max_cloud_cover,
        crs=args.crs,
        has_offset=args.has_offset,
    )
    target = args.target[0] if args.target and len(args.target) == 1 else args.target
    fine = cubesr.upscale(
        cube, args.model, target=target, revisits=args.revisits, device=args.device, precision=args.precision
    )
    write = cubesr.to_cog if args.output.lower().endswith((".tif", ".tiff")) else cubesr.to_zarr
    write(fine, args.output, overwrite=args.overwrite, progress=not args.quiet)
    if not args.quiet:
        print(f"Wrote {fine.sizes['x']} x {fine.sizes['y']} pixels in {fine.rio.crs}, from {cube.sizes['time']} dates.")


def _demo(args: argparse.Namespace) -> None:
    from cubesr import demo

    store, picture = demo.run(args.folder, overwrite=args.overwrite)
    print(f"Store:   {store}\nPicture: {picture}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cubesr", description="Super-resolve Sentinel-2 to 2.5 m.")
    parser.add_argument("--version", action="version", version=cubesr.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    upscale = commands.add_parser("upscale", help="upscale an area from STAC to Zarr or a COG")
    upscale.set_defaults(run=_upscale)
    add = upscale.add_argument
    add("source", help="earth-search, planetary-computer, copernicus, a STAC API's URL, a catalog or an item file")
    add("output", help="a Zarr store's path or URL, or a .tif path for a COG")
    add("--bbox", nargs=4, type=float, metavar=("WEST", "SOUTH", "EAST", "NORTH"), help="in degrees")
    add("--datetime", help="the period to load, such as 2023 or 2023-04-01/2023-08-31")
    add("--target", action="append", help="the day to show; repeat for several (default: a clear day near the middle)")
    add("--model", default="sen4x", help="a shipped model or a checkpoint's path (default: sen4x)")
    add("--revisits", type=int, help="how many dates to fuse (default: the model's own)")
    add("--collection", help="the STAC collection (default: the source's Level-2A)")
    add("--max-cloud-cover", type=float, metavar="PERCENT", help="leave out cloudier items")
    add("--crs", help="the output CRS (default: the items' UTM zone)")
    add("--has-offset", action=argparse.BooleanOptionalAction, help="whether all items carry +1000 (default: by item)")
    add("--device", help="a torch device (default: cuda, else mps, else cpu)")
    add("--precision", choices=["auto", "float32"], default="auto")
    add("--overwrite", action="store_true", help="replace the output if it exists")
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
    return 0
