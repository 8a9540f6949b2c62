import numpy as np
import pytest
import rasterio
import xarray as xr
from helpers import TARGET, pixels, write_raster
from matplotlib.image import imread
from safetensors.numpy import load_file

import cubesr
from cubesr.cli import _parser, main
from cubesr.cli.advice import translate_advice
from cubesr.cli.upscale import separate_lists
from cubesr.demo.town import draw_usual_town
from cubesr.imaging.psf import degrade
from cubesr.sensors import BANDS_20M

BBOX = (3.002, 55.04, 3.008, 55.043)
QUICK = ["--bbox", *map(str, BBOX), "--model", "bicubic"]


def test_demo(tmp_path, capsys):
    assert main(["demo", str(tmp_path)]) == 0
    store = xr.open_zarr(tmp_path / "town.zarr")
    assert store.red.shape == (512, 512)
    assert "Synthetic" in store.attrs["comment"]
    assert "Synthetic" in (tmp_path / "catalog/catalog.json").read_text()
    assert 0.02 < store.target_hidden.mean() < 0.2
    assert store.blue.max() < 0.55  # the clouds were 0.72
    assert imread(tmp_path / "before-after.png").std() > 0.1
    assert main(["demo", str(tmp_path)]) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_upscale_does_what_the_accessor_does(town, tmp_path):
    days = "2023-06-15/2023-06-20"
    options = ["--bbox", *map(str, BBOX), "--datetime", days, "--target", TARGET, "--model", "sen4x-lite"]
    expected = pixels(cubesr.open_sentinel2(town, bbox=BBOX, datetime=days).sr.upscale("sen4x-lite", target=TARGET))
    assert main(["upscale", str(town), str(tmp_path / "a.zarr"), *options]) == 0
    assert np.array_equal(pixels(xr.open_zarr(tmp_path / "a.zarr")), expected)
    assert main(["upscale", str(town), str(tmp_path / "a.tif"), *options]) == 0
    with rasterio.open(tmp_path / "a.tif") as file:
        assert np.array_equal(file.read(), expected)
    assert (
        main(["upscale", str(town), str(tmp_path / "a.zarr"), *options, "--target", "2023-06-20", "--overwrite"]) == 0
    )
    assert xr.open_zarr(tmp_path / "a.zarr").sizes["time"] == 2


def test_bands_are_added_and_do_not_swallow_the_source(town, tmp_path, capsys):
    command = ["upscale", "--bands", "B8A", "swir16", str(town), str(tmp_path / "a.zarr"), "--datetime", TARGET, *QUICK]
    assert main(command) == 0
    assert set(xr.open_zarr(tmp_path / "a.zarr")) & set(BANDS_20M) == {"nir08", "swir16"}
    assert "of 6 bands" in capsys.readouterr().out
    assert main([*command, "--bands", "B01"]) == 1
    assert "--bands holds 'B01'" in capsys.readouterr().err


@pytest.fixture
def own_files(tmp_path):
    """Arguments for an orthophoto, and for Sentinel-2 in files that tell neither bands, scale nor offset."""
    town = draw_usual_town()[0][:, :256, :384]
    seen = degrade(town, 4)
    write_raster(tmp_path / "s2/20230615.tif", np.round(5000 * (seen[[2, 1, 0, 3]] + 0.1)).astype("uint16"), 10)
    photo = write_raster(tmp_path / "ortho_20230617.tif", (500 * town).clip(1, 255).astype("uint8"), 2.5)
    told = ["--sentinel2-bands", "B02", "B03", "B04", "B08", "--reflectance-scale", "2e-4", "--has-offset"]
    return [str(photo), "--sentinel2", str(tmp_path / "s2"), "--quiet", *told], town.mean((1, 2))


def test_train_is_told_how_to_read_sentinel2(own_files, tmp_path):
    arguments, levels = own_files
    assert main(["train", *arguments, "--model", "sen4x-lite", "--steps", "1", "--out", str(tmp_path / "run")]) == 0
    frames = [load_file(tile)["frames"].mean((0, 2, 3)) for tile in (tmp_path / "run/tiles").glob("*.safetensors")]
    assert np.mean(frames, 0) == pytest.approx(levels, abs=0.005)


def test_fill_gaps_is_told_how_to_read_sentinel2(own_files, tmp_path):
    arguments, levels = own_files
    assert main(["fill-gaps", *arguments, "--model", "none", "--out", str(tmp_path / "a.zarr")]) == 0
    assert np.nanmean(pixels(xr.open_zarr(tmp_path / "a.zarr")), (1, 2, 3)) == pytest.approx(levels, abs=0.005)


def test_a_model_for_other_pixels_runs_only_when_asked(own_files, town, tmp_path, capsys):
    model = cubesr.models.save(cubesr.models.build("bicubic"), tmp_path / "model.safetensors", pixel_m=20)
    for command in (["upscale", str(town), "--datetime", TARGET, "--quiet"], ["fill-gaps", *own_files[0], "--out"]):
        arguments = [*command, str(tmp_path / f"{command[0]}.zarr"), "--model", str(model)]
        assert main(arguments) == 1
        assert "--no-check-resolution" in capsys.readouterr().err
        assert main([*arguments, "--no-check-resolution"]) == 0


