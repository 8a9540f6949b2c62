"""The commands that train networks: ``train`` and ``compare``."""

import argparse

import cubesr
from cubesr.cli.options import (
    add_archive,
    add_common,
    add_sentinel2,
    get_archive_options,
    get_extent,
    load_near_dates,
    parse_source,
    shows_progress,
)
from cubesr.errors import InputError
from cubesr.sensors import SENTINEL2
from cubesr.training.settings import RECIPES, Settings

_MODEL = ("model", "size", "pretrained", "recipe", "segmenter", "device")
_NUMBERS = ("steps", "batch", "seed", "max_days", "tile_px", "patch_px", "stride_px", "scale", "hold_out_year")
_SETTINGS = (*_NUMBERS, "learning_rate", "loss", "perceptual", "align", "masked_pairs")
_SEGMENTER_NUMBERS = ("seeds", "epochs", "epoch_steps", "patience", "batch", "patch_px")
_PASSED = (
    *_SEGMENTER_NUMBERS,
    "learning_rate",
    "encoder",
    "weights",
    "device",
    "target",
    "test",
    "validation",
    "controls",
)
_SWITCHES = ("align", "harmonise", "lpips", "overwrite")
_MARGIN_DAYS = 60


def configure_train(parser: argparse.ArgumentParser) -> None:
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
    add("--loss", choices=["relative", "l1", "mse+ssim", "adversarial", "task"])
    add("--segmenter", metavar="FILE", help="a land-cover network, to tune for maps by the task loss")
    add("--perceptual", metavar="WEIGHTS", help="VGG-16 for the adversarial loss: a file or hf://owner/name")
    add("--align", action=switch, help="register each pair (default: yes)")
    add("--masked-pairs", action=switch, help="also pair each date with the others, where the ground is stable")
    add_common(parser)
    add_sentinel2(parser)
    add_archive(parser)


def run_train(args: argparse.Namespace) -> None:
    """Train a network on high-resolution imagery. Run it again to resume."""
    given = {name: value for name in (*_MODEL, *_SETTINGS) if (value := getattr(args, name)) is not None}
    usual = None if args.scale and not args.sentinel2 else SENTINEL2.pixel_m / (args.scale or 4)
    options = get_archive_options(args)
    options["resolution"] = usual if args.resolution is None else args.resolution
    cube, archive = None, cubesr.open_archive(bbox=get_extent(args), **options)
    if args.sentinel2:
        cube = load_near_dates(archive, args, given.get("max_days", Settings.max_days))
        archive = cubesr.open_archive(like=cube, **options)
    weights = cubesr.train(cube, archive, out=args.out, progress=shows_progress(args), **given)
    if not args.quiet:
        print(f"Weights: {weights}")


def configure_compare(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--sentinel2", required=True, metavar="SOURCE", help="where to find revisits, as for upscale")
    add("--labels", required=True, nargs="+", metavar="FILE", help="polygons, or rasters of class numbers")
    add("--out", required=True, metavar="FILE", help="the report, such as report.html")
    add("--model", nargs="+", default=["sen4x", "sen4x-lite"], help="names or checkpoints (default: sen4x sen4x-lite)")
    add("--classes", nargs="+", metavar="[VALUE=]NAME", help="the labels' classes from 0 on, or such as 10=forest")
    add("--column", help="the polygons' property that holds the class")
    add("--target", metavar="DAY", help="the day to upscale (default: the sharp image's)")
    add("--test", metavar="FILE", help="the area to score on (default: a tenth of the labelled tiles)")
    add("--validation", metavar="FILE", help="the area that stops training (default: a fifth)")
    add("--controls", nargs="*", metavar="MODEL", help="models that also get their own segmenters (default: bicubic)")
    add("--align", action=switch, default=True, help="move the sharp image onto the cube (default: yes)")
    add("--harmonise", action=switch, default=True, help="bring it to the cube's radiometry (default: yes)")
    add("--lpips", action="store_true", help="add LPIPS to the image scores")
    add("--overwrite", action="store_true", help="replace the report")
    add_common(parser)
    add = parser.add_argument_group("the segmenter").add_argument
    add("--encoder", help="swin, swin-t, swin-b, or such as timm/resnet18.a1_in1k (default: swin)")
    add("--weights", metavar="FILE", help="the encoder's: SATLAS's for swin-t and swin-b, or timm's")
    for name in _SEGMENTER_NUMBERS:
        add(f"--{name.replace('_', '-')}", type=int, metavar="N")
    add("--learning-rate", type=float)
    add_sentinel2(parser)
    add_archive(parser)


def _parse_classes(words: list[str] | None) -> list[str] | dict[str, str | None] | None:
    if not words or not any("=" in word for word in words):
        return words
    if not all("=" in word for word in words):
        raise InputError(f"--classes {' '.join(words)} mixes NAME and VALUE=NAME. Use one form for all.")
    return {value: name or None for value, _, name in (word.partition("=") for word in words)}


def run_compare(args: argparse.Namespace) -> None:
    """Compare models by the land-cover maps that their images give, and write an HTML report."""
    from cubesr import landcover

    options = get_archive_options(args)
    cube = load_near_dates(
        cubesr.open_archive(bbox=get_extent(args), resolution=2.5, **options), args, _MARGIN_DAYS, args.target
    )
    reference = cubesr.open_archive(like=cube, **options)
    source, classes = parse_source(args.labels), _parse_classes(args.classes)
    labels = landcover.open_labels(source, like=reference, classes=classes, column=args.column)
    given = {name: value for name in (*_PASSED, *_SWITCHES) if (value := getattr(args, name)) is not None}
    report = landcover.compare(
        cube, reference, labels, args.model, out=args.out, progress=shows_progress(args), **given
    )
    if not args.quiet:
        print(f"{report}\n\nReport: {args.out}")
