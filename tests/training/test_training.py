import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy import ndimage

from cubesr import models
from cubesr.demo.town import draw_town
from cubesr.errors import InputError, ModelError
from cubesr.training import loop, recipe
from cubesr.training.distil import Teacher
from cubesr.training.loop import Optimiser
from cubesr.training.losses import BatchErrors, RelativeLoss, Sample, TextureLoss
from cubesr.training.samples import Batches, held_out
from cubesr.training.simulator.ground import Collection
from cubesr.training.simulator.sensor import PSF_SIGMA_PX, Acquisition, observe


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
    batch = Batches(ground, seed=0, batch=8, crop_px=32, pool=8, reuse=1)(0)
    assert (batch.frames.shape, batch.truth.shape) == ((8, 8, 4, 32, 32), (8, 4, 128, 128))

    def error(shift):
        coarse = torch.nn.functional.avg_pool2d(batch.truth.roll(shift, (2, 3)), 4)
        return (coarse - batch.frames[:, 0])[..., 1:-1, 1:-1].abs().mean()

    assert error((0, 0)) < min(map(error, [(0, 1), (0, -1), (1, 0), (-1, 0)]))


def test_recipe_learns_and_refuses_another_run_s_folder(site, ground, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "held_out", partial(recipe.held_out, batches=1))
    save_file(
        {"sentinel2/town": site.contiguous(), "sentinel2/site07": site.flip(-1).contiguous()}, tmp_path / "packed"
    )
    run = partial(recipe.train, tmp_path / "packed", tmp_path, model="sen4x-lite", batch=2, crop_px=24, pool=6)
    path = run(steps=60)
    first, last = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert (path.name, last["step"]) == ("sen4x-lite.safetensors", 60)
    assert last["validation_db"] > first["validation_db"] + 0.1
    assert loop.measure_gain_db(models.load(models.find(path)), held_out(ground, batches=1)) > 0.6
    with pytest.raises(InputError, match=r"steps=60, not 61.*another folder"):
        run(steps=61)


def test_a_later_round_goes_on_from_given_weights(site, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "held_out", lambda unseen: [Batches(unseen, seed=0, batch=1, pool=1)(0)])
    save_file({"city/a_1": site.contiguous(), "city/bishop_1": site.flip(-1).contiguous()}, tmp_path / "packed")
    options = {"model": "sen4x-lite", "start": "sen4x-lite", "batch": 2, "pool": 2, "workers": 0}
    trained = models.find(recipe.train(tmp_path / "packed", tmp_path, steps=1, **options))
    assert json.loads((tmp_path / "round-3/log.jsonl").read_text().splitlines()[0])["validation_db"] > 1
    assert trained.spec.pixel_m == 10


@pytest.mark.parametrize("model", ["sen4x", "sen4x-lite"])
def test_the_sixth_round_gives_the_shipped_shape(model, site, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "held_out", lambda sites, batches=1: [Batches(sites, seed=0, batch=2, pool=1)(0)])
    save_file({"city/a_1": site.contiguous(), "city/bishop_1": site.flip(-1).contiguous()}, tmp_path / "packed")
    start = models.save(models.build(model), tmp_path / "whole.safetensors")
    options = {"model": model, "start": str(start), "first": 6, "batch": 1, "pool": 1}
    pruned = models.load(models.find(recipe.train(tmp_path / "packed", tmp_path, steps=1, **options)))
    shipped = models.load(models.find(model))
    assert [each.shape for each in pruned.parameters()] == [each.shape for each in shipped.parameters()]


def test_the_last_round_trains_only_the_error_head_and_trims_the_detail(site, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "held_out", lambda unseen: [Batches(unseen, seed=0, batch=1, pool=1)(0)])
    save_file({"city/a_1": site.contiguous(), "city/bishop_1": site.flip(-1).contiguous()}, tmp_path / "packed")
    monkeypatch.setattr(recipe, "is_calibrated", lambda _: False)  # or all weights would be rounded anew
    options = {"model": "sen4x-lite", "start": "sen4x-lite", "first": 7, "batch": 1, "pool": 1}
    after = models.load(models.find(recipe.train(tmp_path / "packed", tmp_path, steps=1, **options)))
    before = models.load(models.find("sen4x-lite"))
    assert torch.equal(after.embed.weight, before.embed.weight)
    assert torch.allclose(after.head.weight, recipe.TRIMS["sen4x-lite"].detail * before.head.weight)
    assert not torch.equal(after.error.from_features.weight, before.error.from_features.weight)


