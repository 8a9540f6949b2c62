"""Gap filling on years/california: python benchmarks/gaps.py WHAT IMAGERY [--model RDN2_M]

2020 is filled from its block means and the sharp images of 2016 and 2018. No shipped network saw it, and the one of
gap filling saw no year of Riverside.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import years
from quality import simulate
from scipy import ndimage

import cubesr

# As far as any image is moved, so that no scored pixel comes from beyond a site.
TRIM_PX = 8


def filled(site, scale=8, lenders=(0, 1), blur=0, **options):
    """The last year of (year, band, y, x)."""
    seen = ndimage.gaussian_filter(site[2:], (0, 0, blur * scale, blur * scale))
    cube = years.coarse_cube(seen, years.YEARS[2:], scale)
    archive = years.as_cube(site[list(lenders)], [years.YEARS[number] for number in lenders])
    return years.values(cube.sr.fill_gaps(archive, **options))[:, 0]


def upscaled(site, model, scale=8, blur=0):
    seen = ndimage.gaussian_filter(site[2:], (0, 0, blur * scale, blur * scale))
    cube = years.coarse_cube(seen[:, np.arange(4) % site.shape[1]], years.YEARS[2:], scale)
    return years.values(cube.sr.upscale(model))[: site.shape[1]]


def row(label, sites, method, **sensor):
    bicubic = cubesr.models.build("bicubic", scale=sensor.get("scale", 8))
    scores = [
        [years.scores(output, site[2]) for output in (method(site, **sensor), upscaled(site, bicubic, **sensor))]
        for site in sites
    ]
    (ssim, psnr, _), (base_ssim, base_psnr, _) = np.transpose(scores, (1, 2, 0))
    gain = psnr - base_psnr
    cells = f"{gain.mean():+.2f} | {np.median(gain):+.2f} | {gain.min():+.2f} | {ssim.mean():.3f}"
    print(f"| {label} | {cells} | {base_ssim.mean():.3f} |", flush=True)


def head(sites):
    print(
        f"{len(sites)} sites\n| | dB over bicubic | median | worst site | SSIM | bicubic's |\n|---|---|---|---|---|---|"
    )


def quality(named, model):
    head(sites := list(named.values()))
    row("`fill_gaps`", sites, filled)
    if model:
        row("RDN_2_M alone", sites, lambda site: upscaled(site, model))
        row("`fill_gaps(model=RDN_2_M)`", sites, lambda site: filled(site, model=model))
    row("from 2018 alone", sites, lambda site: filled(site, lenders=[1]))
    row("with no sharp pixel", sites, lambda site: filled(np.stack([site[0] * np.nan, *site[1:]]), lenders=[0]))
    row("three bands", [site[:, :3] for site in sites], filled)
    row("soft optics", sites, filled, blur=0.45)
    row("4x", sites, filled, scale=4)


def shifted(named, _):
    rng = np.random.default_rng(0)

    def moved(site, low, high):
        turns, lengths = rng.uniform(0, 2 * np.pi, 2), rng.uniform(low, high, 2)
        shifts = [(0, r * np.sin(turn), r * np.cos(turn)) for turn, r in zip(turns, lengths, strict=True)]
        lenders = [ndimage.shift(image, shift, mode="mirror") for image, shift in zip(site, shifts, strict=False)]
        return np.stack([*lenders, site[2]])[..., TRIM_PX:-TRIM_PX, TRIM_PX:-TRIM_PX]

    head(sites := [site for name, site in named.items() if name.startswith("riverside")])
    for low, high in [(0, 0), (2, 3), (6, 8)]:
        row(f"shifted by {low} to {high} px", [moved(site, low, high) for site in sites], filled)


def change(named, _):
    """A gabled roof, light or dark, stands in the sharp years alone or in 2020 alone."""
    rng, sites = np.random.default_rng(0), list(named.values())[::3]
    plain = [filled(site) for site in sites]
    print("| Side | Ghost of an old one | worst | RMS | Missing of a new one | bicubic |\n|---|---|---|---|---|---|")
    bicubic = cubesr.models.build("bicubic", scale=8)
    for side in (8, 16, 24, 40):
        shares = []
        for number, (site, without) in enumerate(zip(sites, plain, strict=True)):
            y, x = rng.integers(40, 176, 2)
            plot = np.s_[:, y : y + side, x : x + side]
            roof = np.full((4, side, side), (0.9, 0.1)[number % 2], "float32")
            roof[:, : side // 2] -= 0.06
            contrast = roof - site[2][plot]
            before, after = site.copy(), site.copy()
            before[:2, *plot], after[2, *plot] = roof, roof
            shown = [filled(before) - without, filled(after) - site[2], upscaled(after, bicubic) - site[2]]
            shares.append([(image[plot] * contrast).sum() / (contrast**2).sum() for image in shown])
            # An outline has no mean, so it is measured between a light and a dark roof.
            before[:2, *plot] = 0.94 - roof
            outline = (shown[0] + without - filled(before))[:, y - 4 : y + side + 4, x - 4 : x + side + 4]
            shares[-1].append(np.sqrt((outline**2).sum() / ((2 * roof - 0.94) ** 2).sum()))
        ghost, new, blurred, rms = np.transpose(shares)
        cells = (np.abs(ghost).mean(), np.abs(ghost).max(), rms.mean(), 1 - new.mean(), 1 - blurred.mean())
        print(f"| {side} px | {' | '.join(f'{cell:.1%}' for cell in cells)} |", flush=True)


def sentinel2(named, _):
    """The sites side by side at 2.4 m, taken for 2.5 m. 2020 is eight simulated revisits, and the archive is 8-bit."""
    pooled = [site.reshape(3, 4, 64, -1, 64, site.shape[-1] // 64).mean((3, 5)) for site in named.values()]
    across = int(len(pooled) ** 0.5)
    display = years.mosaic(pooled[: across**2], across)
    frames, truth = simulate([0.02 + 0.4 * display[2] ** 2] * 8)
    cube = years.as_cube(frames, [2020] * 8, 10).assign_coords(time=pd.date_range("2020-07-01", periods=8, freq="5D"))
    archive = years.as_cube((255 * display[:2]).round(), years.YEARS[:2], 2.5)
    results = {
        "bicubic": cube.sr.upscale("bicubic", target=["2020-07-01"]),
        "sen4x": cube.sr.upscale(target=["2020-07-01"]),
        "fill_gaps": cube.sr.fill_gaps(archive, years=2020),
        "fill_gaps(model=None)": cube.sr.fill_gaps(archive, model=None, years=2020),
    }
    scores = {name: years.psnr(years.values(result)[:, 0], truth) for name, result in results.items()}
    print(", ".join(f"{name} {psnr - scores['bicubic']:+.2f} dB" for name, psnr in scores.items()))


def speed(named, _):
    """CPU time of a missing year between two sharp ones, all in memory. The sites lie side by side."""
    sites = [(255 * site).round().astype("uint8") for site in named.values()]
    filled(next(iter(named.values())))  # loads the network
    for across, scale in [(1, 8), (4, 8), (12, 8), (4, 16), (12, 16), (4, 4), (3, 3)]:
        ground = np.block([[sites[(row * across + n) % len(sites)] for n in range(across)] for row in range(across)])
        cube = years.coarse_cube(ground[2:] / np.float32(255), years.YEARS[2:], scale)
        archive, start = years.as_cube(ground[:2], years.YEARS[:2]), time.process_time()
        pixels = cube.sr.fill_gaps(archive).compute().red.size
        rate = pixels / (time.process_time() - start) / 1e6
        print(f"{ground.shape[-1]} px at {scale}x: {rate:.2f} million pixels a CPU-second", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "shifted", "change", "sentinel2", "speed"])
    parser.add_argument("imagery", type=Path)
    parser.add_argument("--model", help="an RDN_2_M of table3.py")
    args = parser.parse_args()
    globals()[args.what](years.sites(args.imagery), args.model)
