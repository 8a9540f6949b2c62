"""Speed in memory: python benchmarks/speed.py WHAT [--peer FOLDER] [--side PX ...]

models: the shipped models through the accessor, beside SEN2SRLite if given. float32: the same in both precisions.
bands: with ten bands. paper: the paper-size network beside the paper's way of running it. patch: its time for one
64 px patch, as in the paper's Table 4. graph: the cost of planning a whole Sentinel-2 tile. start: that of importing.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from contenders import TARGET, bicubic, ours, paper_s_way, sen2srlite
from scenes import clear_frames, passes
from torch.utils.flop_counter import FlopCounterMode

import cubesr
from cubesr.demo.catalog import write_item
from cubesr.nn.hardware import choose_dtype, find_best_device
from cubesr.training.tiles import list_patch_starts

DEVICE = find_best_device()
SHIPPED = "sen4x", "sen4x-lite"


def in_turns(calls: dict[str, Callable[[], object]], rounds: int = 3, warm: bool = True) -> dict[str, float]:
    """The median seconds of each call."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(warm + rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: float(np.median(times[warm:])) for name, times in seconds.items()}


def ceiling() -> float:
    """The operations a second of a large matrix product, in the precision that the networks run in."""
    matrix = torch.rand(2048, 2048, device=DEVICE).to(choose_dtype(DEVICE))
    seconds = min(in_turns({"": lambda: float((matrix @ matrix)[0, 0])})[""] for _ in range(5))
    print(f"ceiling on {DEVICE} in {matrix.dtype}: {2 * 2048**3 / seconds / 1e9:.0f} GFLOP/s")
    return 2 * 2048**3 / seconds


def operations(network: torch.nn.Module) -> float:
    """For each input pixel, without any halo."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(torch.rand(1, 8, 4, 16, 16))
    return counter.get_total_flops() / 16**2


def report(side: int, seconds: dict[str, float], baseline: str) -> None:
    for name, taken in seconds.items():
        ratio = f", {seconds[baseline] / taken:.2f}x {baseline}" if baseline in seconds else ""
        print(f"{side} px, {name}: {side**2 / 1e4 / taken:.3g} km2/s{ratio}", flush=True)


def models(side: int, peer: Path | None, *, ten_bands: bool = False) -> None:
    frames, methods = clear_frames(side), {name: ours(name) for name in SHIPPED}
    if ten_bands:  # mixtures of the four, in blocks of 2 x 2
        mixed = np.einsum("cb,nbyx->ncyx", np.random.default_rng(0).dirichlet([1] * 4, 6), frames[..., ::2, ::2])
        frames = np.concatenate([frames, mixed.repeat(2, 2).repeat(2, 3)], 1, dtype=np.float32)
    methods |= {"SEN2SRLite": sen2srlite(peer, ten_bands=ten_bands)} if peer else {}
    calls = {name: partial(method, frames) for name, method in methods.items()}
    report(side, in_turns(calls, rounds=1 if ten_bands else 3), "SEN2SRLite")


def bands(side: int, peer: Path | None) -> None:
    models(side, peer, ten_bands=True)


def float32(side: int, _: object) -> None:
    frames = clear_frames(side)
    for name in SHIPPED:
        calls = {name: ours(name), "float32": ours(name, precision="float32")}
        report(side, in_turns({label: partial(call, frames) for label, call in calls.items()}), "float32")


def paper(side: int, _: object) -> None:
    """A strip of 256 px by ``side``, with untrained weights, which take as long as trained ones.

    Every patch of the paper's way costs the same, so it is timed on nine, before and after, and scaled up.
    """
    torch.manual_seed(0)
    network, frames = cubesr.models.build("sen4x", size="paper").eval(), clear_frames(max(side, 256))[..., :256, :side]
    fast, slow = ours(network), paper_s_way(network, DEVICE)
    small = frames[..., :64, :64]
    exact, rounded = ours(network, precision="float32")(small), fast(small)
    print(f"16 bits change the network's residual by {(rounded - exact).std() / (exact - bicubic(small)).std():.1%}")
    nine = partial(slow, frames[..., :160, :160])
    calls = {"before": nine, "cubesr": partial(fast, frames), "after": nine}
    seconds = in_turns(calls, rounds=1, warm=False)
    patches = len(list_patch_starts(256, 64, 48)) * len(list_patch_starts(side, 64, 48))
    seconds["the paper's way"] = (seconds.pop("before") + seconds.pop("after")) / 18 * patches
    report(round((256 * side) ** 0.5), seconds, "the paper's way")
    print(f"cubesr reaches {operations(network) * 256 * side / seconds['cubesr'] / ceiling():.0%} of the ceiling")


def patch(side: int, _: object) -> None:
    network, frames = cubesr.models.build("sen4x", size="paper").eval(), torch.rand(1, 8, 4, side, side, device=DEVICE)
    for dtype in (torch.float32, choose_dtype(DEVICE)):
        network.to(DEVICE, dtype, memory_format=torch.channels_last)
        with torch.inference_mode():
            seconds = in_turns({"": lambda: network(frames).cpu()})[""]
        print(f"one {side} px patch on {DEVICE} in {dtype}: {1000 * seconds:.1f} ms (the paper: 189.6 ms on a T4)")


def graph(side: int, _: object, dates: int = 73) -> None:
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


def start(*_: object) -> None:
    code = "import time, xarray, rioxarray; t = time.perf_counter(); import cubesr; print(time.perf_counter() - t)"
    seconds = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    print(f"import cubesr, after xarray and rioxarray: {np.median(seconds):.3f} s")


def main(argv: list[str] | None = None) -> None:
    sides = {models: [224, 992, 1760], float32: [992], bands: [416]}
    sides |= {paper: [1024], patch: [64], graph: [10_980], start: [0]}
    runs = {run.__name__: run for run in sides}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=runs)
    parser.add_argument("--peer", type=Path, help="the folder of SEN2SRLite's weights")
    parser.add_argument("--side", type=int, nargs="+", help="in 10 m pixels")
    args = parser.parse_args(argv)
    for side in args.side or sides[runs[args.what]]:
        runs[args.what](side, args.peer)


if __name__ == "__main__":
    main()
