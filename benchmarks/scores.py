"""The speed and the memory of evaluate: python benchmarks/scores.py [--side 4096]

PSNR, SSIM and MSE beside scikit-image in the same run, then the peak memory of lazy images of two sizes.
"""

import argparse
import time
import tracemalloc
from collections.abc import Callable

import dask
import dask.array as da
import numpy as np
import rioxarray  # noqa: F401
import xarray as xr
from skimage.metrics import mean_squared_error, peak_signal_noise_ratio, structural_similarity

from cubesr.metrics.scores import evaluate

THREE = ["psnr", "ssim", "mse"]


def images(side: int) -> tuple[xr.DataArray, xr.DataArray]:
    """An image and its reference, of four bands. Their chunks are made when they are needed."""
    truth, noise = (
        da.random.default_rng(seed).random((4, side, side), np.float32, chunks=(1, 1024, 1024)) for seed in (0, 1)
    )
    centres = 2.5 * (np.arange(side) + 0.5)
    coords = {"band": ["red", "green", "blue", "nir"], "y": -centres, "x": centres}
    return tuple(xr.DataArray(0.3 * each, coords).rio.write_crs(32631) for each in (truth + 0.2 * noise, truth))


def timed(work: Callable[[], object]) -> tuple[object, float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    return work(), time.perf_counter() - wall, time.process_time() - cpu


def speed(side: int) -> None:
    image, reference = dask.compute(*images(side))

    def theirs() -> list[float]:
        pair = reference.values, image.values
        return [
            peak_signal_noise_ratio(*pair, data_range=1),
            structural_similarity(*pair, data_range=1, channel_axis=0),
            mean_squared_error(*pair),
        ]

    expected, their_wall, their_cpu = timed(theirs)
    print(f"{side} px, 4 bands. scikit-image: {their_wall:.2f} s, {their_cpu:.2f} CPU s")
    for label, pair in {"NumPy": (image, reference), "Dask": (image.chunk(2048), reference.chunk(2048))}.items():
        scores, wall, cpu = timed(lambda pair=pair: evaluate(*pair, metrics=THREE).compute())
        off = np.abs(scores[THREE].to_dataarray().values / expected - 1).max()
        print(
            f"evaluate on {label}: {wall:.2f} s, {their_wall / wall:.1f}x as fast; "
            f"{cpu:.2f} CPU s, {their_cpu / cpu:.1f}x; scores differ by {off:.0e} of their value"
        )


def memory(side: int, metrics: list[str]) -> None:
    image, reference = images(side)
    cube = reference.coarsen(y=4, x=4).mean()
    scores = evaluate(image, reference, cube=cube, metrics=metrics)
    tracemalloc.start()
    _, wall, _ = timed(scores.compute)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{metrics} of {side} px ({2e-6 * image.nbytes:.0f} MB): at most {peak / 1e6:.0f} MB of arrays, {wall:.1f} s")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096, help="in pixels; memory is also measured at twice this")
    side = parser.parse_args(arguments).side
    speed(side)
    for metrics in (THREE, ["opensr"]):
        for size in (side, 2 * side):
            memory(size, metrics)


if __name__ == "__main__":
    main()
