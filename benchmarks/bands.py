"""The 20 m bands against their real pixels: python benchmarks/bands.py SCENE.npz ... [--model MODEL ...]

A scene holds ``bands_10m`` and ``bands_20m`` as (date, band, y, x), in Level-2A's numbers. Its first date is made 8
times coarser and upscaled again (Wald's protocol).
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from contenders import TARGET
from scipy import ndimage

import cubesr
from cubesr.sensors import BANDS_20M, TEN_BANDS

INDICES = {
    "NDRE": ("nir", "rededge1"),
    "NDMI": ("nir08", "swir16"),
    "NBR": ("nir08", "swir22"),
    "MNDWI": ("green", "swir16"),
}
Scene = tuple[np.ndarray, np.ndarray]  # (band, y, x) of the four, and of the six at half the size


def read_scene(path: Path) -> Scene:
    with np.load(path) as file:
        four, six = (file[key][0].astype("float32") / 1e4 for key in ("bands_10m", "bands_20m"))
    height, width = np.array(six.shape[1:]) // 8 * 8
    return four[:, : 2 * height, : 2 * width], six[:, :height, :width]


def coarsen(image: np.ndarray, factor: int) -> np.ndarray:
    """As soft, in its own pixels, as Sentinel-2."""
    soft = ndimage.gaussian_filter(image, 0.5 * np.sqrt(factor**2 - 2), axes=(1, 2))
    return ndimage.uniform_filter(soft, 2, axes=(1, 2))[:, factor // 2 :: factor, factor // 2 :: factor]


def as_cube(four: np.ndarray, six: np.ndarray) -> xr.Dataset:
    image = np.concatenate([four, six.repeat(2, 1).repeat(2, 2)])
    y, x = 5_000_000 - 5.0 - 10 * np.arange(four.shape[1]), 400_000 + 5.0 + 10 * np.arange(four.shape[2])
    coords = {"time": [np.datetime64(TARGET, "ns")], "band": list(TEN_BANDS), "y": y, "x": x}
    return xr.DataArray(image[None], coords).to_dataset("band").rio.write_crs(32631)


def upscale(scene: Scene, model: str) -> dict[str, np.ndarray]:
    fine = cubesr.upscale(as_cube(*scene), model, uncertainty=model != "bicubic").compute()
    return {str(name): layer.values for name, layer in fine.items()}


def score(scene: Scene, model: str) -> dict[str, float]:
    four, six = scene
    truth = dict(zip(TEN_BANDS, [*coarsen(four, 2), *six], strict=True))
    base, ours = (upscale((coarsen(four, 8), coarsen(six, 8)), each) for each in ("bicubic", model))
    for image in (truth, base, ours):
        image |= {name: (image[a] - image[b]) / (image[a] + image[b]).clip(0.02) for name, (a, b) in INDICES.items()}
    errors = {name: [np.abs(x[name] - truth[name])[8:-8, 8:-8] for x in (base, ours)] for name in truth}
    gains = {name: 10 * np.log10(np.mean(theirs**2) / np.mean(own**2)) for name, (theirs, own) in errors.items()}
    error, expected = np.mean([errors[band][1] for band in TEN_BANDS], 0), ours["uncertainty"][8:-8, 8:-8]
    real = upscale((four[:, :128, :128], six[:, :64, :64]), model)
    misfit = coarsen(np.stack([real[band] for band in BANDS_20M]), 8) - six[:, :64, :64]
    return {
        "six bands, dB": np.mean([gains[band] for band in BANDS_20M]),
        **{f"{name}, dB": gains[name] for name in (*BANDS_20M, *INDICES)},
        "inconsistency": np.abs(misfit[:, 2:-2, 2:-2]).mean(),
        "expected over real error": expected.mean() / error.mean(),
        "their correlation": np.corrcoef(expected.ravel(), error.ravel())[0, 1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="+", type=Path)
    parser.add_argument("--model", nargs="+", default=["sen4x", "sen4x-lite"])
    args = parser.parse_args()
    scenes = [read_scene(path) for path in args.scenes]
    table = pd.DataFrame({model: pd.DataFrame(score(scene, model) for scene in scenes).mean() for model in args.model})
    print(table.round(4).to_string())


if __name__ == "__main__":
    main()
