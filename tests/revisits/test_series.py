"""Several targets at once, areas, and the dry run."""

import json
from collections import Counter
from itertools import pairwise

import dask
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from helpers import BANDS, CLOUD, TARGET, as_cube, clear_scl, cover, item, no_computing, pixels, revisits, texture
from odc.geo import Geometry
from scipy import ndimage
from skimage.registration import phase_cross_correlation

import cubesr
from cubesr.cli import main
from cubesr.errors import InputError
from cubesr.inference.runner import Runner
from cubesr.io.readers import composite as reader
from cubesr.revisits import clouds, composite, mosaic
from cubesr.revisits.plan import plan_selection

MONTHS = [str((pd.Timestamp(TARGET) + pd.Timedelta(days=30 * month)).date()) for month in range(12)]


def shifted(image, shift):
    return np.fft.ifft2(ndimage.fourier_shift(np.fft.fft2(image), (0, *shift))).real.astype("float32")


def count_calls(monkeypatch, owner, name, key=lambda *args: None):
    calls, original = Counter(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.update([key(*args)]) or original(*args, **kwargs))
    return calls


def test_a_series_stands_still():
    shifts = np.random.default_rng(0).normal(0, 0.5, (12, 2))
    cube = as_cube(np.stack([shifted(texture(48, 48), shift) for shift in shifts]), days=30 * np.arange(12))

    def positions(**options):
        series = cube.sr.upscale("sen4x-lite", target=MONTHS, **options).red.values[:, 16:-16, 16:-16]
        window = np.outer(*[np.hanning(160)] * 2)
        truth = ndimage.zoom(texture(48, 48)[0], 4, grid_mode=True, mode="grid-wrap")[16:-16, 16:-16]
        reference, *images = ((image - image.mean()) * window for image in (truth, *series))
        return (
            np.array([phase_cross_correlation(i, reference, upsample_factor=50, normalization=None)[0] for i in images])
            / 4
        )

    assert np.abs(positions(geometry="own") - shifts).max() < 0.05
    assert np.abs(positions() - shifts[6]).max() < 0.05
    assert np.abs(positions(geometry=MONTHS[1]) - shifts[1]).max() < 0.05


def test_a_real_series_stands_still_through_the_seasons(real_data):
    data = np.load(real_data / "sentinel2/flanders.npz")
    clear = np.isin(data["scl"], [2, 4, 5, 6, 7]).mean((1, 2)) > 0.995
    cube = as_cube((data["rgbn"][clear] / 1e4).astype("f4")).assign_coords(time=pd.to_datetime(data["time"][clear]))

    def jitter_m(geometry):
        red = cube.sr.upscale("sen4x-lite", target=cube.time.values[::4], geometry=geometry).red.values.clip(0, 0.25)
        detail = (red - ndimage.gaussian_filter(red, (0, 4, 4))) * np.outer(*[np.hanning(256)] * 2)
        steps = [phase_cross_correlation(*two, upsample_factor=50, normalization=None)[0] for two in pairwise(detail)]
        return 2.5 * np.sqrt(np.square(steps).sum(1).mean())

    assert jitter_m("auto") < 1 < 5 < jitter_m("own")


def test_a_date_upscaled_later_can_join_the_geometry():
    cube = as_cube(np.stack([shifted(texture(30, 30), (0.2 * step, 0)) for step in range(4)]))
    series = cube.sr.upscale("sen4x-lite", target=[TARGET, "2023-06-20", "2023-06-30"])
    day = json.loads(series.attrs["cubesr_options"])["geometry"]
    assert np.array_equal(
        pixels(cube.sr.upscale("sen4x-lite", target=TARGET, geometry=np.datetime64(day))), pixels(series)[:, 0]
    )


def test_a_series_keeps_its_pixels_and_tells_their_shift():
    frames = np.stack([shifted(texture(40, 280), shift) for shift in [(0.5, -1.8), (0, 0), (-0.3, 0.4)]])
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[0, 10:20, 100:120])
    options = {"n": 3, "targets": [TARGET], "geometry": "2023-06-20", "shift_result": True}
    (stack,) = plan_selection(as_cube(frames, scl=scl), BANDS, **options).compute_stacks()
    clear = scl[0] != CLOUD
    assert np.abs(stack.images[0] - frames[0])[:, clear].max() < 1e-7
    assert np.abs(stack.images - shifted(texture(40, 280), (0.5, -1.8)))[..., 6:-6, 6:-6].max() < 0.003
    assert np.abs(stack.shift.T - (0.5, -1.8)).max() < 0.03
    assert np.array_equal(stack.quality["target_hidden"].any(0), np.roll(~clear.all(0), 2))


def test_blocks_share_what_they_found_out_about_the_tiles_between_them(monkeypatch):
    cube = as_cube(revisits(3, 16, 1100))
    matches = count_calls(monkeypatch, composite, "find_shifts", lambda images, clear, pairs, _: len(pairs))
    searches = count_calls(monkeypatch, clouds.CloudDetector, "_find_obscured")
    best = cube.sr.select_revisits(target=TARGET)
    for computed in (1, 2):  # nothing outlives a computation
        best.red.compute(scheduler="sync")
        assert (sum(matches.elements()), searches.total()) == (computed * 2 * 8, computed * 3 * 8)


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_twelve_targets_share_reads_and_registration(year_of_files, tmp_path, monkeypatch, scheduler):
    cube = cubesr.open_sentinel2(year_of_files)
    reads = count_calls(monkeypatch, reader, "read_file", lambda scene, name, *_: (scene.id, name))
    matches = count_calls(monkeypatch, composite, "find_shifts", lambda images, clear, pairs, _: len(pairs))
    with dask.config.set(scheduler=scheduler):
        cube.sr.upscale("bicubic", target=MONTHS, revisits=8).sr.to_zarr(tmp_path / "a.zarr")
    assert len(reads) == 34 * 5
    assert reads.total() <= 1.15 * len(reads)  # each target by itself would read 2.8 times as much
    assert sum(matches.elements()) < 1.5 * 34  # and would register 84 times


