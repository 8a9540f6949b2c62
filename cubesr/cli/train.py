"""Train a network on high-resolution imagery. Run it again to resume."""

import argparse

import cubesr
from cubesr.cli.options import add_archive, add_common, add_sentinel2, archive_of, bbox_of, cube_around
from cubesr.training.settings import RECIPES, Settings

_MODEL = ("model", "size", "pretrained", "recipe", "device")
_NUMBERS = ("steps", "batch", "seed", "max_days", "tile_px", "patch_px", "stride_px", "scale", "hold_out_year")
_SETTINGS = (*_NUMBERS, "learning_rate", "loss", "perceptual", "align", "masked_pairs")


def configure(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--out", required=True, help="a folder for the run")
    add("--sentinel2", metavar="SOURCE", help="where to find real revisits, as for upscale (default: simulate them)")
    add("--resolution", type=float, metavar="METRES", help="of the output (default: 2.5; with --scale, the files')")
    add("--model", help="an architecture, or a checkpoint to go on from (default: sen4x)")
    add("--size", choices=["compact", "paper"])
    add("--pretrained", action=switch, help="start from shipped weights (default: if they fit)")
    add("--recipe", choices=list(RECIPES))
    for name in _NUMBERS:
        add(f"--{name.replace('_', '-')}", type=int, metavar="N")
    add("--learning-rate", type=float)
    add("--loss", choices=["relative", "l1", "mse+ssim", "adversarial"])
    add("--perceptual", metavar="WEIGHTS", help="VGG-16 for the adversarial loss: a file or hf://owner/name")
    add("--align", action=switch, help="register each pair (default: yes)")
    add("--masked-pairs", action=switch, help="also pair each date with the others, where the ground is stable")
    add_common(parser)
    add_sentinel2(parser)
    add_archive(parser)


def run(args: argparse.Namespace) -> None:
    given = {name: value for name in (*_MODEL, *_SETTINGS) if (value := getattr(args, name)) is not None}
    usual = None if args.scale and not args.sentinel2 else 10 / (args.scale or 4)
    options = archive_of(args)
    options["resolution"] = usual if args.resolution is None else args.resolution
    cube, archive = None, cubesr.open_archive(bbox=bbox_of(args), **options)
    if args.sentinel2:
        cube = cube_around(archive, args, given.get("max_days", Settings.max_days))
        archive = cubesr.open_archive(like=cube, **options)
    weights = cubesr.train(cube, archive, out=args.out, progress=not args.quiet, **given)
    if not args.quiet:
        print(f"Weights: {weights}")
