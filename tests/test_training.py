import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy import ndimage

from cubesr import models
from cubesr.demo.town import draw_town
from cubesr.errors import InputError
from cubesr.training import imagery, loop, recipe
from cubesr.training.ground import Collection
from cubesr.training.optimiser import Optimiser
from cubesr.training.samples import Batches
from cubesr.training.sensor import PSF_SIGMA_PX, Acquisition, observe

SHORT = loop.Schedule(steps=6, batch=2, crop_px=16, pool=2, reuse=0.5)


@pytest.fixture(scope="module")
def site():
    return torch.from_numpy(draw_town(np.random.default_rng(0)))[None]


@pytest.fixture(scope="module")
def ground(site):
    return [Collection([site], pixels_per_output=1, weight=1)]


@pytest.mark.parametrize(("blur", "shift"), [(1.0, (0, 0)), (1.4, (0.3, -0.6))])
def test_sensor_has_the_stated_transfer_function_and_geometry(blur, shift):
    def wave(size, step, shift=(0, 0)):
        y, x = ((np.arange(size) + 0.5) * step + offset for offset in shift)
        return np.sin(2 * np.pi * (0.12 * y[:, None] + 0.16 * x))

    ground = torch.tensor(np.stack([wave(192, 0.25)] * 4), dtype=torch.float32)
    image = observe(ground, Acquisition(blur, 12, 0, shift), np.random.default_rng(0)).numpy()
    transfer = np.exp(-2 * (np.pi * 0.2 * blur * np.array(PSF_SIGMA_PX)) ** 2)
    assert np.abs(image - transfer[:, None, None] * wave(48, 1, shift))[:, 6:-6, 6:-6].max() < 0.025


def test_aliasing_differs_between_passes_with_no_shift(site):
    rng = np.random.default_rng(0)
    one, two = (observe(site[0], Acquisition(noise=0), rng) for _ in range(2))
    difference = (one - two).numpy()
    assert 0.01 < difference.std() / one.std() < 0.1
    assert ndimage.gaussian_filter(difference, (0, 2, 2)).std() < 0.15 * difference.std()


def test_samples_line_up_with_their_truth(ground):
    batch = Batches(ground, seed=0, batch=8, crop_px=32, pool=8, reuse=1)[0]
    assert (batch.frames.shape, batch.truth.shape) == ((8, 8, 4, 32, 32), (8, 4, 128, 128))

    def error(shift):
        coarse = torch.nn.functional.avg_pool2d(batch.truth.roll(shift, (2, 3)), 4)
        return (coarse - batch.frames[:, 0])[..., 1:-1, 1:-1].abs().mean()

    assert error((0, 0)) < min(map(error, [(0, 1), (0, -1), (1, 0), (-1, 0)]))


def small_network():
    torch.manual_seed(0)
    return models.build(width=16, blocks=1, block_convs=2)


def test_resumed_run_equals_an_unbroken_one(ground, tmp_path, monkeypatch):
    whole, resumed = small_network(), small_network()
    loop.fit(whole, ground, SHORT, out=tmp_path / "whole", save_every=3)
    step = Optimiser.step

    def die_late(self, rate):
        if rate == SHORT.rate_at(4):
            raise KeyboardInterrupt
        step(self, rate)

    with monkeypatch.context() as patch:
        patch.setattr(Optimiser, "step", die_late)
        with pytest.raises(KeyboardInterrupt):
            loop.fit(small_network(), ground, SHORT, out=tmp_path / "broken", save_every=3)
    loop.fit(resumed, ground, SHORT, out=tmp_path / "broken", save_every=3)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert [json.loads(line)["step"] for line in (tmp_path / "broken/log.jsonl").read_text().splitlines()] == [3, 6]
    with pytest.raises(InputError, match="another folder"):
        loop.fit(resumed, ground, loop.Schedule(steps=7), out=tmp_path / "broken")


def test_recipe_learns(site, ground, tmp_path):
    save_file({"sentinel2/town": site.contiguous()}, tmp_path / "packed")
    schedule = loop.Schedule(steps=40, batch=2, crop_px=24, pool=6)
    network = models.load(models.find(recipe.train(tmp_path / "packed", tmp_path, schedule=schedule)))
    assert loop.gain_db(network, Batches(ground, seed=9, batch=4, crop_px=32, pool=4, reuse=1)[0]) > 0.3


def test_training_needs_no_geospatial_library():
    absent = ["rasterio", "rioxarray", "dask", "zarr", "pystac", "odc", "scipy", "shapely", "matplotlib"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import cubesr.training.recipe"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_test_data_is_never_packed(real_data, tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(imagery, "_read", lambda paths: read.extend(paths) or torch.zeros(1))
    imagery.pack(real_data, tmp_path / "packed")
    names = [str(path.relative_to(real_data)) for path in read]
    assert len(names) > 1000
    barred = ["aerial/test", "site01", "site18", "boadella", "flanders", "landcover"]
    barred += [path.name for path in real_data.glob("years/california/*_2020_*")]
    assert not [name for name in names if any(word in name for word in barred)]
