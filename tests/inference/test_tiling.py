"""Sharpening never turns measured positive reflectance negative."""

import numpy as np
import pytest
import rasterio
import torch
from helpers import as_cube, pixels, revisits
from scipy import ndimage

from cubesr import models
from cubesr.inference import runner, tiling

MODELS = {
    "bicubic": "bicubic",
    "sen4x": "sen4x",
    "sen4x-lite": "sen4x-lite",
    "foreign": models.wrap(torch.nn.Upsample(scale_factor=4, mode="bicubic"), scale=4, patch_px=48),
}


def cells(fine):
    """(band, y, x, sub-pixel)."""
    bands, height, width = fine.shape
    return fine.reshape(bands, height // 4, 4, width // 4, 4).swapaxes(2, 3).reshape(bands, height // 4, -1, 16)


@pytest.mark.parametrize("name", MODELS)
def test_a_shore_stays_positive_and_keeps_its_means(name, monkeypatch):
    frames = revisits(1, 24, 24)
    frames[..., 6:18, 6:18] = np.random.default_rng(0).uniform(0.001, 0.01, (4, 12, 12))
    frames[0, 3, 11, 11], frames[0, 0, 6, 12] = 0, -0.003

    def run():
        network = runner.get_runner(models.registry.resolve_upscaler(MODELS[name]), "cpu", "float32")
        return cells(np.concatenate(tiling.run_tiled(network, frames, np.s_[0:24, 0:24], np.ones((24, 24), bool))))

    fine = run()
    monkeypatch.setattr(tiling, "_remove_undershoot", lambda *args: None)
    raw, measured = run(), frames[0]
    assert (raw[measured > 0] < 0).sum() > 20
    assert fine[measured > 0].min() > 0
    assert fine[measured == 0].min() >= 0
    untouched = (measured < 0) | (raw.min(-1) >= 1e-4)
    assert np.array_equal(fine[untouched], raw[untouched])
    positive = raw.mean(-1) > 1e-4
    assert np.allclose(fine.mean(-1)[positive], raw.mean(-1)[positive], rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("model", ["bicubic", "sen4x-lite"])
def test_the_water_index_of_a_real_reservoir_is_in_range(real_data, model):
    with rasterio.open(real_data / "sentinel2/boadella/2020-09-14.tif") as file:
        frames = (file.read()[None, :, :256, :256] / 1e4).astype("float32")
    _, green, _, nir = pixels(as_cube(frames).sr.upscale(model))
    assert np.abs((green - nir) / (green + nir)).max() <= 1


@pytest.mark.parametrize("halo", [0, 8])
def test_the_result_is_shifted_with_its_no_data(halo):
    model = models.wrap(torch.nn.Upsample(scale_factor=4, mode="bicubic"), scale=4, patch_px=32 + 2 * halo, halo=halo)
    frames, shift = revisits(1, 32, 32), np.float32([0.3 + np.mgrid[:32, :32][1] / 300, np.full((32, 32), -1.4)])
    coarse = frames[0, :1, ::2, ::2].repeat(2, 1).repeat(2, 2)
    coarse[:, :2, 10:12] = np.nan
    arguments = runner.get_runner(model, "cpu", "float32"), frames, np.s_[0:32, 0:32], np.ones((32, 32), bool)
    still, moved = (np.concatenate(tiling.run_tiled(*arguments, coarse=coarse, shift=by)) for by in (None, shift))
    at = np.mgrid[:128, :128] + 4 * shift.repeat(4, 1).repeat(4, 2)
    expected = np.stack([ndimage.map_coordinates(np.nan_to_num(band, nan=0.15), at) for band in still])
    assert np.abs(moved - expected)[:, 16:-8, 8:-8].max() < 1e-3
    assert np.array_equal(np.isnan(moved), np.roll(np.isnan(still), 4, 2))
