"""The cross-year paper's networks, loss, schedule and masked pairs."""

import json

import numpy as np
import pytest
import torch
from helpers import BANDS, as_cube, pixels, revisits, write_raster
from safetensors.numpy import load_file
from skimage.metrics import mean_squared_error, structural_similarity
from years import as_cube as sharp_cube

import cubesr
from cubesr import models
from cubesr.cli import main
from cubesr.demo.town import draw_town
from cubesr.errors import InputError
from cubesr.training.loop import Schedule
from cubesr.training.losses import BatchErrors, Sample, StructuralLoss
from cubesr.training.settings import resolve_settings

TOWN = draw_town(np.random.default_rng(4))
QUICK = {"recipe": "cross-year", "steps": 2, "batch": 2, "progress": False, "patch_px": 16, "stride_px": 16}


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("name", ["espcn", "drcn", "edsr", "rdn", "rdn2"])
@pytest.mark.parametrize("scale", [2, 4, 8])
def test_networks_at_every_scale(name, scale):
    fine = as_cube(revisits(1, 9, 11)).sr.upscale(models.build(name, scale=scale))
    assert pixels(fine).shape == (4, 9 * scale, 11 * scale)
    assert np.isfinite(pixels(fine)).all()


@pytest.mark.parametrize(("name", "published"), [("edsr", 43_089_923), ("rdn", 22_271_107)])
def test_paper_sizes_are_the_authors(name, published):
    with torch.device("meta"):
        network = models.build(name, size="paper", bands=3)
    assert sum(parameter.numel() for parameter in network.parameters()) == published


def test_rdn2_leaves_no_seam_where_tiles_differ():
    torch.manual_seed(0)
    network, frames = models.build("rdn2", scale=2).eval(), revisits(1, 24, 1200)
    network.head[0].bias.data += 1  # so that random weights give nothing negative, which upscale would lift
    frames[..., 700:] *= 4
    padded = torch.from_numpy(np.pad(frames, ((0, 0), (0, 0), (64, 64), (64, 64)), "symmetric"))
    with torch.no_grad():
        whole, pooled_globally = (network.train(mode)(padded[None])[0, :, 128:-128, 128:-128] for mode in (False, True))
    tiled = pixels(as_cube(frames).sr.upscale(network.eval(), precision="float32"))
    assert np.abs(tiled - whole.numpy()).max() < 1e-5 < (whole - pooled_globally).abs().max() / 10


def test_the_loss_is_scikit_image_s():
    truth = torch.from_numpy(TOWN[None, :, :64, :64].copy())
    output = truth + 0.03 * torch.randn(truth.shape, generator=torch.Generator().manual_seed(0)) + 0.01
    loss = StructuralLoss()(BatchErrors(output, Sample(torch.zeros(1, 1, 4, 16, 16), truth)), 0)
    pair = [image[0, :, 8:-8, 8:-8].numpy() for image in (output, truth)]
    expected = mean_squared_error(*pair) + 1 - structural_similarity(*pair, data_range=1, channel_axis=0)
    assert float(loss) == pytest.approx(expected, abs=1e-4)


def test_the_rate_halves_after_3_flat_epochs_and_training_stops_after_10():
    def logs(losses):
        return [[{"validation_loss": loss} for loss in losses[: n + 1]] for n in range(len(losses))]

    schedule, history = Schedule(10**6, 8e-6, "adam", plateau=True), logs([5, 4, 4, 6, 5, 3, *[3.5] * 10])
    assert [round(1e6 * schedule.get_learning_rate(0, log)) for log in history] == [8] * 4 + [4] * 4 + [2] * 3 + [1] * 5
    assert [schedule.is_over(log) for log in history] == [False] * 15 + [True]


def test_the_recipe_is_the_paper_s():
    chosen = resolve_settings("cross-year", {}).convert_to_pixels(4)
    assert (chosen.patch_px, chosen.stride_px, chosen.batch, chosen.optimiser) == (64, 32, 25, "adam")


@pytest.fixture(scope="module")
def archive():
    """The left half is rebuilt in 2018, 2019 is another place, and 2020 is as 2016."""
    rebuilt = TOWN.copy()
    noise = np.random.default_rng(0).uniform(TOWN.min(), TOWN.max(), TOWN.shape).astype("f4")
    rebuilt[..., :224] = noise[..., :224]
    return sharp_cube(np.stack([TOWN, rebuilt, noise[:, ::-1], TOWN]), [2016, 2018, 2019, 2020], 1.0)


