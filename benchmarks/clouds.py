"""Cloudy days on real Sentinel-2: python benchmarks/clouds.py IMAGERY [--sheets FOLDER]

Every date of the Flanders series is asked for, with its SCL and without.
"""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import rasterio
import xarray as xr
from scipy import ndimage

import cubesr
from cubesr.revisits.plan import plan_selection
from cubesr.sensors import RGBN

# The dates that look free of cloud, haze and shadow, by year and month. Model-labelled from a contact sheet.
CLEAR = {
    2017: {8: [27], 9: [26], 11: [2, 22], 12: [17]},
    2018: {
        1: [16, 19, 26],
        2: [5, 8, 10, 18, 25, 28],
        3: [25],
        4: [19, 26],
        5: [4, 6, 9, 11, 26],
        6: [23, 28, 30],
        7: [5, 8, 15, 23],
        8: [2, 7, 17],
        9: [1, 21, 26],
        10: [6, 8, 13, 21, 28],
        11: [17],
    },
}


def label(stored, times):
    y, x = (10.0 * np.arange(size) + 5 for size in stored.shape[-2:])
    bands = {band: (("time", "y", "x"), stored[:, index] / np.float32(1e4)) for index, band in enumerate(RGBN)}
    return xr.Dataset(bands, {"time": times.astype("M8[ns]"), "y": 5.6e6 - y, "x": 6e5 + x}).rio.write_crs(32631)


def upscale_every_date(cube):
    fine = cube.sr.upscale("sen4x-lite", target=cube.time.values, geometry="own")
    return fine.compute()


def smooth(cube):
    """(time, band, y, x) means of 3 x 3 pixels of 10 m."""
    return ndimage.uniform_filter(cube[list(RGBN)].to_dataarray().values.swapaxes(0, 1), (1, 1, 3, 3))


def score(cube, fine):
    days = cube.indexes["time"]
    clear = np.flatnonzero([day.day in CLEAR[day.year].get(day.month, []) for day in days])
    measured, shown = smooth(cube), smooth(fine[list(RGBN)].coarsen(y=4, x=4).mean())
    cloudy, spoilt = np.setdiff1d(np.arange(clear[0], clear[-1]), clear), []
    for step in cloudy:
        place = np.searchsorted(clear, step)
        nearby = measured[clear[max(place - 3, 0) : place + 3]]
        low, high = ndimage.minimum_filter(nearby.min(0), (1, 3, 3)), ndimage.maximum_filter(nearby.max(0), (1, 3, 3))
        red, _, blue, nir = shown[step]
        possible = (blue <= high[2] + 0.03) & ((nir >= 0.7 * low[3]) | (red >= 0.85 * low[0]))
        if possible.mean() < 0.99:
            spoilt.append(f"{days[step]:%F} ({1 - possible.mean():.0%})")
    hidden = float(fine.target_hidden[clear].mean())
    return f"{len(spoilt)} of {len(cloudy)} cloudy days spoilt {spoilt}; {hidden:.1%} of {len(clear)} clear days hidden"


def draw(path, panels, columns, **style):
    rows = -(-len(panels) // columns)
    figure, grid = plt.subplots(rows, columns, figsize=(1.3 * columns, 1.45 * rows), layout="constrained")
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, (title, image) in zip(grid.flat, panels.items(), strict=False):
        axes.imshow(image, **style)
        axes.set_title(title, fontsize=7, pad=1)
    figure.savefig(path, dpi=110)


def true_colour(image, white):
    return (np.nan_to_num(np.stack([image.red, image.green, image.blue], -1)) / white).clip(0, 1) ** 0.6


def draw_flanders(folder, name, cube, fine):
    dates = {f"{day:%F}": true_colour(fine.sel(time=day), 0.35) for day in fine.indexes["time"]}
    draw(folder / f"days, {name}.png", dates, 14)
    months = cube.sr.upscale("sen4x-lite", target="2017-11/2018-10", every="MS").compute()
    ndvi = (months.nir - months.red) / (months.nir + months.red)
    maps = {
        f"{day:%Y-%m}: {float(ndvi.sel(time=day).median()):.2f}": ndvi.sel(time=day) for day in ndvi.indexes["time"]
    }
    draw(folder / f"ndvi, {name}.png", maps, 6, cmap="RdYlGn", vmin=0, vmax=1)


def draw_austria(folder, sites):
    """The files have no dates, so they are taken as ten days apart."""
    panels = {}
    for site in sorted(sites.iterdir()):
        stored = []
        for path in sorted(site.glob("*.tif")):
            with rasterio.open(path) as file:
                stored.append(file.read())
        cube = label(np.array(stored), np.datetime64("2022-05-01") + 10 * np.arange(len(stored)))
        fine = cube.sr.upscale("bicubic", target=cube.time.values, geometry="own", revisits=1).compute()
        panels |= {f"{site.name} {step}": true_colour(fine.isel(time=step), 0.6) for step in range(len(stored))}
    draw(folder / "austria.png", panels, 16)


def time_detection(cube):
    """On the series mirrored to 1,024 px, for a clear and a cloudy target."""
    stored = np.pad(
        cube[list(RGBN)].to_dataarray().values.swapaxes(0, 1)[45:85] * 1e4, [(0, 0)] * 2 + [(0, 960)] * 2, "symmetric"
    )
    large = label(stored, cube.time.values[45:85])
    large["scl"] = ("time", "y", "x"), np.pad(cube.scl.values[45:85], [(0, 0), (0, 960), (0, 960)], "symmetric")

    def seconds(run):
        start = time.process_time()
        run()
        return time.process_time() - start

    for day in ("2018-05-06", "2018-06-25"):
        plans = [plan_selection(large, RGBN, n=8, targets=[day], detect_clouds=on) for on in (False, True)]
        without, detecting = (min(seconds(plan.compute_stacks) for _ in range(2)) for plan in plans)
        for model in ("sen4x", "sen4x-lite"):
            job = seconds(cubesr.upscale(large, model, target=day).compute)
            print(f"{day}, {model}: detection adds {(detecting - without) / (job - detecting + without):.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path)
    parser.add_argument("--sheets", type=Path, help="draw contact sheets and monthly NDVI maps here, and time nothing")
    args = parser.parse_args()
    file = np.load(args.imagery / "sentinel2/flanders.npz")
    bare = label(file["rgbn"], file["time"])
    classified = bare.assign(scl=(("time", "y", "x"), file["scl"]))
    for name, cube in {"with SCL": classified, "no SCL": bare}.items():
        fine = upscale_every_date(cube)
        print(f"{name}: {score(cube, fine)}")
        if args.sheets:
            draw_flanders(args.sheets, name, cube, fine)
    if args.sheets:
        draw_austria(args.sheets, args.imagery / "sentinel2/austria")
    else:
        time_detection(classified)
