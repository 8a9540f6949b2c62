"""The ``cubesr`` command."""

import argparse
import sys
from collections.abc import Sequence

import cubesr
from cubesr.cli import compare, demo, fill_gaps, train, upscale
from cubesr.errors import CubesrError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cubesr", description="Super-resolve satellite data cubes.")
    parser.add_argument("--version", action="version", version=cubesr.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {"upscale": upscale, "fill-gaps": fill_gaps, "train": train, "compare": compare, "demo": demo}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (CubesrError, OSError) as error:
        print(f"cubesr: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("cubesr: stopped." + " Run the same command to go on." * (args.run is not compare.run), file=sys.stderr)
        return 130
    return 0
