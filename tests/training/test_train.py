"""``cubesr.train`` and ``cubesr train``, on a made-up town."""

import json
import subprocess
import sys
import time
from collections import Counter
from importlib import import_module
from itertools import chain, pairwise

import numpy as np
import pytest
import shapely
import torch
from helpers import BANDS, as_cube, item, no_computing, pixels, write_raster
from safetensors.numpy import load_file
from safetensors.torch import save_file
from scipy import ndimage

import cubesr
from cubesr import models
from cubesr.cli import main
from cubesr.core.grid import Grid
from cubesr.demo.town import draw_town
from cubesr.errors import InputError, ModelError, OutputExistsError
from cubesr.io.readers import composite as reader
from cubesr.nn.vgg import _STAGES
from cubesr.sensors import BANDS_20M
from cubesr.training import losses
from cubesr.training import tiles as split
from cubesr.training.footprint import locate_footprint, record_footprint
from cubesr.training.losses import BatchErrors, Sample
from cubesr.training.samples import held_out
from cubesr.training.simulator.sensor import Acquisition, observe

TOWN = draw_town(np.random.default_rng(4))  # the demo's
DISPLAY = (255 * (TOWN / 0.5).clip(0, 1) ** 0.6).round().astype("uint8")
QUICK = {"model": "sen4x-lite", "steps": 4, "batch": 2, "progress": False}
ONE_STEP = QUICK | {"steps": 1}
CORNER = {"y": slice(256, None), "x": slice(256, None)}  # of the archive: four tiles of the town's centre


def photograph(folder, image=DISPLAY, off_px=0, corner=(400_000, 5_000_000)):
    return write_raster(folder / "ortho_20230617.tif", image, 2.5, (corner[0] + 2.5 * off_px, corner[1]))


@pytest.fixture(scope="module")
def cube():
    rng = np.random.default_rng(0)
    return as_cube(np.stack([observe(torch.from_numpy(TOWN), Acquisition(), rng).numpy() for _ in range(3)]))


@pytest.fixture(scope="module")
def archive(cube, tmp_path_factory):
    return cubesr.open_archive(photograph(tmp_path_factory.mktemp("archive")), like=cube)


def read(folder, name):
    return json.loads((folder / name).read_text())


def test_an_offset_archive_is_moved_onto_the_true_ground(cube, tmp_path):
    def psnr(name, off_px, align):
        archive = cubesr.open_archive(photograph(tmp_path / "in" / name, off_px=off_px), like=cube)
        cubesr.train(cube, archive.isel(CORNER), out=tmp_path / name, align=align, **ONE_STEP)
        errors = []
        for entry in read(tmp_path / name, "tiles.json"):
            y, x = 256 + 128 * np.array(entry["place"])
            truth = load_file(tmp_path / name / "tiles" / entry["file"])["truth"]
            errors.append(truth - TOWN[:, y : y + 128, x : x + 128])
        return -10 * np.log10(np.nanmean(np.square(errors)))

    assert min(psnr(f"aligned{off}", off, True) for off in (1, 4)) > 45
    assert psnr("unaligned", 1, False) < 35
    shifts = np.array([entry["shift_px"] for entry in read(tmp_path / "aligned4", "tiles.json")])
    assert np.abs(np.median(shifts, 0) - (0, 1)).max() < 0.03


def test_fine_tuning_helps_and_reports(cube, archive, tmp_path, capsys):
    weights = cubesr.train(cube, archive, out=tmp_path, model="sen4x-lite", steps=30, batch=2)
    report, log = (
        read(tmp_path, "report.json"),
        list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())),
    )
    assert (report["started_from"], report["revisits"]) == ("sen4x-lite", "real")
    assert report["tiles"] == {"train": 11, "validation": 3, "test": 2}
    assert report["validation_db"] == max(line["validation_db"] for line in log) > log[0]["validation_db"] > 1
    assert report["start_validation_db"] == log[0]["validation_db"]
    assert report["test_db"] > report["start_test_db"] > 1
    printed = capsys.readouterr()
    assert "30/30" in printed.err
    assert float(printed.out.partition("from ")[2].split()[0]) == pytest.approx(report["start_test_db"], abs=0.01)
    assert cube.isel(x=slice(9), y=slice(9)).sr.upscale(weights, uncertainty=True).uncertainty.notnull().all()


