"""Compare models by the land-cover maps that their images give, and write an HTML report."""

import argparse

import cubesr
from cubesr.cli.options import add_archive, add_common, add_sentinel2, archive_of, bbox_of, cube_around, source_of
from cubesr.errors import InputError

_NUMBERS = ("seeds", "epochs", "epoch_steps", "patience", "batch", "patch_px")
_PASSED = (*_NUMBERS, "learning_rate", "encoder", "weights", "device", "target", "test", "validation", "controls")
_SWITCHES = ("align", "harmonise", "lpips", "overwrite")
_MARGIN_DAYS = 60


def configure(parser: argparse.ArgumentParser) -> None:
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
    for name in _NUMBERS:
        add(f"--{name.replace('_', '-')}", type=int, metavar="N")
    add("--learning-rate", type=float)
    add_sentinel2(parser)
    add_archive(parser)


def _classes(words: list[str] | None) -> list[str] | dict[str, str | None] | None:
    if not words or not any("=" in word for word in words):
        return words
    if not all("=" in word for word in words):
        raise InputError(f"--classes {' '.join(words)} mixes NAME and VALUE=NAME. Use one form for all.")
    return {value: name or None for value, _, name in (word.partition("=") for word in words)}


def run(args: argparse.Namespace) -> None:
    from cubesr import landcover

    options = archive_of(args)
    cube = cube_around(
        cubesr.open_archive(bbox=bbox_of(args), resolution=2.5, **options), args, _MARGIN_DAYS, args.target
    )
    reference = cubesr.open_archive(like=cube, **options)
    source, classes = source_of(args.labels), _classes(args.classes)
    labels = landcover.open_labels(source, like=reference, classes=classes, column=args.column)
    given = {name: value for name in (*_PASSED, *_SWITCHES) if (value := getattr(args, name)) is not None}
    report = landcover.compare(cube, reference, labels, args.model, out=args.out, progress=not args.quiet, **given)
    if not args.quiet:
        print(f"{report}\n\nReport: {args.out}")