def test_a_student_starts_near_its_teacher_and_learns_from_it(site, ground, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "held_out", lambda sites, batches=1: [Batches(sites, seed=0, batch=4, pool=4)(0)])
    save_file({"city/a_1": site.contiguous(), "city/bishop_1": site.flip(-1).contiguous()}, tmp_path / "packed")
    torch.manual_seed(0)
    teacher, frames = models.build("sen4x-teacher").eval(), recipe.held_out(ground)[0].frames[:1]
    path = models.save(teacher, tmp_path / "teacher.safetensors")
    student = recipe.train(tmp_path / "packed", tmp_path, teacher=str(path), steps=1, batch=1, pool=1)
    assert (tmp_path / "round-5/log.jsonl").exists()
    with torch.no_grad():
        taught, wanted = (net.predict(frames).residual for net in (models.load(models.find(student)), teacher))
    assert (taught - wanted).std() < 0.5 * wanted.std()


def test_relabelling_keeps_the_truth_s_coarse_part_and_takes_the_teacher_s_fine_one(site):
    truth, optics = site[0, :, :128, :128], Acquisition(noise=0)
    frames = observe(truth, optics, np.random.default_rng(0))[None]
    label = Teacher(models.build("bicubic").eval(), truth_share=0).relabel(Sample(frames, truth), optics)
    bicubic = torch.nn.functional.interpolate(frames, scale_factor=4, mode="bicubic")[0]
    errors = [ndimage.gaussian_filter(image - truth, (0, 4, 4)).std() for image in (label, bicubic)]
    assert errors[0] < 0.3 * errors[1]
    assert label.diff(2).std() < 0.3 * truth.diff(2).std()


def test_each_axis_has_its_own_blur_and_noise_grows_with_the_signal():
    stripes = torch.sin(2 * np.pi * 0.25 * (torch.arange(192) + 0.5) / 4).expand(4, 192, 192)
    rng, smeared = np.random.default_rng(0), Acquisition(noise=0, smear=1.3)
    along_x, along_y = (observe(g, smeared, rng)[3, 8:-8, 8:-8].std() for g in (stripes, stripes.mT))
    variance = PSF_SIGMA_PX[3] ** 2 * (1.3 - 1 / 1.3)
    assert along_y / along_x == pytest.approx(np.exp(-2 * np.pi**2 * variance * 0.25**2), rel=0.02)
    dark, bright = (
        observe(torch.full((4, 192, 192), level), Acquisition(noise=0, shot_noise=0.01), rng).std()
        for level in (0.1, 0.4)
    )
    assert bright / dark == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("kernel", ["nearest", "bilinear"])
def test_a_warped_product_lies_where_the_plain_one_does(site, kernel):
    plain, warped = (
        observe(site[0], Acquisition(noise=0, warp=warp, warp_deg=4), np.random.default_rng(0))
        for warp in (None, kernel)
    )
    errors = [(warped - plain.roll(shift, (1, 2))).std() for shift in [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]]
    assert 0 < errors[0] < 0.5 * min(errors[1:])


def test_workers_simulate_the_same_batches(ground):
    alone, helped = (Batches(ground, seed=0, batch=2, pool=2, together=2, workers=n)(0) for n in (0, 1))
    assert alone.frames.shape == (2, 8, 4, 32, 32)
    torch.testing.assert_close(alone, helped)