def test_the_paper_s_preparation(tmp_path):
    ground = np.tile(TOWN, (1, 2, 4))[:, :632, : 3 * 632]
    frame = observe(torch.from_numpy(ground.copy()), Acquisition(), np.random.default_rng(0)).numpy()
    frame[..., :158] *= 2
    cube = as_cube(np.stack([frame, frame + 0.3, frame + 0.01, frame]), days=[0, 735, -700, 7])
    archive = cubesr.open_archive(photograph(tmp_path, (4000 * ground).astype("f4")[:3]), like=cube, bands=BANDS[:3])
    cubesr.train(cube, archive, out=tmp_path / "run", recipe="paper", **ONE_STEP)
    entries = read(tmp_path / "run", "tiles.json")
    assert [entry["patches"] for entry in entries] == [[[y, x] for y in (0, 48, 94) for x in (0, 48, 94)]] * 3
    tile = load_file(tmp_path / "run/tiles" / entries[0]["file"])
    assert (tile["frames"].shape, tile["truth"].shape) == ((8, 3, 158, 158), (3, 632, 632))
    low, high = np.percentile(frame[:3], (2, 98), (1, 2))[..., None, None]  # of the scene, not of the tile
    assert np.allclose(tile["frames"][0], frame[:3, :, :158].clip(low, high), atol=2e-4)
    assert np.allclose(tile["frames"][1:].mean((1, 2, 3)) - tile["frames"][0].mean(), [0, 0.01] + [0] * 5, atol=1e-3)
    quartiles = [np.nanpercentile(image, (25, 50, 75), (1, 2)) for image in (tile["truth"], tile["frames"][0])]
    assert np.allclose(*quartiles, atol=2e-3)
    assert {"optimiser": "adam", "learning_rate": 1e-4}.items() <= read(tmp_path / "run", "run.json").items()


@pytest.mark.parametrize("clip", [False, True])
def test_a_cloud_that_no_mask_flags_is_not_trained_on(cube, archive, tmp_path, clip):
    cloud = np.exp(-(((np.hypot(*(np.mgrid[:128, :128] - 64))) / 20) ** 4)).astype("f4")
    cloudy = cube.copy(deep=True)
    for band in BANDS:
        cloudy[band][0] += cloud * (0.6 - cube[band][0].values)
    blue = []
    for name, source in [("clear", cube), ("cloudy", cloudy)]:
        cubesr.train(source, archive, out=tmp_path / name, clip=clip, **ONE_STEP)
        tiles = [load_file(path) for path in (tmp_path / name).glob("tiles/*.safetensors")]
        blue.append([np.mean([tile["frames"][:, 2] for tile in tiles]), len(tiles)])
    assert blue[1] == pytest.approx(blue[0], abs=0.002)


def test_the_split_is_by_place():
    rng = np.random.default_rng(0)
    texture = {place: rng.random() ** 3 for place in np.ndindex(20, 20)}
    parts = split.split_tiles(texture)
    assert Counter(parts.values()) == {"train": 280, "validation": 80, "test": 40}
    assert all(max(place) < 5 or min(place) >= 15 for place, part in parts.items() if part == "test")
    train, validation = (np.mean([texture[p] for p in parts if parts[p] == part]) for part in ("train", "validation"))
    assert validation == pytest.approx(train, rel=0.05)


@pytest.mark.parametrize("downsampled", [False, True])
def test_an_undeclared_black_or_marked_collar_is_not_trained_on(cube, archive, tmp_path, downsampled):
    inside = archive.x > archive.x[150]
    clean = archive.compute().drop_attrs().rio.write_crs(archive.rio.crs)
    options = QUICK | {"steps": 1, "scale": 4}
    weights = [
        cubesr.train(None if downsampled else cube, clean.where(inside, value), out=tmp_path / str(value), **options)
        for value in (np.nan, 0, -9999)
    ]
    assert len({path.read_bytes() for path in weights}) == 1


def test_an_archive_of_part_of_the_cube(cube, archive, tmp_path):
    cubesr.train(cube, archive.isel(x=slice(42, None), y=slice(81, 470)), out=tmp_path, **QUICK)
    assert np.abs([entry["shift_px"] for entry in read(tmp_path, "tiles.json")]).max() < 0.1
    assert read(tmp_path, "report.json")["test_db"] > 1


