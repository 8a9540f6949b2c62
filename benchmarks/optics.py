"""Real truth, from B8A at 20 m to B08 at 10 m: python benchmarks/optics.py FOLDER [--peer FOLDER] [--transfer]

FOLDER holds stacks of real revisits as ``austria-*.npz``, with ``bands_10m`` and ``bands_20m``. The two bands see
almost the same light through different optics, so B08 shows what upscaling B8A should find, down to half its pixel.
``--transfer`` compares the pair's transfer function and coherence with the simulator's, and runs no model.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from contenders import bicubic, ours, sen2srlite
from scipy import ndimage

from cubesr.training.simulator.sensor import PSF_SIGMA_PX, Acquisition, observe

Pair = tuple[np.ndarray, np.ndarray]  # coarse revisits, and nir of the first at twice the resolution
SIDE = 120
# No 20 m band is red, green or blue. B05 and B12 are dark on plants, as those are.
AS_RGBN = [0, 0, 5, 3]
REAL_BLUR, REAL_B08_BLUR = 0.8, 0.88


def read_stacks(folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The dates of each site that have no gap, darkest in blue first."""
    for path in sorted(folder.glob("austria-*.npz")):
        with np.load(path) as file:
            fine, coarse = file["bands_10m"][..., :SIDE, :SIDE], file["bands_20m"][..., : SIDE // 2, : SIDE // 2]
        order = [date for date in np.argsort(fine[:, 2].mean((1, 2))) if fine[date].all()]
        if len(order) > 4:
            yield fine[order].astype(np.float32) / 10_000, coarse[order].astype(np.float32) / 10_000


def list_real_pairs(folder: Path) -> list[Pair]:
    """The second and the third darkest date of each site are targets: the darkest may lie in a cloud's shadow."""
    return [
        (np.roll(coarse[:, AS_RGBN], -target, 0), fine[target, 3])
        for fine, coarse in read_stacks(folder)
        for target in (1, 2)
    ]


def simulate_pairs(folder: Path, blur: float, finer_blur: float) -> Iterator[tuple[np.ndarray, ...]]:
    """The same sites' 10 m bands as ground, seen at 40 m and at 20 m. The ground itself comes last."""
    rng = np.random.default_rng(0)
    for fine, _ in read_stacks(folder):
        grounds = torch.from_numpy(np.roll(fine, -1, 0))
        frames = np.stack([observe(ground, Acquisition(blur, noise=5e-4), rng) for ground in grounds])
        yield frames, observe(grounds[0], Acquisition(finer_blur, noise=5e-4), rng, scale=2)[3].numpy(), fine[1]


def keep_detail(image: np.ndarray) -> np.ndarray:
    """The bands differ a little in tone, so only what is finer than about 10 px counts."""
    return (image - ndimage.gaussian_filter(image, 4))[8:-8, 8:-8]


def view_as_b08(image: np.ndarray, blur: float = REAL_B08_BLUR) -> np.ndarray:
    """An image of 4x at 2x, through B08's optics. The mean of 2 x 2 pixels adds a variance of a quarter."""
    soft = ndimage.gaussian_filter(image, max((2 * blur * PSF_SIGMA_PX[3]) ** 2 - 0.25, 0) ** 0.5)
    return soft.reshape(len(soft) // 2, 2, -1, 2).mean((1, 3))


def score(output: np.ndarray, frames: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Each method is taken as it is or through B08's optics, whichever suits it."""
    base = view_as_b08(bicubic(frames)[3], 0)
    missing = keep_detail(truth - base)
    added = min((keep_detail(view_as_b08(output[3], b) - base) for b in (0, 1)), key=lambda a: np.var(missing - a))
    gain = 10 * np.log10(np.mean(missing**2) / np.mean((missing - added) ** 2))
    return {"dB": gain, "best factor": np.sum(added * missing) / np.sum(added**2)}


def compare_errors(output: np.ndarray, frames: np.ndarray, truth: np.ndarray) -> float:
    """The error against B08 over the expected error, which is shared among the bands as the added detail is."""
    added = np.abs(output[:4] - bicubic(frames)).mean((1, 2))
    expected = output[4, 16:-16, 16:-16].mean() * added[3] / added.mean()
    return np.abs(keep_detail(view_as_b08(output[3]) - truth)).mean() / expected


def calibrate(model: str, pairs: list[Pair], folder: Path) -> float:
    """The real error over the expected one at the full resolution, inferred from the part that B08 can see.

    Simulated pairs, whose truth is known, tell how large that part is.
    """
    method, shares = ours(model, uncertainty=True), []
    for frames, finer, truth in simulate_pairs(folder, REAL_BLUR, REAL_B08_BLUR):
        output = method(frames)
        shares.append(compare_errors(output, frames, finer) * output[4].mean() / np.abs(output[:4] - truth).mean())
    return np.nanmedian([compare_errors(method(f), f, truth) for f, truth in pairs]) / np.nanmedian(shares)


def measure_transfer(pairs: list[Pair]) -> pd.DataFrame:
    """By frequency, in cycles a coarse pixel: the coarse band's response against the finer one's, and coherence."""

    def transform(image: np.ndarray) -> np.ndarray:
        window = np.sin(np.pi * (np.arange(len(image)) + 0.5) / len(image)) ** 2
        return np.fft.fft2((image - image.mean()) * window * window[:, None], norm="forward")

    frequencies = np.fft.fftfreq(len(pairs[0][1]) // 2)
    fy, fx = np.meshgrid(frequencies, frequencies, indexing="ij")
    rings, kept = (np.hypot(fy, fx) / 0.1).astype(int), np.round(frequencies * len(frequencies)).astype(int)
    sums = np.zeros((3, rings.max() + 1))
    for frames, truth in pairs:
        coarse, finer = transform(frames[0, 3]), transform(truth)[np.ix_(kept, kept)] * np.exp(0.5j * np.pi * (fy + fx))
        products = np.real([coarse * finer.conj(), finer * finer.conj(), coarse * coarse.conj()])
        binned = np.array([np.bincount(rings.ravel(), product.ravel()) for product in products])
        sums += binned / binned[1, 1]
    cross, finer, coarse = sums[:, :6]
    table = {"transfer": cross / finer / (cross[0] / finer[0]), "coherence": cross**2 / finer / coarse}
    return pd.DataFrame(table, np.arange(0.05, 0.6, 0.1).round(2)).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", type=Path, help="the folder of SEN2SRLite's weights")
    parser.add_argument("--model", nargs="+", default=["sen4x", "sen4x-lite"])
    parser.add_argument("--transfer", action="store_true")
    args = parser.parse_args()
    pairs = list_real_pairs(args.folder)
    if args.transfer:
        tables = {"real": measure_transfer(pairs)}
        for blurs in [(1, 1), (REAL_BLUR, REAL_B08_BLUR)]:
            tables[f"simulated {blurs}"] = measure_transfer([pair[:2] for pair in simulate_pairs(args.folder, *blurs)])
        return print(pd.concat(tables).round(2).to_string())
    # A target that cubesr takes for cloudy is not what it shows. Its expected error is then NaN.
    shown = [pair for pair in pairs if np.isfinite(ours("sen4x-lite", uncertainty=True)(pair[0])[4]).all()]
    methods = {model: ours(model) for model in args.model} | (
        {"SEN2SRLite": sen2srlite(args.peer)} if args.peer else {}
    )
    rows = {
        name: pd.DataFrame([score(method(f), f, truth) for f, truth in shown]).mean()
        for name, method in methods.items()
    }
    for model in args.model:
        rows[model]["real over expected error"] = calibrate(model, shown, args.folder)
    print(f"{len(shown)} of {len(pairs)} targets", pd.DataFrame(rows).round(2).to_string(), sep="\n")
    return None


if __name__ == "__main__":
    main()
