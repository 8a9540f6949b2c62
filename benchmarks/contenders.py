"""The methods under comparison. Each maps (revisit, band, y, x) to the first revisit's ground at 4x."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import rioxarray  # noqa: F401
import torch
import xarray as xr
from safetensors.torch import load_file

import cubesr
from cubesr.cube.conventions import BANDS

Method = Callable[[np.ndarray], np.ndarray]
TARGET = "2023-06-15"


def bicubic(frames: np.ndarray) -> np.ndarray:
    return torch.nn.functional.interpolate(torch.from_numpy(frames[:1]), scale_factor=4, mode="bicubic")[0].numpy()


def ours(model: str, **options: object) -> Method:
    """All that the accessor does: selection, registration and the network."""

    def run(frames: np.ndarray) -> np.ndarray:
        count, _, height, width = frames.shape
        times = np.datetime64(TARGET, "ns") + np.timedelta64(5, "D") * np.arange(count)
        coords = {"time": times, "band": list(BANDS), "y": -10.0 * np.arange(height), "x": 10.0 * np.arange(width)}
        cube = xr.DataArray(frames, coords).to_dataset("band").rio.write_crs(32631)
        fine = cubesr.upscale(cube, model, target=TARGET, **options).compute()
        return np.stack([fine[band].values for band in BANDS])

    return run


def sen2srlite_module(folder: Path) -> torch.nn.Module:
    """ESA's SEN2SRLite. ``folder`` holds its published model.safetensor and hard_constraint.safetensor."""
    from sen2sr.models import tricks
    from sen2sr.models.opensr_baseline import cnn
    from sen2sr.nonreference import srmodel

    body = cnn.CNNSR(4, 4, 24, 4, True, False, 6).requires_grad_(False)
    body.load_state_dict(load_file(folder / "model.safetensor"))
    low_pass = load_file(folder / "hard_constraint.safetensor")["weights"]
    return srmodel(body.eval(), tricks.HardConstraint(low_pass, device="cpu"), "cpu")


def sen2srlite(folder: Path) -> Method:
    """SEN2SRLite on the CPU, with its own tiler. Square images only."""
    from sen2sr import predict_large

    model = sen2srlite_module(folder)

    @torch.no_grad()
    def run(frames: np.ndarray) -> np.ndarray:
        side = frames.shape[-1]
        tiled = 32 + 96 * max(2, -(-(side - 32) // 96))  # the sides that its tiler stitches rightly
        image = np.pad(frames[0], [(0, 0), (0, tiled - side), (0, tiled - side)], "symmetric")
        return predict_large(X=torch.from_numpy(image), model=model, overlap=32).numpy()[:, : 4 * side, : 4 * side]

    return run
