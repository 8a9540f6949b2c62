"""A task gets the pixels that Dask would compute, and only about the dates that it asks for are computed."""

import gc
import pickle
import weakref
from collections import Counter
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import xarray as xr
from helpers import BANDS, TARGET, as_cube, item, revisits, texture
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.storage import LocalStore

import cubesr
from cubesr.blocks import cache, evaluate, subgraph
from cubesr.blocks.graph import Graph
from cubesr.blocks.internals import find_chunk_lengths
from cubesr.blocks.sources import make_lazy_arrays
from cubesr.blocks.windows import plan_reads
from cubesr.core.cube import normalise_cube

DIMS = ("time", "y", "x")
WINDOW = np.s_[5:21, 9:19]
DARK = 0.4  # pale ground may be haze, and is compared with more dates


class Counting:
    """A source that notes what it is asked for."""

    is_remote = False

    def __init__(self, dates=12, side=40):
        random = np.random.default_rng(0)
        self.values = {"a": random.random((dates, side, side), "f4"), "b": random.integers(0, 9, (dates, side, side))}
        self.asked = []

    def read(self, name, step, window):
        self.asked.append((name, step, self.values[name][step][window].size))
        return self.values[name][step][window].copy()

    def loaded(self):
        sizes = dict(zip(DIMS, self.values["a"].shape, strict=True))
        return xr.Dataset({name: (DIMS, v) for name, v in self.values.items()}, {d: range(n) for d, n in sizes.items()})

    def lazy(self):
        dtypes = {name: values.dtype for name, values in self.values.items()}
        arrays = make_lazy_arrays(self, dtypes, self.values["a"].shape, chunk_px=16, token=str(id(self)))
        return self.loaded().copy(data=arrays)


def _read_steps(read, names, steps):
    return np.array([[read(name, step) for step in steps] for name in names])


def read_windows(cube, steps, windows=(WINDOW,), names=("a",)):
    """(window, name, step, y, x), each window read by a task."""
    pixels = plan_reads(cube, names, "time", 0)
    graph = Graph(pixels, steps, windows)
    calls = {(n,): (_read_steps, pixels.task(window), names, list(steps)) for n, window in enumerate(windows)}
    return graph.compute(list(graph.add("read", calls).values()))


def mapped(cube, function):
    return cube.assign(a=cube.a.copy(data=cube.a.data.map_blocks(function, meta=np.empty((0, 0, 0), "f4"))))


def doubled_in_place(block):
    block *= 2
    return block


def halve(block):
    return block / 2


halve.elementwise = True

# These hand a window on to the source as it is.
EXACT = {
    "none": lambda c: c,
    "two slices": lambda c: c.isel(time=slice(1, None), x=slice(2, None)).isel(y=slice(3, -1), x=slice(1, None)),
    "reversed": lambda c: c.isel(y=slice(None, None, -1), time=slice(None, None, -1)),
    "dates by list": lambda c: c.isel(time=[3, 0, 2, 2, 1]),
    "small chunks": lambda c: c.chunk(x=7, y=11),
    "one chunk": lambda c: c.chunk(-1),
    "shuffled in chunks": lambda c: c.chunk(time=3).isel(time=np.array([2, 1, 0, 4, 1, 3]) % len(c.time)),
    "where": lambda c: c.where(c.b > 2).fillna(-1).clip(max=0.9),
    "arithmetic": lambda c: c.assign(a=(1 - c.a * c.time).astype("f8").round(2)),
    "declared": lambda c: mapped(c, halve),
    "transposed": lambda c: c.transpose("x", "time", "y"),
    "stacked": lambda c: c.to_dataarray("band").chunk(band=-1).to_dataset("band"),
    "joined": lambda c: xr.concat([c.isel(time=slice(2, None)), c.isel(time=slice(2))], "time"),
}
OTHER = {
    "strided": lambda c: c.isel(x=slice(None, None, -2)),
    "rolled": lambda c: c.roll(x=5),
    "mapped": lambda c: mapped(c.astype("f4"), np.flip),
    "isin": lambda c: c.where(c.b.isin([1, 2, 3])),
    "anomaly": lambda c: c - c.max("time"),
    "by the whole": lambda c: c / c.max(),
    "shifted": lambda c: c.shift(y=2),
    "summed": lambda c: c.cumsum("time"),
    "overlapped": lambda c: c.assign(a=c.a.copy(data=c.a.data.map_overlap(np.flip, depth={1: 1}, boundary="nearest"))),
    "optimised": lambda c: dask.optimize(c)[0],
    "persisted": lambda c: c.persist(),
    "partly loaded": lambda c: c.assign(b=c.b.compute()),
}