def test_a_slice_of_a_stac_cube_reads_only_the_dates_that_selection_needs(cube, tmp_path, monkeypatch):
    frame = pixels(cube)[:, 0]
    items = [item(tmp_path / "cube", f"day{day}", frame, day=day) for day in range(-50, 50, 5)]
    opened = cubesr.open_sentinel2(items).isel(x=slice(9, 120), y=slice(5, 100))
    archive = cubesr.open_archive(photograph(tmp_path, corner=(499_980, 6_100_020)), like=opened)
    days, read_file = set(), reader.read_file
    monkeypatch.setattr(reader, "read_file", lambda scene, *rest: days.add(scene.id) or read_file(scene, *rest))
    options = QUICK | {"model": "espcn", "steps": 1}
    cubesr.train(opened, archive.isel(x=slice(8, None)), out=tmp_path / "run", **options)
    trained_on = days.copy()
    days.clear()
    opened.sr.select_revisits(1, target="2023-06-17").compute()
    assert trained_on == days
    assert 0 < len(days) < 9
    assert np.abs([entry["shift_px"] for entry in read(tmp_path / "run", "tiles.json")]).max() < 1


@pytest.mark.parametrize("by", ["open_archive", "another tool", "the simulator's open_archive"])
def test_an_interpolated_archive_is_refused(cube, tmp_path, by):
    coarse = DISPLAY.reshape(4, 128, 4, 128, 4).mean((2, 4))
    path = write_raster(tmp_path / "2023.tif", coarse.astype("uint8"), 10, names=BANDS)
    if by == "another tool":
        path = photograph(tmp_path, np.stack([ndimage.zoom(band, 4) for band in coarse]).clip(1, 255).astype("uint8"))
    archive = cubesr.open_archive(path, like=cube)
    with pytest.raises(InputError, match=r"interpolated from pixels of about (10|9\.\d) m"):
        cubesr.train(None if "simulator" in by else cube, archive, out=tmp_path / "run", **QUICK)


def test_one_interpolated_date_is_left_out(cube, tmp_path):
    photograph(tmp_path / "in")
    write_raster(tmp_path / "in/2022.tif", DISPLAY[:, ::4, ::4], 10, names=BANDS)
    archive = cubesr.open_archive(tmp_path / "in", like=cube).isel(CORNER)
    cubesr.train(cube, archive, out=tmp_path / "run", **ONE_STEP)
    assert read(tmp_path / "run", "report.json")["left_out"] == {"interpolated": 4}
    assert {entry["truth_date"] for entry in read(tmp_path / "run", "tiles.json")} == {1}


def test_a_small_archive_gets_tiles_that_fit_or_the_least_area(cube, tmp_path):
    wide = cube.isel(time=[0]).pad(y=(0, 256), x=(0, 256))
    wide = Grid((384, 384), Grid.of(cube).transform, cube.rio.crs).label(wide)
    archive = cubesr.open_archive(photograph(tmp_path, DISPLAY[:, :256, :256]), like=wide)
    cubesr.train(wide, archive, out=tmp_path / "run", **ONE_STEP)
    assert {entry["side"] for entry in read(tmp_path / "run", "tiles.json")} == {48}  # half of what the cube suits
    with pytest.raises(InputError, match=r"at least 960 x 320 m .*patch_px"):
        cubesr.train(cube, archive.isel(y=slice(100), x=slice(256)), out=tmp_path / "less", **ONE_STEP)


def test_a_checkpoint_records_its_ground_and_hands_it_on(cube, archive, tmp_path):
    def learnt(run):
        tiles = [entry["place"] for entry in read(tmp_path / run, "tiles.json") if entry["split"] != "test"]
        return shapely.union_all([shapely.box(128 * x, 128 * y, 128 * x + 128, 128 * y + 128) for y, x in tiles])

    first = cubesr.train(cube, archive.isel(CORNER), out=tmp_path / "a", **ONE_STEP)
    copy = models.save(models.load(models.find(first)), tmp_path / "copy.safetensors")
    north = archive.isel(y=slice(256), x=slice(256))
    second = models.find(cubesr.train(cube, north, out=tmp_path / "b", **ONE_STEP | {"model": copy}))
    expected = shapely.affinity.translate(learnt("a"), 256, 256) | learnt("b")
    assert (locate_footprint(second.spec.footprint, Grid.of(archive)) ^ expected.buffer(-0.5)).area < 1
    assert second.spec.format_version == 3
    in_degrees = Grid.of(archive.red[0].compute().rio.reproject(4326))
    assert locate_footprint(second.spec.footprint, in_degrees).area > 0.3 * np.prod(in_degrees.shape)
    assert not locate_footprint(second.spec.footprint, Grid.of(archive.assign_coords(x=archive.x + 9000))).area


