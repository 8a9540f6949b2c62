"""Real Landsat 8 against real Sentinel-2: python benchmarks/landsat.py IMAGERY

Both saw one suburb in Flanders. Each clear Landsat date is sharpened to 10 m with the nearest Sentinel-2 dates that
are two months away, and compared with the Sentinel-2 image of the same days.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from clouds import CLEAR
from scipy import ndimage
from skimage.registration import phase_cross_correlation

from cubesr.gapfill.harmonise import plan_gains
from cubesr.io.readers.landsat import classify_qa_pixel
from cubesr.sensors import RGBN

SAME_DAYS, OTHER_DAYS = 2, 60  # how near the truth is to the Landsat date, and how far the lenders are at least
TONE_PX, EDGE_PX = 6, 4  # of 10 m. What is wider than the first is tone, in which the sensors differ.


def load_cubes(imagery):
    """Landsat with its quality band as classes, and the clear dates of Sentinel-2 on the same ground."""
    landsat, sentinel2 = (np.load(Path(imagery) / f"sentinel2/flanders{end}.npz") for end in ("-landsat", ""))
    y, x = sentinel2["y"][2:62], sentinel2["x"][1:61]

    def label(stored, times, y, x):
        values = np.where(stored > 0, stored / np.float32(1e4), np.nan).astype(np.float32)
        bands = {band: (("time", "y", "x"), values[:, index]) for index, band in enumerate(RGBN)}
        return xr.Dataset(bands, {"time": times.astype("M8[ns]"), "y": y, "x": x}).rio.write_crs(int(sentinel2["epsg"]))

    fine = label(sentinel2["rgbn"][..., 2:62, 1:61], sentinel2["time"], y, x)
    fine = fine.isel(time=[day.day in CLEAR[day.year].get(day.month, []) for day in fine.indexes["time"]])
    # The file has the bits of Collection 1, where shadow is bit 3 and cloud bit 5.
    old = landsat["pixel_qa"].astype(np.uint16)
    flags = (old > 1) * (1 << 6 | (old >> 3 & 1) << 4 | (old >> 5 & 1) << 3)
    coarse = label(landsat["rgbn"], landsat["time"], y[1::3], x[1::3])
    coarse["scl"] = ("time", "y", "x"), classify_qa_pixel(flags)
    return coarse.isel(time=~coarse.indexes["time"].normalize().duplicated()), fine


def to_array(image):
    return image[list(RGBN)].to_dataarray().values


def measure_error(image, truth):
    """The mean squared error of the detail, after the shift between the sensors is taken out."""
    detail, wanted = (each - ndimage.gaussian_filter(each, TONE_PX, axes=(1, 2)) for each in (image, truth))
    shift = phase_cross_correlation(wanted.sum(0), detail.sum(0), upsample_factor=8, normalization=None)[0]
    error = ndimage.shift(detail, (0, *shift), mode="nearest") - wanted
    return np.mean(error[:, EDGE_PX:-EDGE_PX, EDGE_PX:-EDGE_PX] ** 2)


def list_pairs(coarse, fine):
    """Each clear Landsat date that Sentinel-2 saw too, and the days from it to every date of Sentinel-2."""
    for day in coarse.indexes["time"][(coarse.scl == 7).all(["y", "x"]).values]:
        apart = (fine.indexes["time"].normalize() - day.normalize()).days.values
        if np.abs(apart).min() <= SAME_DAYS:
            yield day, apart


def score_dates(coarse, fine):
    """For each pair of dates, the gain in dB over cubic interpolation, with lenders and with none."""
    rows = {}
    for day, apart in list_pairs(coarse, fine):
        lenders = [*np.flatnonzero(apart <= -OTHER_DAYS)[-1:], *np.flatnonzero(apart >= OTHER_DAYS)[:1]]
        # Dated in the years around, they lend their detail and are not shown as observed.
        years = [day + pd.DateOffset(years=int(np.sign(apart[step]))) for step in lenders]
        archive, cube = fine.isel(time=lenders).assign_coords(time=years), coarse.sel(time=[day])
        truth = to_array(fine.isel(time=np.abs(apart).argmin()))
        cubic = ndimage.zoom(to_array(cube)[:, 0], (1, 3, 3), mode="nearest", grid_mode=True)
        rows[f"{day:%F}"] = {
            name: 10 * np.log10(measure_error(cubic, truth) / measure_error(to_array(filled)[:, 0], truth))
            for name, sharp in {"fill_gaps": archive, "with no sharp image": archive * np.nan}.items()
            for filled in [cube.sr.fill_gaps(sharp, years=day.year, geometry="archive")]
        }
    table = pd.DataFrame(rows).T
    return pd.concat([table, table.mean().to_frame("mean").T])


def score_tone(coarse, fine):
    """By how many percent Sentinel-2 is brighter on the same days, as it is and with gains fitted on other months."""
    rows = {"as measured": [], "harmonised": []}
    for day, apart in list_pairs(coarse, fine):
        others = coarse.isel(time=coarse.time.dt.month != day.month)
        same = coarse.sel(time=day), fine.isel(time=np.abs(apart).argmin())
        own, wanted = (to_array(image).mean((1, 2)) for image in same)
        rows["as measured"].append(wanted / own - 1)
        rows["harmonised"].append(wanted / (own * plan_gains(others, fine, RGBN).compute()) - 1)
    return pd.DataFrame({name: 100 * np.mean(steps, 0) for name, steps in rows.items()}, RGBN).T


def score_clouds(coarse):
    """The share of each date that QA_PIXEL hides, and that it and cloud detection hide together."""
    shares = {"QA_PIXEL": coarse.scl != 7, "with detection": coarse.sr.cloud_mask()}
    return pd.DataFrame({name: hidden.mean(["y", "x"]).to_series() for name, hidden in shares.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery")
    cubes = load_cubes(parser.parse_args().imagery)
    print(score_dates(*cubes).round(2), score_tone(*cubes).round(1), score_clouds(cubes[0]).round(2), sep="\n\n")
