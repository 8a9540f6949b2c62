"""Whole jobs, from local COGs to Zarr: python benchmarks/jobs.py WHAT FOLDER

Each job is a process of its own. FOLDER keeps the synthetic COGs between runs.

baseline: beside stackstac, map_overlap and SEN2SRLite (--peer). dates: 146 dates beside 24. memory: the peak
at several sizes. workers: one and two processes of a LocalCluster. series: twelve targets at once and one by one.
train: the peak memory of preparing real pairs and training on them. gaps: a missing year at 8x, by area.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

TARGET = "2023-06-15"
MONTHS = [f"2023-{month:02}-10" for month in range(1, 13)]


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def job(catalog: str, *, side: int | None = None, workers: int = 0, peer: str = "", **options: Any) -> dict[str, float]:
    """Seconds from opening the catalog to a closed store. Imports and a cluster's start are not in them."""
    import torch  # noqa: F401
    import xarray as xr

    import cubesr

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if workers:
            import distributed

            cluster = distributed.LocalCluster(n_workers=workers, threads_per_worker=1, dashboard_address=None)
            client = stack.enter_context(distributed.Client(stack.enter_context(cluster)))
            client.run(exec, "import cubesr.inference.runner, cubesr.io.readers.sentinel2, cubesr.io.writers.zarr")
        if peer:
            from contenders import by_hand

            start = time.perf_counter()
            by_hand(catalog, Path(peer), folder)
            return {"seconds": time.perf_counter() - start, "GB": peak_gb()}
        cubesr.open_sentinel2, cubesr.upscale, cubesr.to_zarr  # noqa: B018
        start = time.perf_counter()
        if "years" in options:
            cube = cubesr.open_archive(f"{catalog}/coarse")
            archive = cubesr.open_archive(f"{catalog}/sharp", like=cube, resolution=0.5)
            cube.sr.fill_gaps(archive, white=255, **options).sr.to_zarr(folder, progress=False)
            return {"seconds": time.perf_counter() - start, "GB": max(client.run(peak_gb).values())}
        cube = cubesr.open_sentinel2(catalog).isel(x=slice(side), y=slice(side))
        if "steps" in options:
            archive = cube.sr.upscale("bicubic", target=[TARGET], revisits=1)
            cubesr.train(cube, archive, out=folder, progress=False, **options)
            return {"seconds": time.perf_counter() - start, "GB": peak_gb()}
        cube.sr.upscale(**{"model": "sen4x-lite", "target": TARGET} | options).sr.to_zarr(folder, progress=False)
        seconds, memory = time.perf_counter() - start, max(client.run(peak_gb).values()) if workers else peak_gb()
        sample = xr.open_zarr(folder).isel(x=slice(0, 4000, 8), y=slice(0, 4000, 8))
        seen = {"clear revisits": sample.clear_revisits.mean(), "cloud left": (sample.blue > 0.45).mean()}
        return {"seconds": seconds, "GB": memory} | {name: float(value) for name, value in seen.items()}


def timed(label: str, catalog: Path, runs: int = 1, **options: Any) -> float:
    """The seconds of the fastest run."""
    command = [sys.executable, __file__, "job", json.dumps({"catalog": str(catalog)} | options)]
    result = min((json.loads(subprocess.check_output(command)) for _ in range(runs)), key=lambda r: r["seconds"])
    print(f"{label}: " + ", ".join(f"{value:.3g} {name}" for name, value in result.items()), flush=True)
    return result["seconds"]


def main(argv: list[str] | None = None) -> None:
    from scenes import catalog, yearly

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["baseline", "dates", "memory", "workers", "series", "train", "gaps"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", help="the folder of SEN2SRLite's weights")
    parser.add_argument("--side", type=int, nargs="+", help="in coarse pixels")
    parser.add_argument("--model", default="sen4x-lite")
    args = parser.parse_args(argv)
    sides = args.side or {
        "memory": [1000, 3162, 5796],
        "series": [1000],
        "dates": [1000],
        "train": [1422, 3162],
        "workers": [3162],
        "gaps": [560, 1770],
    }.get(args.what, [2016])
    side, model = max(sides), {"model": args.model}

    if args.what == "baseline":
        cogs = catalog(args.folder, side, 24)
        print(f"{timed('by hand', cogs, peer=args.peer) / timed('cubesr', cogs, **model):.2f}x as fast")
    elif args.what == "dates":
        few = timed("24 dates", catalog(args.folder, side, 24), 3, **model)
        many = timed("146 dates", catalog(args.folder, side, 146), 3, **model)
        overcast = timed("146 dates, 90% overcast", catalog(args.folder, side, 146, overcast=0.9), 3, **model)
        print(f"{many / few:.2f}x and {overcast / few:.2f}x the time")
    elif args.what == "memory":
        for each in sides:
            timed(
                f"{each**2 / 1e4:.0f} km2 on two workers", catalog(args.folder, side, 16), side=each, workers=2, **model
            )
    elif args.what == "workers":
        one, two = (timed(f"{n} worker(s)", catalog(args.folder, side, 16), workers=n, **model) for n in (1, 2))
        print(f"{one / two:.2f}x as fast")
    elif args.what == "gaps":
        for each in sides:
            timed(f"{16 * each**2 / 1e6:.0f} km2 on two workers", yearly(args.folder, each), workers=2, years=[2017])
    elif args.what == "train":
        for each in sides:
            timed(f"{each**2 / 1e4:.0f} km2", catalog(args.folder, side, 16), side=each, steps=50, **model)
    else:
        cogs = catalog(args.folder, side, 73)
        together = timed("12 targets", cogs, target=MONTHS, **model)
        alone = [timed(target, cogs, target=target, **model) for target in MONTHS[::4]]
        print(f"{4 * sum(alone) / together:.2f}x as fast as 12 such calls")


if __name__ == "__main__":
    print(json.dumps(job(**json.loads(sys.argv[2])))) if sys.argv[1:2] == ["job"] else main()
