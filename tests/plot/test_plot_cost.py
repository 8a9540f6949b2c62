"""Pictures compute little, and summaries nothing."""

import subprocess
import sys
from collections import Counter

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from helpers import BANDS, TARGET, as_cube, no_computing, revisits
from zarr.storage import LocalStore

import cubesr
from cubesr.core.grid import Grid, shape_of
from cubesr.errors import InputError
from cubesr.gapfill import fill
from cubesr.inference import upscale
from cubesr.models.architectures import ARCHITECTURES
from cubesr.models.checkpoint import make_checkpoint
from cubesr.models.registry import list_models
from cubesr.nn.segmenter import Segmenter, SegmenterConfig
from cubesr.plot.plots import Plots
from cubesr.plot.summary import summarise
from cubesr.plot.view import estimate_cost


@pytest.fixture
def work(monkeypatch):
    """Counts chunks of the network and of the city."""
    counts, original = Counter(), upscale._upscale_chunk

    def counted(*args):
        counts["network"] += 1
        return original(*args)

    monkeypatch.setattr(upscale, "_upscale_chunk", counted)
    return counts


def city(work, dates=1):
    """3,000 km²."""

    def read(block):
        work["reads"] += 1
        return block

    frames = da.full((dates, 4, 5500, 5500), 0.1, dtype="f4", chunks=(1, 4, 512, 512))
    return as_cube(frames.map_blocks(read, meta=frames._meta, name=f"city-{dates}"))


def test_a_lazy_city_costs_one_chunk(work):
    cube = city(work)
    fine = cube.sr.upscale("bicubic", target=TARGET)
    assert "2.0 x 2.0 km near the centre of 55.0 x 55.0 km" in Plots(fine)().axes[0].get_title()
    assert work["network"] == 1
    assert "near the centre" in Plots(fine).slider(cube).html
    assert work["network"] == 2
    assert work["reads"] <= 2 * 9 + 1


def test_few_pixels_do_not_hide_many_chunks(work):
    fine = city(work).sr.upscale("bicubic", target=TARGET)
    Plots(fine.isel(y=slice(None, None, 50), x=slice(None, None, 50)))()
    assert 1 <= work["network"] <= 4
    with no_computing():
        for call in [Plots(fine.chunk(-1)), lambda: Plots(fine)(width_m=50_000), Plots(city(work, 2).sr.stable_mask())]:
            with pytest.raises(InputError, match="overviews=True"):
                call()


def test_dates_are_bounded(work):
    cube = city(work, dates=30)
    Plots(cube)()
    assert work["reads"] <= 9
    work.clear()
    assert "8 of 30 dates" in Plots(cube).years().get_suptitle()
    assert work["reads"] == 8


def test_years_of_a_lazy_city_cost_a_block_each(work, monkeypatch):
    def counted(stacks, read, core, year, tasks, job):
        work["filled"] += 1
        return [np.ones((1, *shape_of(job.clip_to_archive(core))), kind) for kind in 4 * ["f4"] + ["u2"]]

    monkeypatch.setattr(fill, "fill_block", counted)
    cube = city(work, 2).isel(x=slice(2500), y=slice(2500)).assign_coords(time=np.array(["2021", "2022"], "M8[ns]"))
    sharp = xr.Dataset(dict.fromkeys(BANDS, (("y", "x"), da.ones((10_000, 10_000), chunks=2048))))
    archive = Grid.of(cube).finer(4).label(sharp).expand_dims(time=cube.time[:1])
    assert "near the centre" in Plots(cube.sr.fill_gaps(archive, model=None)).years().get_suptitle()
    assert work["filled"] == 2


def test_a_land_cover_map_counts_by_its_chunks(work):
    segmenter = make_checkpoint(
        Segmenter(SegmenterConfig(classes=("a", "b"), gain=(1,) * 4, offset=(0,) * 4, level=0.1))
    )
    assert estimate_cost(cubesr.landcover.segment(city(work), segmenter)[:, ::50, ::50]) > 1


def test_a_store_is_shown_whole_from_its_overviews(tmp_path, monkeypatch):
    ramp = np.linspace(0.01, 0.4, 4200, dtype="f4") * np.ones((2, 4, 1004, 1), "f4")
    ramp[1] /= 2
    cube = as_cube(ramp).drop_vars("nir")
    cube.sr.to_zarr(tmp_path / "city.zarr", overviews=True, progress=False)
    keys, original = [], LocalStore.get
    monkeypatch.setattr(LocalStore, "get", lambda self, key, *a, **k: keys.append(key) or original(self, key, *a, **k))

    def shown(image, **options):
        axes = Plots(image)(stretch=(0, 0.4), **options).axes[0]
        return axes.get_xlim(), np.asarray(axes.images[0].get_array(), int)

    store = xr.open_zarr(tmp_path / "city.zarr")
    in_memory = shown(cube, time=TARGET)
    for limits, rgba in [shown(store, time=TARGET), shown(store.isel(time=0))]:
        assert limits == in_memory[0] == (400_000, 442_000)
        np.testing.assert_allclose(rgba[0, ::3], in_memory[1][0, ::4], atol=1)
    assert {key.partition("/c/")[0] for key in keys if "red/c/" in key} == {"overviews/4/red"}
    for altered in (store * 2, store.rename(red="blue", blue="red")):
        keys.clear()
        assert shown(altered)[0] != in_memory[0]
        assert not any("overviews" in key for key in keys)


def test_summaries_compute_nothing(town):
    cube = cubesr.open_sentinel2(town)
    with no_computing():
        texts = {
            "10, from 2023-05-21 to 2023-07-05": cube,
            "128 x 128 px of 10 m, 1.3 x 1.3 km": cube[BANDS].to_dataarray("band"),
            "result of upscale by sen4x": cube.sr.upscale(),
            "5.50 MiB, lazy": cube.sr.upscale(target=TARGET),
            "selection of 3 revisits": cube.sr.select_revisits(3),
            "45 pair(s)": cube.sr.stable_mask(),
            "result of fill_gaps": cube.sr.fill_gaps(cube.sr.upscale("bicubic", target=[TARGET])),
            "in memory": as_cube(revisits(1, 4, 4)),
            "lacks the band(s) ['nir']": cube.drop_vars("nir"),
            "cannot be used": xr.DataArray([1, 2]),
            "not evenly spaced": cube.isel(x=[0, 1, 5]),
        }
        for text, image in texts.items():
            assert text in summarise(image)


def test_the_table_of_models():
    table = list_models()
    assert set(ARCHITECTURES) < set(table.index)
    assert "..." not in repr(table)
    for name in ("sen4x", "sen4x-lite"):
        network = cubesr.models.load(cubesr.models.find(name))
        parameters = sum(parameter.numel() for parameter in network.parameters())
        assert table.loc[name, ["weights", "scale", "parameters"]].tolist() == ["yes", 4, parameters]
    assert table.loc["esrgan", "weights"] == "no"


def test_summaries_and_the_table_need_neither_torch_nor_matplotlib():
    code = (
        "import sys, cubesr.plot.summary, cubesr.models.registry as m; m.list_models();"
        "sys.exit(' '.join({'torch', 'matplotlib'} & set(sys.modules)) or None)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
