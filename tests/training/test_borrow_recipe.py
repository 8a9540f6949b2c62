"""The recipe of the network of gap filling, and its scenes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_raster
from safetensors.torch import load

from cubesr import models
from cubesr.demo.town import draw_town
from cubesr.errors import InputError
from cubesr.models.architectures import build_network
from cubesr.training.simulator import borrow_recipe, year_pairs

TOWN = draw_town(np.random.default_rng(4))[:, :128, :128]


def test_batches_depend_on_the_step_alone():
    site = torch.from_numpy(np.stack([TOWN, 1.1 * TOWN]))
    grounds = [year_pairs.Ground([site], 1), year_pairs.Ground([site[:1]], 1, is_satellite=True)]
    running = year_pairs.YearPairBatches(grounds, batch=2, pool=3)
    unbroken = [running(step) for step in range(4)][-1]
    resumed = year_pairs.YearPairBatches(grounds, batch=2, pool=3)(3)
    assert torch.equal(unbroken.frames, resumed.frames)
    assert (torch.nn.functional.avg_pool2d(resumed.truth, 4) - resumed.frames[:, 0]).abs().mean() < 0.03


@pytest.mark.parametrize("release", ["0.3", "0.5"])
def test_a_checkpoint_gives_what_it_gave_in_the_release_that_wrote_it(release):
    network = models.load(models.find(Path(__file__).parents[1] / f"formats/borrow-{release}.safetensors"))
    frames = (torch.arange(20 * 4 * 144.0).square() % 101 / 200).view(1, 20, 4, 12, 12)
    frames[:, 3] = 1
    assert network(frames)[0, :, 21, 22].tolist() == pytest.approx([0.41588, -0.00105, 0.27068, 0.38106], abs=2e-5)


def test_riverside_and_2020_are_never_read_and_old_weights_train_on(tmp_path, monkeypatch):
    folder = tmp_path / "aerial/train/california"
    for name in ("town_2016_1", "town_2018_1", "town_2018_7"):
        write_raster(folder / f"{name}.tif", (500 * TOWN).clip(1, 255).astype("uint8"), 1.2)
    for name in ("town_2020_1", "riverside_2018_1"):
        (folder / f"{name}.tif").write_text("unreadable")
    grounds, unseen = borrow_recipe.load_grounds(tmp_path)
    assert [[len(site) for site in part[0].sites] for part in (grounds, unseen)] == [[2], [1]]
    with pytest.raises(InputError, match="Riverside and 2020"):
        borrow_recipe.train_borrow(folder / "town_2016_1.tif", tmp_path / "run")

    old = build_network("borrow", {})
    path = models.save(old, tmp_path / "old.safetensors")
    assert not any(name.endswith("step") for name in load(path.read_bytes()))
    scenes = [year_pairs.YearPairBatches(unseen, batch=1)(0)]
    monkeypatch.setattr(borrow_recipe, "simulate_validation", lambda _: scenes)
    path = borrow_recipe.train_borrow(tmp_path, tmp_path / "run", steps=1, start=str(path), batch=1)
    assert 0 < (models.load(models.find(path)).head.weight - old.head.weight).abs().max() < 1e-3