@pytest.mark.parametrize("edit", EXACT)
def test_a_source_is_asked_for_just_the_window_and_the_date(edit):
    source = Counting()
    cube = EXACT[edit](source.lazy())
    (found,) = read_windows(cube, [3], names=("a", "b"))
    asked = list(source.asked)
    assert np.array_equal(found[0, 0], cube.a.transpose(*DIMS)[3][WINDOW], equal_nan=True)
    assert sorted((name, size) for name, _, size in asked) == [("a", 160), ("b", 160)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("cube")
    Counting().loaded().chunk(time=5, y=16, x=24).to_zarr(path, zarr_format=2)
    return path


@given(st.lists(st.sampled_from([*EXACT, *OTHER]), min_size=1, max_size=3), st.booleans(), st.data())
@settings(max_examples=20)
def test_any_edits_give_what_dask_computes(stored, edits, from_zarr, data):
    cube = xr.open_zarr(stored) if from_zarr else Counting().lazy()
    for edit in edits:
        cube = (EXACT | OTHER)[edit](cube.transpose(*DIMS).assign_coords(time=range(cube.sizes["time"])))
    ends = (sorted(data.draw(st.sets(st.integers(0, cube.sizes[dim]), min_size=2, max_size=2))) for dim in "yx")
    window, steps = tuple(slice(*pair) for pair in ends), [2, 0, cube.sizes["time"] - 1]
    expected = cube.transpose(*DIMS).compute().to_dataarray().sel(variable=["a", "b"]).values[:, steps][..., *window]
    assert np.array_equal(read_windows(cube, steps, [window], ("a", "b"))[0], expected, equal_nan=True)


@pytest.mark.parametrize("edit", OTHER)
def test_other_edits_show(edit):
    cube = OTHER[edit](Counting().lazy())
    assert np.array_equal(read_windows(cube, [3])[0][0, 0], cube.a[3][WINDOW], equal_nan=True)


def noting(cube, computed):
    def note(block, block_id):
        computed.append(block_id)
        return block

    return mapped(cube, note)


@pytest.mark.parametrize("after", [lambda c: c, lambda c: c.chunk(time=-1), lambda c: c.isel(time=[0, 1, 7, 3, 9])])
def test_neighbouring_windows_share_the_chunks_of_a_users_function(after):
    computed = []
    cube = after(noting(Counting().lazy(), computed))
    read_windows(cube, [3], [np.s_[0:20, 0:20], np.s_[0:20, 12:32]])
    assert max(Counter(computed).values()) == 1
    assert {step for step, *_ in computed} <= {0, 3}


@pytest.mark.parametrize("steps", [(1, 0, 1, 1), (0, 3), (1, 1, 0, 1)])
def test_empty_chunks_do_not_shift_the_dates(steps):
    cube = Counting(3).loaded()
    edited = mapped(cube.chunk(time=steps), np.copy).chunk(time=-1, x=25)
    assert np.array_equal(read_windows(edited, range(3))[0][0], cube.a.values[:, *WINDOW])


@pytest.mark.parametrize("window", [np.s_[30:50, 0:41], np.s_[5:5, 0:9]])
def test_a_window_ends_where_the_cube_does(window):
    source = Counting()
    assert np.array_equal(read_windows(source.lazy(), [3], [window])[0][0, 0], source.values["a"][3][window])


@pytest.mark.parametrize(
    ("steps", "length"), [((1, 1), 1), ((2,), 2), ((1, 0, 1), None), ((2, 0), None), ((2, 1), None)]
)
def test_a_chunks_length_is_known_only_if_all_share_it(steps, length):
    ones = da.ones((sum(steps), 5), chunks=(steps, 3))
    for array in (ones, ones.persist()):
        assert find_chunk_lengths(array.name, array.dask.layers[array.name]) == [length, None]


def test_a_users_function_cannot_change_what_is_kept(monkeypatch):
    monkeypatch.setattr(cache.ChunkCache, "get", lambda self, key, compute: compute())
    cube = Counting().loaded().chunk(time=1)
    expected = 2 * cube.a[3][WINDOW].values
    assert np.array_equal(read_windows(mapped(cube, doubled_in_place), [3, 3])[0][0], [expected, expected])


def test_nothing_is_kept_from_one_computation_to_the_next():
    source = Counting()
    pixels = plan_reads(mapped(source.lazy(), np.copy), ["a"], "time", 0)
    graph = Graph(pixels)
    results = list(graph.add("read", {(0,): (_read_steps, pixels.task(WINDOW), "a", [3])}).values())
    graph.compute(results)
    source.values["a"][:] = 7
    assert (graph.compute(results)[0] == 7).all()


def test_kept_chunks_are_bounded_and_small_results_outlast_them(monkeypatch):
    monkeypatch.setattr(cache, "_CHUNK_BYTES", 2**19)
    kept, made = cache.ChunkCache(), []
    for key in ["mean", *range(10), 9, 0, "mean"]:
        kept.get(key, lambda key=key: made.append(key) or np.ones(1 if key == "mean" else 2**14))
    assert made == ["mean", *range(10), 0]


def test_a_reader_and_its_pixels_go_without_the_garbage_collector(stored):
    def use(read):
        return weakref.ref(read), weakref.ref(read("a", 3).base)  # a run of dates

    pixels = plan_reads(mapped(xr.open_zarr(stored).chunk(-1), np.copy), ["a"], "time", 0)
    graph = Graph(pixels)
    gc.disable()
    try:
        (references,) = graph.compute(list(graph.add("use", {(0,): (use, pixels.task(WINDOW))}).values()))
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


NEAR = [75, 74, 76, 73, 77, 60, 90]


@pytest.mark.parametrize("opened", [{}, None, {"time": 1}, -1], ids=["as stored", "unchunked", "by date", "as one"])
@pytest.mark.parametrize(("steps", "decoded"), [(1, 7), (10, 3), (150, 1)])
def test_a_zarr_chunk_is_decoded_once_and_only_if_it_is_needed(tmp_path, monkeypatch, opened, steps, decoded):
    cube = Counting(150, 24).loaded()[["a"]]
    cube.to_zarr(tmp_path, zarr_format=2, encoding={"a": {"chunks": (steps, 24, 24)}})
    lazy = xr.open_zarr(tmp_path, chunks=None).chunk(opened) if opened else xr.open_zarr(tmp_path, chunks=opened)
    keys, original = [], LocalStore.get
    monkeypatch.setattr(LocalStore, "get", lambda self, key, *a, **k: keys.append(key) or original(self, key, *a, **k))
    assert np.array_equal(read_windows(lazy, NEAR)[0][0], cube.a.values[NEAR][:, *WINDOW])
    assert len(keys) == decoded


@pytest.mark.parametrize(("chunks", "dates"), [(None, 7), ((150, 8, 8), 36)])
def test_an_unchunked_netcdf_file_is_read_in_part(tmp_path, monkeypatch, chunks, dates):
    import h5py

    cube = Counting(150, 24).loaded()[["a"]]
    cube.to_netcdf(tmp_path / "cube.nc", engine="h5netcdf", encoding={"a": {"chunksizes": chunks}})
    read, original = [], h5py.Dataset.__getitem__
    with xr.open_dataset(tmp_path / "cube.nc") as lazy:
        monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *args: read.append(original(*args)) or read[-1])
        assert np.array_equal(read_windows(lazy, NEAR)[0][0], cube.a.values[NEAR][:, *WINDOW])
    assert sum(len(values) for values in read if np.ndim(values) == 3) == dates