def test_scattered_ground_fits_in_a_checkpoint_s_header(archive):
    windows = [np.s_[y : y + 1, x : x + 1] for y in range(0, 60, 2) for x in range(0, 60, 2)]
    footprint = record_footprint(windows, grid := Grid.of(archive))
    assert len(str(footprint)) < 1000
    assert locate_footprint(footprint, grid).bounds == pytest.approx((0.5, 0.5, 58.5, 58.5))


def test_all_years_of_a_place_share_a_part(cube, tmp_path):
    photograph(tmp_path / "in")
    write_raster(tmp_path / "in/2022.tif", DISPLAY[..., :300], 2.5)
    write_raster(tmp_path / "in/2010.tif", DISPLAY, 2.5)
    cubesr.train(cube, cubesr.open_archive(tmp_path / "in", like=cube), out=tmp_path / "run", **QUICK)
    entries = read(tmp_path / "run", "tiles.json")
    assert len({(*e["place"], e["split"]) for e in entries}) == len({tuple(e["place"]) for e in entries}) < len(entries)
    assert all(max(patch) + 32 <= entry["side"] for entry in entries for patch in entry["patches"])
    assert read(tmp_path / "run", "report.json")["left_out"]["no revisit near its date"] == 16


def test_a_killed_command_goes_on_to_the_same_weights(town, tmp_path, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):  # an earlier LocalCluster leaves them at 1
        monkeypatch.setenv(name, str(torch.get_num_threads()))
    path = photograph(tmp_path, DISPLAY[:, :256, :256], corner=(499_980, 6_100_020))
    arguments = ["train", str(path), "--sentinel2", str(town), "--model", "sen4x-lite", "--steps", "30", "--batch", "1"]
    command, log = [sys.executable, "-m", "cubesr", *arguments, "--quiet", "--out"], tmp_path / "broken/log.jsonl"
    with subprocess.Popen([*command, tmp_path / "broken"]) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 2):
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "broken/model.safetensors").exists()
    lines = log.read_text().splitlines()[:2]
    for name in ("broken", "whole"):
        assert main([*arguments, "--quiet", "--out", str(tmp_path / name)]) == 0
    assert log.read_text().splitlines()[:2] == lines
    assert models.find(tmp_path / "broken").sha256 == models.find(tmp_path / "whole").sha256
    assert main([*arguments, "--seed", "1", "--out", str(tmp_path / "whole")]) == 1


@pytest.mark.parametrize(
    "image", [TOWN, DISPLAY[:3], (4000 * TOWN).astype("uint16")], ids=["reflectance", "rgb", "raw"]
)
def test_an_archive_alone_through_the_simulator(tmp_path, image, monkeypatch):
    monkeypatch.setattr(import_module("cubesr.training.train"), "held_out", lambda *args, **_: held_out(*args, 1))
    image = image[:, 256:, 256:]
    archive = cubesr.open_archive(photograph(tmp_path, image), bands=["red", "green", "blue", "nir"][: len(image)])
    weights = cubesr.train(archive=archive, out=tmp_path / "run", **ONE_STEP)
    report = read(tmp_path / "run", "report.json")
    assert report["revisits"] == "simulated"
    assert report["test_db"] > 1
    assert len(models.find(weights).spec.bands) == 4


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    """VGG-16's layout, narrow and untrained."""
    torch.manual_seed(0)
    weights = {}
    for number, (inputs, outputs) in zip(chain(*_STAGES), pairwise([3] + [8] * 13), strict=True):
        weights[f"features.{number}.weight"] = torch.randn(outputs, inputs, 3, 3) / 6
        weights[f"features.{number}.bias"] = torch.zeros(outputs)
    save_file(weights, path := tmp_path_factory.mktemp("vgg") / "vgg.safetensors")
    return path


@pytest.mark.parametrize("name", ["sen4x", "sen4x-late", "swin2sr", "highresnet", "esrgan"])
def test_every_network_trains_from_scratch_at_another_scale(cube, tmp_path, name, vgg):
    archive = cubesr.open_archive(photograph(tmp_path, DISPLAY[:3]), like=cube, resolution=5)
    archive = archive.isel(y=slice(128, 192), x=slice(128, 192))
    options = QUICK | {"model": name, "perceptual": str(vgg), "patch_px": 16}
    weights = cubesr.train(cube, archive, out=tmp_path / "run", **options)
    fine = cube.isel(x=slice(9), y=slice(9)).sr.upscale(weights)
    assert (fine.red.shape, "nir" in fine) == ((18, 18), False)
    state = load_file(tmp_path / "run/state.safetensors")
    assert all(values.any() for key, values in state.items() if key.startswith("trained/network.head"))
    assert any("critic" in key for key in state) == (name == "esrgan")