def test_the_texture_loss_prefers_misplaced_detail_to_none():
    truth = 0.2 + 0.05 * torch.randn(1, 4, 64, 64, generator=torch.Generator().manual_seed(0))
    sample = Sample(torch.full((1, 1, 4, 16, 16), 0.2), truth)
    even, misplaced = (BatchErrors(image, sample) for image in (torch.full_like(truth, 0.2), truth.roll(1, -1)))
    assert RelativeLoss()(even, 0) < RelativeLoss()(misplaced, 0)
    assert TextureLoss(1)(even, 0) > TextureLoss(1)(misplaced, 0)


def test_missing_truth_is_not_scored_and_a_glint_counts_little():
    truth = torch.full((1, 4, 32, 32), 0.2)
    output = truth + 0.01
    truth[..., 12, 12], output[..., 12, 12], truth[..., 14, 14] = torch.nan, 5, 9
    error = BatchErrors(output, Sample(torch.zeros(1, 1, 4, 8, 8), truth)).error
    assert error[0, 0, 4, 4] == 0
    assert 1 < -error[0, 0, 6, 6] < 1.5


def test_the_error_head_s_loss_is_least_at_the_mean_absolute_error():
    noise = 0.02 * torch.randn(1, 4, 64, 64, generator=torch.Generator().manual_seed(0))
    errors = BatchErrors(0.2 + noise, Sample(torch.zeros(1, 1, 4, 16, 16), torch.full_like(noise, 0.2)))
    losses = [errors.miscalibration(times * noise.abs().mean() * torch.ones(1, 64, 64)) for times in (0.9, 1, 1.1)]
    assert np.argmin(losses) == 1


@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize(("gradient", "clipped"), [(0.25, 0.25), (30, 1)])
def test_gradients_are_unscaled_and_clipped(scale_loss, gradient, clipped):
    layer = torch.nn.Linear(1, 1)
    Optimiser(layer, muon=False, scale_loss=scale_loss).step(gradient * layer.weight.sum(), 0.1)
    assert layer.weight.grad.item() == pytest.approx(clipped, rel=1e-5)


def test_long_stacks_are_drawn_too(ground):
    batches = Batches(ground, seed=0, batch=1, crop_px=16, pool=1)
    assert {batches(step).frames.shape[1] for step in range(20)} >= {1, 2, 8, 16}


def test_adam_warms_up_and_follows_a_cosine():
    rates = np.array([loop.Schedule(1000, 1e-4, "adam").get_learning_rate(step) for step in range(1000)])
    assert np.allclose(rates[:50], np.linspace(0, 1e-4, 50), atol=2e-6)
    assert np.allclose(rates[50:], 1e-4 * np.cos(np.linspace(0, np.pi / 2, 950)) ** 2, atol=1e-6)


def test_an_overflow_in_float16_skips_the_step_and_a_real_divergence_stops():
    layer = torch.nn.Linear(1, 1)
    before, optimiser = layer.weight.item(), Optimiser(layer, muon=False, scale_loss=True)
    for _ in range(2):
        optimiser.step(5 * layer.weight.half().float().sum(), 0.1)
        assert (layer.weight.item() == before) == (layer.weight.grad.isinf().item())
    assert layer.weight.item() == pytest.approx(before - 0.1, abs=1e-4)
    with pytest.raises(ModelError, match="diverged"):
        Optimiser(layer, muon=False, scale_loss=False).step(layer.weight.sum() * torch.nan, 0.1)


def test_training_needs_no_geospatial_library():
    absent = ["rasterio", "rioxarray", "dask", "zarr", "pystac", "odc", "scipy", "shapely", "matplotlib"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import cubesr.training.recipe"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_test_data_is_never_packed(real_data, tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(recipe, "_read_site", lambda paths: read.extend(paths) or torch.zeros(1))
    recipe.pack_imagery(real_data, tmp_path / "packed")
    names = [str(path.relative_to(real_data)) for path in read]
    assert len(names) > 1000
    barred = ["aerial/test", "site01", "site18", "site03", "boadella", "flanders", "landcover"]
    barred += [path.name for path in real_data.glob("years/california/*_2020_*")]
    assert not [name for name in names if any(word in name for word in barred)]
