"""Stable masks on real years: python benchmarks/stable.py IMAGERY

What alignment and the adaptive threshold bring, and the speed beside scikit-image called for each window.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import rioxarray  # noqa: F401
import xarray as xr
from quality import read
from skimage.metrics import structural_similarity

import cubesr

CHANGED, AROUND = np.s_[104:152, 104:152], np.s_[96:160, 96:160]


def mask_of(frames: np.ndarray, **options: object) -> np.ndarray:
    coords = {"time": [2016, 2018], "band": range(4), "y": -np.arange(frames.shape[2]), "x": np.arange(frames.shape[3])}
    return cubesr.stable_mask(xr.DataArray(frames, coords).rio.write_crs(32611), **options).values[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path)
    paths = sorted(parser.parse_args().imagery.glob("years/california/*_2016_*.tif"))[::4]
    sites = np.stack([read([path, path.with_name(path.name.replace("_2016_", "_2018_"))]) for path in paths])
    table = {}
    for shift, align, threshold in product((0, 3), (False, True), (0.5, "adaptive")):
        frames = sites.copy()
        frames[:, 1, :, *AROUND] = np.roll(sites, 1, 0)[:, 1, :, *AROUND]  # another site's ground
        frames[:, 1] = np.roll(frames[:, 1], shift, -1)
        masks = np.stack([mask_of(site, align=align, threshold=threshold) for site in frames])
        left = (masks.sum() - masks[:, *AROUND].sum()) / (masks.size - masks[:, *AROUND].size)
        table[shift, align, threshold] = {"ground left alone": left, "replaced ground": masks[:, *CHANGED].mean()}
    print(f"stable share of {len(sites)} sites, by added shift, align and threshold")
    print(pd.DataFrame(table).T.round(3).to_string())

    large, start = np.tile(sites[0], (1, 1, 8, 8)), time.perf_counter()
    mask_of(large)
    ours, start = (time.perf_counter() - start) / large[0, 0].size, time.perf_counter()
    for y, x in product(range(0, 249, 4), repeat=2):
        structural_similarity(*sites[0, ..., y : y + 8, x : x + 8] / 255, data_range=1, channel_axis=0)
    theirs = (time.perf_counter() - start) / 256**2
    print(f"{1e-6 / ours:.1f} million pixels a second, {theirs / ours:.0f}x scikit-image")


if __name__ == "__main__":
    main()