@pytest.fixture(scope="module")
def year_of_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("year")
    return [item(folder, f"d{day}", texture(24, 24), day=day) for day in range(0, 340, 10)]


def utm(*corners):
    """A polygon from (column, row) corners of ``as_cube``'s grid."""
    return Geometry(shapely.Polygon([(400_000 + 10 * x, 5_000_000 - 10 * y) for x, y in corners]), 32631)


def test_outside_an_area_nothing_is_computed_and_inside_nothing_changes(monkeypatch, tmp_path):
    cube, area = as_cube(revisits(3, 20, 1600)), utm((20.5, 2.5), (150.5, 2.5), (20.5, 15.5))
    whole = cube.sr.upscale("sen4x-lite", target=TARGET).compute()
    tiles = count_calls(monkeypatch, Runner, "map", lambda self, tiles, _: len(tiles))
    selections = count_calls(monkeypatch, mosaic, "choose_dates")
    cube.sr.upscale("sen4x-lite", target=TARGET, area=area).sr.to_zarr(tmp_path)
    assert (tiles, selections.total()) == ({1: 1}, 1)
    assert [path.name for path in tmp_path.glob("red/0*")] == ["0.0"]
    part = xr.open_zarr(tmp_path).compute()
    distance = shapely.distance(area.geom, shapely.points(*np.meshgrid(part.x[:700], part.y)))
    known = part.red.notnull().values
    assert known[:, :700][distance == 0].all()
    assert not known[:, :700][distance > 1.8].any()
    assert np.array_equal(known, part.clear_revisits > 0)
    assert np.allclose(pixels(part)[:, known], pixels(whole)[:, known], rtol=0, atol=1e-4)


def test_forms_of_an_area(tmp_path):
    cube, area = as_cube(revisits(1, 12, 12)), utm((1.5, 2.5), (9.3, 2.5), (1.5, 8.2))
    lon_lat = area.to_crs(4326)
    feature = {"type": "Feature", "properties": {}, "geometry": lon_lat.json}
    (tmp_path / "bom.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}), "utf-8-sig")
    old_style = area.json | {"crs": {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32631"}}}
    expected = cube.sr.upscale("bicubic", area=area).red.isnull()
    assert 0.6 < expected.mean() < 0.9
    for form in (lon_lat.geom, feature, old_style, tmp_path / "bom.geojson"):
        assert cube.sr.upscale("bicubic", area=form).red.isnull().equals(expected)
    assert cube.sr.select_revisits().sr.upscale("bicubic", area=area).red.isnull().equals(expected)
    swapped = shapely.transform(lon_lat.geom, lambda points: points[:, ::-1])
    for form, message in [(swapped, "Longitude comes first"), (area.geom, "another CRS"), (swapped.centroid, "extent")]:
        with pytest.raises(InputError, match=message):
            cube.sr.upscale(area=form)
    with pytest.raises(InputError, match="cannot be read"):
        cube.sr.upscale(area="nowhere.geojson")


def test_ground_without_data_runs_no_network(monkeypatch):
    frames = revisits(2, 4, 1300)
    frames[..., 256:] = np.nan
    tiles = count_calls(monkeypatch, Runner, "map", lambda self, tiles, _: len(tiles))
    assert as_cube(frames).sr.upscale("bicubic", target=TARGET).compute().red.count() == 16 * 1024
    assert tiles == {1: 1}


def test_a_dry_run_reads_nothing_and_foretells_the_job(tmp_path, monkeypatch):
    cube = cubesr.open_sentinel2([item(tmp_path, f"d{day}", texture(20, 1100), day=day) for day in range(0, 50, 5)])
    reads = count_calls(monkeypatch, reader, "read_file")
    with no_computing():
        estimate = cube.sr.dry_run("sen4x-lite", target=TARGET, revisits=3)
    assert not reads
    fine = cube.sr.upscale("sen4x-lite", target=TARGET, revisits=3).compute()
    assert (estimate.area_km2, estimate.shape) == (pytest.approx(2.2), fine.red.shape)
    assert (estimate.least_reads, estimate.most_reads) == (reads.total(), 100)
    assert estimate.output_bytes == sum(fine[name].nbytes for name in fine) > fine[BANDS].to_dataarray().nbytes


def test_the_command_takes_an_area_and_a_dry_run(town, tmp_path, capsys):
    area = Geometry(shapely.box(500_100, 6_099_100, 500_600, 6_099_500), 32631).to_crs(4326)
    (tmp_path / "area.json").write_text(json.dumps(area.json))
    command = ["upscale", str(town), str(tmp_path / "a.zarr"), "--area", str(tmp_path / "area.json"), "--pack"]
    assert main([*command, "--dry-run"]) == 0
    assert "0.2 km2" in capsys.readouterr().out
    assert not (tmp_path / "a.zarr").exists()
    assert main([*command, "--uncertainty"]) == 0
    stored = xr.open_zarr(tmp_path / "a.zarr").compute()
    assert (
        200 * 160
        <= stored.red.count()
        == stored.uncertainty.count() + stored.target_hidden.where(stored.red.notnull()).sum()
        <= 208 * 168
    )
