"""Quality on held-out imagery: python benchmarks/quality.py IMAGERY [--peer FOLDER] [--model MODEL ...]

Every input is simulated, with the simulator that the weights were trained with.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
import torch
from contenders import Method, bicubic, ours, sen2srlite

from cubesr.training.simulator.change import add_cloud, change_atmosphere
from cubesr.training.simulator.sensor import Acquisition, observe

Case = tuple[np.ndarray, np.ndarray]  # revisits and truth


def read(paths: list[Path]) -> np.ndarray:
    images = []
    for path in paths:
        with rasterio.open(path) as file:
            images.append(file.read())
    return np.stack(images).astype(np.float32)


def simulate(
    grounds: list[np.ndarray], *, sky: float = 0.7, shift_px: float = 0.3, clouded: int = 0, **optics: float
) -> Case:
    """``clouded`` of the other dates have cloud and shadow that no mask marks."""
    rng, tensors = np.random.default_rng(0), [torch.tensor(ground, dtype=torch.float32) for ground in grounds]
    frames = [observe(tensors[0], Acquisition(**optics), rng)]
    for ground in tensors[1:]:
        frame = observe(ground, Acquisition(**optics, shift_px=tuple(rng.normal(0, shift_px, 2))), rng)
        frames.append(change_atmosphere(add_cloud(frame, rng) if len(frames) <= clouded else frame, sky, rng))
    return torch.stack(frames).numpy(), tensors[0].numpy()


def cases(imagery: Path) -> dict[str, list[Case]]:
    tiles = read(sorted(imagery.glob("aerial/test/california/*.tif"))[:196])
    mosaic = (0.02 + 0.4 * (tiles / 255) ** 2).reshape(14, 14, 4, 64, 2, 64, 2).mean((4, 6))
    city = mosaic.transpose(2, 0, 3, 1, 4).reshape(4, 896, 896)
    stacks = [read(sorted(imagery.glob(f"sentinel2/austria/{site}/*.tif"))) / 10_000 for site in ("site01", "site18")]
    frames, truth = simulate([city] * 16)
    real = [simulate(list(stack), noise=0.0003, sky=0) for stack in stacks]
    roofs = np.where(city[:3].min(0) > np.quantile(city[:3].min(0), 0.95), 3 * city, city)
    return {
        **{f"city, {count} revisits": [(frames[:count], truth)] for count in (8, 1, 2, 4, 16)},
        "real stacks, 8 revisits": real,
        "real stacks, 1 revisit": [(frames[:1], truth) for frames, truth in real],
        "optics 1.3x as soft": [simulate([city] * 8, blur=1.3)],
        "optics 0.85x as soft": [simulate([city] * 8, blur=0.85)],
        "heading 0": [simulate([city] * 8, heading_deg=0)],
        "heading -40": [simulate([city] * 8, heading_deg=-40)],
        "shifts of 1 px": [simulate([city] * 8, shift_px=1)],
        "noise 0.004": [simulate([city] * 8, noise=0.004)],
        "as faint as water, partly negative": [simulate([0.08 * city - 0.008] * 8)],
        "as bright as snow": [simulate([0.6 + city] * 8)],
        "as even as desert": [simulate([0.3 + 0.3 * city] * 8)],
        "bright roofs": [simulate([roofs] * 8)],
        "missed cloud on 4 other dates": [simulate([city] * 8, clouded=4)],
    }


def gain_db(method: Method, case: Case) -> float:
    frames, truth = case
    base, error = (np.square(m(frames) - truth)[:, 8:-8, 8:-8].mean() for m in (bicubic, method))
    return float(10 * np.log10(base / error))


def calibration(model: str, group: list[Case]) -> dict[str, float]:
    """The real error over the expected one, overall and in the tenths that expect least and most."""
    outputs = [(ours(model, uncertainty=True)(frames), truth) for frames, truth in group]
    expected = np.concatenate([output[4].ravel() for output, _ in outputs])
    actual = np.concatenate([np.abs(output[:4] - truth).mean(0).ravel() for output, truth in outputs])
    tenths = np.array_split(np.argsort(expected), 10)
    return {
        "all": actual.mean() / expected.mean(),
        "lowest tenth": actual[tenths[0]].mean() / expected[tenths[0]].mean(),
        "highest tenth": actual[tenths[-1]].mean() / expected[tenths[-1]].mean(),
        "error, highest over lowest": actual[tenths[-1]].mean() / actual[tenths[0]].mean(),
        "share under twice": np.mean(actual < 2 * expected),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path)
    parser.add_argument("--peer", type=Path, help="the folder of SEN2SRLite's weights")
    parser.add_argument("--model", nargs="+", default=["sen4x", "sen4x-lite"])
    args = parser.parse_args()
    groups, methods = cases(args.imagery), {model: ours(model) for model in args.model}
    methods |= {f"{model}, float32": ours(model, precision="float32") for model in args.model}
    methods |= {"SEN2SRLite": sen2srlite(args.peer)} if args.peer else {}
    gains = {
        row: {name: np.mean([gain_db(method, case) for case in group]) for name, method in methods.items()}
        for row, group in groups.items()
    }
    print("dB of PSNR over bicubic", pd.DataFrame(gains).T.round(2).to_string(), sep="\n")
    rows = ("city, 8 revisits", "city, 1 revisits", "real stacks, 8 revisits", "optics 1.3x as soft")
    errors = {(model, row): calibration(model, groups[row]) for model in args.model for row in rows}
    print("real error over expected error", pd.DataFrame(errors).T.round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
