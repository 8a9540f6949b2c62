"""Selection without the network, on clear dates in memory: python benchmarks/selection.py [--device cuda]

It times a process's first call, which on a GPU loads the kernels, and then a large one.
"""

import argparse
import time

import numpy as np
import torch
import xarray as xr
from scenes import clear_frames

from cubesr.revisits.plan import plan_selection
from cubesr.sensors import RGBN


def make_cube(side: int) -> xr.Dataset:
    frames, centres = clear_frames(side).astype(np.float32), 10.0 * np.arange(side) + 5
    days = np.datetime64("2023-06-01", "ns") + np.timedelta64(5, "D") * np.arange(len(frames))
    bands = {band: (("time", "y", "x"), frames[:, index]) for index, band in enumerate(RGBN)}
    return xr.Dataset(bands, {"time": days, "y": 5.6e6 - centres, "x": 5e5 + centres}).rio.write_crs(32631)


def select(cube: xr.Dataset, device: str) -> tuple[float, float]:
    """Seconds on the clock and of the CPU."""
    start = time.perf_counter(), time.process_time()
    plan_selection(cube, RGBN, n=8, targets=["2023-06-16"], halo=8, device=device).compute_stacks()
    if device.startswith("cuda"):
        torch.cuda.synchronize()
    return time.perf_counter() - start[0], time.process_time() - start[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--side", type=int, default=992)
    args = parser.parse_args()
    small, large = make_cube(256), make_cube(args.side)
    start = time.perf_counter()
    small.sr.upscale("sen4x-lite", target="2023-06-16", device=args.device).compute()
    print(f"first upscale of 256 px: {time.perf_counter() - start:.2f} s")
    seconds, cpu_seconds = np.min([select(large, args.device) for _ in range(3)], 0) * 1e6 / args.side**2
    print(f"selection, for a million pixels: {seconds:.2f} s, {cpu_seconds:.2f} CPU-s")
