"""Throughput on synthetic ground: python benchmarks/speed.py {memory,job,graph} [--peer FOLDER] [--side PX ...]

memory: arrays in memory, beside SEN2SRLite if given. job: the cubesr command from COGs to Zarr and to a
COG, start-up included. graph: the cost of planning a whole Sentinel-2 tile.
"""

import argparse
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from contenders import TARGET, ours, sen2srlite

import cubesr
from cubesr.demo.catalog import Pass, write_catalog, write_item
from cubesr.demo.town import observe_town
from cubesr.nn.hardware import best_device


def passes(side: int, dates: int) -> Iterator[Pass]:
    """The demo's town and clouds, repeated in space and time, five days apart around the target."""
    town = list(observe_town())
    for number, step in enumerate(range(-(dates // 2), dates - dates // 2)):
        scene = town[(step + 5) % len(town)]
        assert scene.scl is not None
        image = np.tile(scene.reflectance, (1, side // 128 + 1, side // 128 + 1))[:, :side, :side]
        image = image + np.random.default_rng(number).normal(0, 0.001, image.shape).astype(np.float32)
        scl = np.tile(scene.scl, (side // 128 + 1,) * 2)[: side // 2, : side // 2]
        when = pd.Timestamp(TARGET, tz="UTC") + pd.Timedelta(days=5 * step, hours=10)
        yield replace(scene, id=f"pass-{number}", time=when, reflectance=image, scl=scl)


def memory(side: int, peer: Path | None, rounds: int = 3) -> None:
    clear = [scene.reflectance for scene in passes(side, 20) if np.isin(scene.scl, (4, 5, 6)).all()]
    frames = np.stack(clear[:8])
    methods = {f"sen4x on {best_device()}": ours("sen4x"), "sen4x in float32": ours("sen4x", precision="float32")}
    if peer:
        methods["SEN2SRLite"] = sen2srlite(peer)
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(1 + rounds):  # in turns, the first as a warm-up
        for name, method in methods.items():
            start = time.perf_counter()
            method(frames)
            seconds[name].append(time.perf_counter() - start)
    rates = (f"{name} {side**2 / 1e4 / np.median(times[1:]):.1f}" for name, times in seconds.items())
    print(f"{side} px, km2/s: {', '.join(rates)}")


def job(side: int, dates: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        catalog = write_catalog(Path(folder), passes(side, dates), description="synthetic")
        for output in ("out.zarr", "out.tif"):
            command = [sys.executable, "-m", "cubesr", "upscale", str(catalog), f"{folder}/{output}"]
            start = time.perf_counter()
            process = os.posix_spawn(sys.executable, [*command, "--target", TARGET, "--quiet"], os.environ)
            _, status, usage = os.wait4(process, 0)
            assert status == 0
            seconds, peak = time.perf_counter() - start, usage.ru_maxrss / 2**20
            print(f"{side**2 / 1e4:.0f} km2, {dates} dates, {output}: {seconds:.1f} s, peak {peak:.1f} GiB")


def graph(side: int, dates: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        items = [write_item(Path(folder), scene) for scene in passes(2, dates)]
    for item in items:
        for key, asset in item.assets.items():
            asset.extra_fields["proj:shape"] = [side // 2 if key == "SCL" else side] * 2
    cubesr.open_sentinel2(items[0]).isel(x=[0], y=[0]).sr.upscale()  # imports
    start = time.perf_counter()
    tasks = dict(cubesr.open_sentinel2(items).sr.upscale(target=TARGET).__dask_graph__())
    seconds = time.perf_counter() - start
    print(f"{side} px, {dates} dates: {seconds:.2f} s, {len(tasks)} tasks, {len(pickle.dumps(tasks)) / 1e6:.1f} MB")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "job", "graph"])
    parser.add_argument("--peer", type=Path, help="the folder of SEN2SRLite's weights")
    parser.add_argument("--side", type=int, nargs="+", help="in 10 m pixels")
    parser.add_argument("--dates", type=int, default=73)
    args = parser.parse_args(argv)
    for side in args.side or {"memory": [224, 992, 1760], "job": [1000], "graph": [10_980]}[args.what]:
        if args.what == "memory":
            memory(side, args.peer)
        else:
            {"job": job, "graph": graph}[args.what](side, args.dates)


if __name__ == "__main__":
    main()
