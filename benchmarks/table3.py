"""Table 3 of the cross-year paper on years/california: python benchmarks/table3.py IMAGERY OUT [--steps 600]

Every network is trained on 2016 and 2018 for the same number of batches, and scored on 2020 at 8x. Run it again to
go on after an interruption.
"""

import argparse
from pathlib import Path

import numpy as np
import years

import cubesr

SCALE = 8
NETWORKS = ("rdn2", "rdn", "drcn", "edsr", "espcn")
RUNS = {
    f"{name}{'_M' * masked}{f' seed {seed}' * bool(seed)}": {"model": name, "masked_pairs": masked, "seed": seed}
    for seed, names in enumerate([NETWORKS, ["rdn2"], ["rdn2"]])
    for name in names
    for masked in (True, False)
} | {
    "rdn2_M blanked": {"model": "rdn2", "blank_unstable": True, "matching": "none", "align": False},
    "rdn2_M long": {"model": "rdn2", "steps": 3000},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    sites = list(years.sites(args.imagery).values())
    archive = years.as_cube(years.mosaic(sites, 12), years.YEARS)
    # A site is 154 m across, so the paper's 256 m patches do not fit. Each site is one tile.
    sizes = {"tile_px": years.SITE_PX // SCALE, "patch_px": 20, "stride_px": 6}

    def scored(model):
        cubes = (years.coarse_cube(site[2:], years.YEARS[2:], SCALE) for site in sites)
        outputs = (years.values(cube.sr.upscale(model)) for cube in cubes)
        return np.mean([years.scores(output, site[2]) for output, site in zip(outputs, sites, strict=True)], 0)

    print("| Model | SSIM | PSNR | MSE | dB over bicubic |\n|---|---|---|---|---|")
    bicubic = scored(cubesr.models.build("bicubic", scale=SCALE))
    for label, options in ({"bicubic": None} | RUNS).items():
        ssim, psnr, mse = bicubic
        if options:
            settings = sizes | {"scale": SCALE, "hold_out_year": 2020, "steps": args.steps} | options
            out = args.out / label.replace(" ", "-")
            ssim, psnr, mse = scored(
                cubesr.train(None, archive, recipe="cross-year", out=out, progress=False, **settings)
            )
        print(f"| {label} | {ssim:.4f} | {psnr:.2f} | {mse:.5f} | {psnr - bicubic[1]:+.2f} |", flush=True)


if __name__ == "__main__":
    main()