def test_the_critic_learns_to_tell_and_the_generator_to_deceive(vgg, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(losses, "_PIXEL", 0)
    monkeypatch.setattr(losses, "_PERCEPTUAL", 0)
    loss, truth = losses.AdversarialLoss(4, vgg), torch.from_numpy(TOWN[None, :, 250:314, 250:314])
    sample = Sample(torch.zeros(1, 1, 4, 16, 16), truth)
    fake = torch.nn.functional.avg_pool2d(truth, 5, 1, 2).requires_grad_()

    def lead_of_truth(parameters):
        optimiser = torch.optim.Adam(parameters, 1e-3)
        for _ in range(15):
            optimiser.zero_grad()
            loss(BatchErrors(fake, sample), 1).backward()
            optimiser.step()
        white = 3 * sample.trim(truth).mean((2, 3), keepdim=True) + 0.02
        return (loss.critic(sample.trim(truth) / white) - loss.critic(sample.trim(fake) / white)).mean().item()

    told = lead_of_truth(loss.parameters())
    assert told > 1
    assert lead_of_truth([fake]) < told / 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c, a: {"archive": a.assign_coords(x=a.x + 1)}, InputError, "not nested.*like=cube"),
        (lambda c, a: {"archive": a.assign_coords(time=[np.datetime64("2015")])}, InputError, "within 730 days"),
        (lambda c, a: {"archive": a.drop_vars("nir"), "pretrained": True}, ModelError, "pretrained=False"),
        (lambda c, a: {"cube": None, "archive": c}, InputError, "resolution=2.5"),
        (lambda c, a: {"archive": None}, InputError, "archive="),
        (lambda c, a: {"epochs": 3}, InputError, "no setting.*steps"),
        (lambda c, a: {"steps": 0}, InputError, "at least 1"),
        (lambda c, a: {"loss": "l2"}, InputError, "unknown"),
        (lambda c, a: {"loss": "task"}, InputError, "segmenter="),
        (lambda c, a: {"segmenter": "sen4x-lite"}, ModelError, "no land-cover network"),
        (lambda c, a: {"model": "bicubic"}, ModelError, "nothing to learn"),
    ],
)
def test_bad_calls_fail_before_any_work(cube, archive, tmp_path, change, error, message):
    with no_computing(), pytest.raises(error, match=message):
        cubesr.train(**{"cube": cube, "archive": archive, "out": tmp_path} | QUICK | change(cube, archive))
    assert not list(tmp_path.iterdir())


def test_other_ground_and_other_folders_are_refused(cube, archive, tmp_path):
    noise = np.random.default_rng(0).integers(1, 255, DISPLAY.shape, "uint8")
    with pytest.raises(InputError, match="no match between the images"):
        cubesr.train(cube, cubesr.open_archive(photograph(tmp_path, noise), like=cube), out=tmp_path / "run", **QUICK)
    assert cubesr.train(cube, archive, out=tmp_path / "run", **QUICK).exists()
    with pytest.raises(OutputExistsError):
        cubesr.train(cube, archive, out=tmp_path, **QUICK)


def test_a_cube_and_an_archive_in_other_forms_train_the_same_weights(cube, archive, tmp_path):
    stored, archive = (cube * 1e4).round().clip(1), archive.isel(CORNER)
    clean = cubesr.train(stored / np.float32(1e4), archive, out=tmp_path / "clean", **QUICK)
    stored = stored.assign(dict.fromkeys(BANDS_20M, stored.red))
    packed = (stored + 1000).astype("uint16").rename(red="B04", green="B03", blue="B02", nir="B08").to_dataarray("band")
    packed = packed.assign_attrs(scale_factor=1e-4, add_offset=-0.1).isel(time=[2, 0, 1, 0], y=slice(None, None, -1))
    turned = archive.rename(red="Red", x="easting").transpose("easting", "y", "time")
    assert cubesr.train(packed, turned, out=tmp_path / "odd", **QUICK).read_bytes() == clean.read_bytes()
    assert cubesr.models.find(clean).spec.pixel_m == 10