def test_a_function_of_all_dates_runs_once_though_its_chunk_is_not_kept(monkeypatch):
    monkeypatch.setattr(cache.ChunkCache, "get", lambda self, key, compute: compute())
    computed = []
    read_windows(noting(Counting(150, 24).loaded().chunk(-1), computed), NEAR)
    assert len(computed) <= 2  # for its shape, and for the run of dates


def test_runs_of_dates_shrink_to_fit(monkeypatch, stored):
    monkeypatch.setattr(evaluate, "_RUN_BYTES", 3 * 160 * 4)
    steps = [6, 5, 9, 0, 11, 7, 4]
    assert np.array_equal(read_windows(xr.open_zarr(stored), steps)[0][0], Counting().values["a"][steps][:, *WINDOW])


def test_a_chain_too_long_to_follow_is_left_to_the_scheduler():
    cube = Counting(400, 24).loaded()[["a"]].chunk(time=1).cumsum("time")
    assert np.array_equal(read_windows(cube, [399])[0][0, 0], cube.a[399][WINDOW])


@pytest.mark.parametrize(("repeatable", "dates"), [(False, 12), (True, 1)])
def test_results_of_cubesr_are_computed_by_the_scheduler_unless_repeatable(repeatable, dates):
    source = Counting()
    pixels = plan_reads(source.lazy(), ["a"], "time", 0)
    calls = {(n, 0, 0): (lambda read, n: read("a", n)[None], pixels.task(np.s_[0:40, 0:40]), n) for n in range(12)}
    copy = Graph(pixels, repeatable=repeatable).array("copy", calls, [[1] * 12, [40], [40]], "f4")
    assert np.array_equal(read_windows(xr.Dataset({"a": (DIMS, copy)}), [3])[0][0, 0], source.values["a"][3][WINDOW])
    assert len(source.asked) == dates