@pytest.mark.parametrize("options", [["--model", "nope"], ["--datetime", "1999"], ["--target", "soon"]])
def test_errors_are_one_line_and_leave_nothing(town, tmp_path, capsys, options):
    assert main(["upscale", str(town), str(tmp_path / "a.zarr"), *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert options[1] in line
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "in out --target 2023-06-15 2023-07",
        "--target 2023-06-15 2023-07 in out",
        "in --target 2023-06-15 2023-07 out",
        "--target 2023-06-15 in --target 2023-07 out",
    ],
)
def test_targets_stand_anywhere(words):
    args = _parser().parse_args(["upscale", *separate_lists(words.split())])
    assert (args.source, args.output, args.target) == (["in"], "out", ["2023-06-15", "2023-07"])


def test_a_series_of_true_colour_cogs(town, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert main(["upscale", "--target", TARGET, "2023-06-20", str(town), str(tmp_path), "--true-colour", *QUICK]) == 0
    for day in (TARGET, "2023-06-20"):
        with rasterio.open(tmp_path / f"{day}.tif") as file:
            assert file.dtypes == ("uint8",) * 3
    assert not capsys.readouterr().err
    monkeypatch.delenv("TQDM_DISABLE")
    assert main(["upscale", str(town), str(tmp_path / "one"), "--cog", "--pack", "--target", TARGET, *QUICK]) == 0
    with rasterio.open(tmp_path / f"one/{TARGET}.tif") as file:
        assert file.dtypes == ("uint16",) * 4
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words", ["a.png", "a.NC", "a.jp2/", "a.zarr --true-colour", "a.tif --append", "a --cog --overviews"]
)
def test_an_output_s_name_must_fit_its_format(words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (["upscale", "absent"], ["fill-gaps", "absent", "--coarse", "absent", "--out"]):
        assert main([*command, *words.split()]) == 1
        assert "a Zarr store" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("python", "command"),
    [
        ("It exists. Pass overwrite=True (--overwrite).", "It exists. Pass --overwrite."),
        ("Odd. Use model='bicubic', or check_resolution=False.", "Odd. Use --model bicubic, or --no-check-resolution."),
        ("None for bbox=(1.5, -2, 3, 4) and datetime=None.", "None for --bbox 1.5 -2 3 4 and no --datetime."),
        ("Odd. Pass has_offset=True or False, or dates={'a': ...}.", "Odd. Pass --has-offset or --no-has-offset."),
        ("Odd. Pass has_offset={'*': False}.", "Odd. Pass --scene-has-offset '*=no'."),
        ("No target_hidden. Raise max_days.", "No target_hidden. Raise --max-days."),
        ("Odd. Pass scale=1 / 10000.", "Odd. Pass --reflectance-scale 0.0001."),
        ("Odd. Call `cube.isel(x=1)`, or load less. Use cubesr.open_archive(..., like=cube).", "Odd. Load less."),
        ("Odd. Run `pip install x`, or cubesr.train.", "Odd. Run `pip install x`, or `cubesr train`."),
        (
            "No 'model=a' in /crs=1/to_cog.tif. Rename to_zarr.tif.",
            "No 'model=a' in /crs=1/to_cog.tif. Rename to_zarr.tif.",
        ),
    ],
)
def test_advice_is_in_flags(python, command):
    assert translate_advice(python, _parser().parse_args(["upscale", "in", "out"]).flags) == command


def test_a_keyword_gets_the_flag_of_the_source_that_it_is_for(own_files, tmp_path, capsys):
    photo, _, folder, *_ = own_files[0]
    assert main(["fill-gaps", photo, "--sentinel2", folder, "--out", str(tmp_path / "a.zarr")]) == 1
    advice = capsys.readouterr().err
    assert "--sentinel2-bands" in advice
    assert "=" not in advice


@pytest.mark.parametrize("output", ["a.zarr", "a --cog"])
def test_periods_end_with_what_they_show(town, tmp_path, capsys, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    options = ["--target", "2023-06/2023-07", "--every", "MS", "--max-days", "20", *QUICK]
    assert main(["upscale", str(town), *output.split(), *options]) == 0
    fine = cubesr.open_sentinel2(town, bbox=BBOX).sr.upscale("bicubic", target=["2023-06", "2023-07"], max_days=20)
    for line, (start, month) in zip(capsys.readouterr().out.splitlines()[1:], fine.groupby("time"), strict=True):
        days = start.astype("M8[D]") + np.unique(month.days_from_target).astype("m8[D]")
        shown = f"{str(start)[:10]}: shows {', '.join(map(str, days))}"
        assert line == f"{shown}; {month.target_hidden.values.mean():.1%} filled from outside the target."


def test_scenes_can_be_left_out_or_overruled(town, tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr(cubesr, "dry_run", lambda cube, **options: given.update(cube=cube))
    assert (
        main(
            [
                "upscale",
                str(town),
                "a.zarr",
                "--dry-run",
                "--exclude",
                "*0615*",
                "*06-15*",
                "--scene-has-offset",
                "*=no",
            ]
        )
        == 0
    )
    expected = cubesr.open_sentinel2(town, has_offset={"*": False}).drop_sel(
        time=cubesr.open_sentinel2(town).time.sel(time=TARGET)
    )
    assert np.array_equal(given["cube"].red[-1], expected.red[-1], equal_nan=True)
    assert np.array_equal(given["cube"].time, expected.time)