def test_masked_pairs_and_a_year_held_out(archive, tmp_path):
    cubesr.train(None, archive, out=tmp_path, model="rdn2", scale=4, hold_out_year=2020, tile_px=32, **QUICK)
    tiles, shares = read(tmp_path, "tiles.json"), read(tmp_path, "report.json")["stable_shares"]
    assert list(shares.values()) == pytest.approx([0.56, 0, 0], abs=0.03)
    pairs = {
        part: {(tile["input_date"], tile["truth_date"]) for tile in tiles if tile["split"] == part}
        for part in ("train", "validation", "test")
    }
    own = {(0, 0), (1, 1), (2, 2)}
    assert pairs == {"train": own | {(0, 1), (1, 0)}, "validation": own, "test": {(3, 3)}}
    places = [{tuple(tile["place"]) for tile in tiles if tile["split"] == part} for part in ("train", "validation")]
    assert not places[0] & places[1]
    masked = [tile for tile in tiles if tile["input_date"] != tile["truth_date"]]
    assert {tile["place"][1] for tile in masked} == {1, 2, 3}
    for tile in masked:
        known = np.isfinite(load_file(tmp_path / "tiles" / tile["file"])["truth"][0])
        columns = 128 * tile["place"][1] + np.arange(128)
        assert not known[:, columns < 216].any()
        assert known[:, columns > 232].mean() > 0.9


def test_no_coarse_image_of_a_year_held_out_is_trained_on(tmp_path):
    ground = TOWN[:, 128:384, 128:384]
    coarse = ground.reshape(4, 64, 4, 64, 4).mean((2, 4))
    cube = sharp_cube(np.stack([coarse, coarse + 0.01]), [2019, 2020], 10)
    archive = sharp_cube(np.stack([ground] * 2), [2019, 2020], 2.5)
    options = {"model": "sen4x-lite", "steps": 1, "batch": 1, "progress": False}
    cubesr.train(cube, archive, out=tmp_path, hold_out_year=2020, **options)
    for tile in read(tmp_path, "tiles.json"):
        frames = load_file(tmp_path / "tiles" / tile["file"])["frames"]
        assert (np.ptp(frames, axis=0).mean() > 0.005) == (tile["split"] == "test")


def test_masked_pairs_train_sen4x_on_real_revisits(tmp_path):
    coarse = TOWN.reshape(4, 128, 4, 128, 4).mean((2, 4))
    cube = as_cube(np.stack([coarse] * 4), days=[-370, -365, 0, 5])
    for year in (2022, 2023):
        write_raster(tmp_path / f"in/{year}0615.tif", TOWN, 2.5, names=BANDS)
    archive = cubesr.open_archive(tmp_path / "in", like=cube)
    weights = cubesr.train(cube, archive, out=tmp_path / "run", masked_pairs=True, steps=2, batch=2, progress=False)
    report = read(tmp_path / "run", "report.json")
    assert (report["started_from"], report["masked_tiles"]) == ("sen4x", 2 * 11)
    assert np.isfinite(pixels(cube.isel(x=slice(9), y=slice(9)).sr.upscale(weights))).all()


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([0], {}, "two dates or more"),
        ([0, 3], {"hold_out_year": 2020}, "two dates"),
        ([0, 1], {"hold_out_year": 2020}, "one of"),
    ],
)
def test_too_few_years(archive, tmp_path, steps, options, message):
    with pytest.raises(InputError, match=message):
        cubesr.train(None, archive.isel(time=steps), out=tmp_path / "run", model="espcn", **QUICK | options)
    assert not any(tmp_path.iterdir())


def test_the_command(tmp_path):
    for year in (2016, 2018, 2020):
        write_raster(tmp_path / f"in/{year}.tif", (500 * TOWN[:3]).clip(1, 255).astype("uint8"), 0.5)
    options = "--recipe cross-year --model espcn --scale 8 --hold-out-year 2020 --patch-px 16 --steps 2 --quiet"
    assert main(["train", f"{tmp_path}/in", "--out", f"{tmp_path}/run", *options.split()]) == 0
    assert read(tmp_path / "run", "report.json")["masked_tiles"] > 0
    assert models.find(tmp_path / "run").spec.scale == 8
