"""PSNR over bicubic on held-out imagery: python benchmarks/quality.py IMAGERY [--peer FOLDER] [--model MODEL]

Every input is simulated, with the simulator that the weights were trained with.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
import torch
from contenders import Method, bicubic, ours, sen2srlite

from cubesr.training.change import another_sky
from cubesr.training.sensor import Acquisition, observe

Case = tuple[np.ndarray, np.ndarray]  # revisits and truth


def read(paths: list[Path]) -> np.ndarray:
    images = []
    for path in paths:
        with rasterio.open(path) as file:
            images.append(file.read())
    return np.stack(images).astype(np.float32)


def simulate(grounds: np.ndarray, *, blur: float = 1.0, noise: float = 0.001, sky: float = 0.7) -> Case:
    rng = np.random.default_rng(0)
    frames = [observe(torch.from_numpy(grounds[0]), Acquisition(blur, noise=noise), rng)]
    for ground in torch.from_numpy(grounds[1:]):
        shifted = Acquisition(blur, noise=noise, shift_px=tuple(rng.normal(0, 0.3, 2)))
        frames.append(another_sky(observe(ground, shifted, rng), sky, rng))
    return torch.stack(frames).numpy(), grounds[0]


def cases(imagery: Path) -> dict[str, list[Case]]:
    tiles = read(sorted(imagery.glob("aerial/test/california/*.tif"))[:196])
    mosaic = (0.02 + 0.4 * (tiles / 255) ** 2).reshape(14, 14, 4, 64, 2, 64, 2).mean((4, 6))
    city = np.stack([mosaic.transpose(2, 0, 3, 1, 4).reshape(4, 896, 896)] * 8)
    stacks = [read(sorted(imagery.glob(f"sentinel2/austria/{site}/*.tif"))) / 10_000 for site in ("site01", "site18")]
    return {
        "aerial, 10 m to 2.5 m": [simulate(city)],
        "aerial, optics 1.3x as soft": [simulate(city, blur=1.3)],
        "Sentinel-2 stacks, 40 m to 10 m": [simulate(stack, noise=0.0003, sky=0) for stack in stacks],
    }


def gain_db(method: Method, case: Case, revisits: int) -> float:
    frames, truth = case
    base, error = (np.square(m(frames[:revisits]) - truth)[:, 8:-8, 8:-8].mean() for m in (bicubic, method))
    return float(10 * np.log10(base / error))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path)
    parser.add_argument("--peer", type=Path, help="the folder of SEN2SRLite's weights")
    parser.add_argument("--model", default="sen4x")
    args = parser.parse_args()
    methods = {
        "8 revisits": (ours(args.model), 8),
        "8, float32": (ours(args.model, precision="float32"), 8),
        "1 revisit": (ours(args.model), 1),
    }
    if args.peer:
        methods["SEN2SRLite"] = sen2srlite(args.peer), 1
    table = {
        row: {name: np.mean([gain_db(method, case, n) for case in group]) for name, (method, n) in methods.items()}
        for row, group in cases(args.imagery).items()
    }
    print(pd.DataFrame(table).T.round(2).to_string())


if __name__ == "__main__":
    main()
