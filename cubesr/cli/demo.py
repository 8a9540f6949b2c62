"""Run the whole job on a synthetic town, offline."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default="cubesr-demo", help="where to write (default: cubesr-demo)")
    parser.add_argument("--overwrite", action="store_true", help="replace the files of an earlier demo")


def run(args: argparse.Namespace) -> None:
    from cubesr import demo

    store, picture = demo.run(args.folder, overwrite=args.overwrite)
    print(f"Store:   {store}\nPicture: {picture}")
