"""The ``cubesr`` command."""

import argparse
import re
import sys
import warnings
from collections.abc import Sequence

import cubesr
from cubesr.cli.advice import translate_advice
from cubesr.cli.train import configure_compare, configure_train, run_compare, run_train
from cubesr.cli.upscale import configure_fill_gaps, configure_upscale, run_fill_gaps, run_upscale, separate_lists
from cubesr.errors import CubesrError


def configure_demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default="cubesr-demo", help="where to write (default: cubesr-demo)")
    parser.add_argument("--overwrite", action="store_true", help="replace the files of an earlier demo")


def run_demo(args: argparse.Namespace) -> None:
    """Run the whole job on a synthetic town, offline."""
    from cubesr import demo

    store, picture = demo.run(args.folder, overwrite=args.overwrite)
    print(f"Store:   {store}\nPicture: {picture}")


_COMMANDS = {
    "upscale": (configure_upscale, run_upscale),
    "fill-gaps": (configure_fill_gaps, run_fill_gaps),
    "train": (configure_train, run_train),
    "compare": (configure_compare, run_compare),
    "demo": (configure_demo, run_demo),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cubesr", description="Super-resolve satellite data cubes.")
    parser.add_argument("--version", action="version", version=cubesr.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (configure, run) in _COMMANDS.items():
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        configure(command)
        command.set_defaults(run=run, flags=re.findall(r"--[\w-]+", command.format_usage()))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    args = _parser().parse_args(list(separate_lists(words)) if words[:1] == ["upscale"] else words)

    def report(message: object, *_: object) -> None:
        print(f"cubesr: {translate_advice(str(message), args.flags)}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = report  # type: ignore[assignment]
            args.run(args)
    except (CubesrError, OSError) as error:
        report(error)
        return 1
    except KeyboardInterrupt:
        report("stopped." + " Run the same command to go on." * (args.run is not run_compare))
        return 130
    return 0