@pytest.mark.parametrize(
    ("chunks", "block_px"), [((1, 1024, 1024), 1024), ((1, 256, 256), 512), ((40, 1024, 1024), 512)]
)
def test_wide_chunks_of_one_date_are_read_in_large_blocks(tmp_path, chunks, block_px):
    cube = xr.Dataset({"a": (DIMS, da.zeros((40, 2048, 2048), chunks=chunks))})
    cube.to_zarr(tmp_path, zarr_format=2, compute=False)
    for lazy in (cube, xr.open_zarr(tmp_path, chunks=None) if chunks[1] > 512 else cube):
        assert plan_reads(lazy, ["a"], "time", 0).block_px == block_px


def test_the_graph_holds_no_task_for_each_chunk_of_a_source():
    arrays = make_lazy_arrays(Counting(1, 1), {"a": "f4"}, (146, 5800, 5800), chunk_px=2048, token="city")
    pixels = plan_reads(xr.Dataset({"a": (DIMS, arrays["a"] * 2)}), ["a"], "time", 0)
    assert len(pickle.dumps(pixels.layers)) < 10_000


def test_chunks_persisted_on_threads_are_used_and_not_copied_into_the_graph(monkeypatch):
    monkeypatch.setattr(subgraph, "_CARRIED_BYTES", 100)
    source = Counting()
    kept = source.lazy().persist() + 1
    source.asked.clear()
    assert np.array_equal(read_windows(kept, [3])[0][0, 0], source.values["a"][3][WINDOW] + 1)
    assert not source.asked
    assert len(plan_reads(kept, ["a"], "time", 0).task(WINDOW).dependencies) == 2 + 12 * 4


def test_futures_are_used_and_edits_of_them_stay_selective(tmp_path):
    def note(block, factor, block_id):
        (tmp_path / str(block_id[0])).touch()
        return block * factor

    source = Counting()
    with distributed.Client(n_workers=2, threads_per_worker=1, processes=False, dashboard_address=None) as client:
        kept, factor = source.lazy().persist(), client.scatter(np.float32(3))
        distributed.wait(kept)
        expected = 3 * source.values["a"][3][WINDOW]
        source.values.clear()
        edited = xr.Dataset({"a": (DIMS, da.map_blocks(note, kept.a.data, factor, meta=np.empty((0, 0, 0), "f4")))})
        del kept, factor
        assert np.array_equal(read_windows(edited, [3])[0][0, 0], expected)
    assert [path.name for path in tmp_path.iterdir()] == ["3"]


def test_a_cloud_mask_is_computed_only_near_the_target():
    computed = []

    def note(block, block_id):
        computed.append(block_id[0])
        return block

    cube = as_cube(DARK * revisits(60, 24, 24), days=np.arange(-150, 150, 5)).chunk(time=1)
    cube["red"] = cube.red.copy(data=cube.red.data.map_blocks(note, meta=np.empty((0, 0, 0), "f4")))
    cube.sr.upscale("bicubic", target=TARGET, mask=cube.sr.cloud_mask()).compute()
    assert len(computed) == len(set(computed)) <= 12


def test_stackstac_and_odc_cubes_are_read_only_near_the_target(tmp_path):
    import odc.stac
    import stackstac

    items = [item(tmp_path, f"d{day}", DARK * texture(32, 32), day=day) for day in range(-60, 65, 10)]
    own, assets = cubesr.open_sentinel2(items), ["B04", "B03", "B02", "B08", "SCL"]
    expected = own.sr.upscale("bicubic", target=TARGET, revisits=3)[BANDS].to_dataarray().values
    grid = {"epsg": own.rio.crs.to_epsg(), "bounds": own.rio.bounds(), "resolution": 10}
    cubes = [odc.stac.load(items, assets, chunks={"x": 20}), stackstac.stack(items, assets, chunksize=20, **grid)]
    for far in items[:3] + items[-3:]:
        for asset in far.assets.values():
            Path(asset.href).write_bytes(b"reading this fails")
    for cube in cubes:
        fine = normalise_cube(cube.sr.to_reflectance(items=items).sr.upscale("bicubic", target=TARGET, revisits=3))
        np.testing.assert_allclose(fine[BANDS].to_dataarray(), expected, atol=1e-6)
