import datetime
import json

import numpy as np
import pandas as pd
import pytest
from helpers import TARGET, as_cube, clear_scl, cover, no_computing, pixels, revisits

from cubesr.errors import InputError
from cubesr.revisits import frames as reading


@pytest.mark.parametrize("width", [300, 600])
def test_months_read_each_window_of_a_date_once(monkeypatch, width):
    reads, read = [], reading._read_image
    monkeypatch.setattr(
        reading, "_read_image", lambda step, block: reads.append((step, str(block.window))) or read(step, block)
    )
    as_cube(revisits(9, 4, width), 10 * np.arange(9)).sr.upscale("bicubic", every="MS").compute(scheduler="sync")
    assert len(reads) == len(set(reads)) == 9 * {300: 1, 600: 5}[width]  # one block, or two and three samples


def select(cube, target, **options):
    return cube.sr.select_revisits(3, target=target, **options).compute()


def days_shown(result):
    days = result.time.dt.floor("D") + result.days_from_target.fillna(0).astype("m8[D]")
    return sorted({str(day)[:10] for day in np.unique(days.values[result.clear_revisits.values > 0])})


@pytest.mark.parametrize(
    ("target", "period"),
    [
        ("2023-06", "2023-06-01/2023-06-30"),
        (np.datetime64("2023-06"), "2023-06-01/2023-06-30"),
        ("2023", "2023-01-01/2023-12-31"),
        (2023, "2023-01-01/2023-12-31"),
        ("2023-06-10/2023-07", "2023-06-10/2023-07-31"),
        (slice("2023-06", datetime.date(2023, 7, 4)), "2023-06-01/2023-07-04"),
        (slice("2023-06-18", None), "2023-06-18/2023-06-25"),
        ("../2023-06-18", "2023-06-15/2023-06-18"),
        (pd.Period("2023Q2"), "2023-04-01/2023-06-30"),
    ],
)
def test_ways_to_write_a_period(target, period):
    with no_computing():
        fine = as_cube(revisits(3, 4, 4)).sr.upscale("bicubic", target=target)
    assert json.loads(fine.attrs["cubesr_options"])["target"] == period
    assert fine.time == np.datetime64(period[:10])
    assert fine.red.dims == ("y", "x")


def test_a_period_shows_its_clearest_date_in_every_tile_and_borrows_detail_from_outside():
    frames = revisits(4, 16, 400)
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[1, :, 300:])  # nearest to the middle, and clear in the western tiles
    cover(frames, scl, np.s_[0, :, :])
    best = select(as_cube(frames, [-8, 0, 12, 17], scl), "2023-06")
    assert days_shown(best) == ["2023-06-27"]
    assert np.allclose(pixels(best)[:, 0], frames[2], atol=1e-7)
    assert not best.target_hidden.any()
    assert (best.tile_date[1].dt.month == 7).all()


def test_a_hazy_date_loses_to_a_clear_one():
    frames = revisits(5, 32, 32)
    frames[2] += 0.028
    assert days_shown(select(as_cube(frames, [-25, -20, 0, 12, 25]), "2023-06")) == ["2023-06-27"]


def test_holes_take_the_fewest_dates_of_the_period_unscaled_before_any_other():
    frames = revisits(5, 16, 100)
    frames[:, 3] *= np.reshape([1, 1.05, 1.1, 1.15, 1.2], (5, 1, 1))
    scl = clear_scl(frames)
    for step, columns in [(0, np.s_[70:]), (1, np.s_[:35]), (1, np.s_[80:]), (2, np.s_[:60]), (2, np.s_[94:])]:
        scl[step, :, columns] = 0
    cover(frames, scl, np.s_[3, :, :])
    best = select(as_cube(frames, [0, 2, 10, 14, 16], scl), "2023-06")
    assert days_shown(best) == ["2023-06-15", "2023-06-25", "2023-07-01"]
    assert np.array_equal(best.target_hidden[0], np.arange(100) >= 94)
    assert np.allclose(best.nir[0, :, 72:92], frames[2, 3, :, 72:92], atol=0.002)


@pytest.mark.parametrize("every", ["MS", "ME", "QS", "W", "10D", "2MS"])
def test_every_makes_the_bins_of_resample(every):
    cube = as_cube(revisits(12, 6, 6), 7 * np.arange(12))
    series = cube.sr.upscale("bicubic", every=every, max_days=0, revisits=1).compute()
    bins = cube.time.dt.floor("D").to_series().resample(every)
    assert np.array_equal(series.time, bins.first().index)
    for step, (_, days) in enumerate(bins):
        (day,) = days_shown(series.isel(time=step))
        assert pd.Timestamp(day) in days.tolist()


def test_every_divides_the_target_and_marks_months_without_an_image():
    cube = as_cube(revisits(2, 6, 6), [0, 60])
    series = cube.sr.upscale("bicubic", target="2023-04/2023-08-20", every="MS", max_days=20).compute()
    assert json.loads(series.attrs["cubesr_options"])["target"][-1] == "2023-08-01/2023-08-20"
    assert series.target_hidden.all(["y", "x"]).values.tolist() == [True, True, False, True, False]
    assert series.red.isnull().all(["y", "x"]).values.tolist() == [True, False, False, False, False]


def test_a_list_may_mix_days_and_periods():
    series = as_cube(revisits(3, 6, 6), [0, 5, 30]).sr.upscale("bicubic", target=["2023-06-20", "2023-07"]).compute()
    assert [days_shown(series.isel(time=step)) for step in (0, 1)] == [["2023-06-20"], ["2023-07-15"]]


def test_a_day_without_an_image_is_hidden_everywhere():
    best = select(as_cube(revisits(2, 8, 8), [-60, 70]), TARGET)
    assert best.target_hidden.all()
    assert (best.days_from_target == -60).all()


@pytest.mark.parametrize(("options", "filled"), [({}, False), ({"max_days": 91}, True), ({"max_days": None}, True)])
def test_nothing_shown_is_further_than_max_days_though_it_may_lend(options, filled):
    frames = revisits(2, 16, 16)
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[0, :8])
    best = select(as_cube(frames, [0, 91], scl), TARGET, **options)
    assert (best.red[0, :8].notnull() == filled).all()
    assert (best.clear_revisits[:8] == filled).all()
    assert (best.clear_revisits[8:] == 2).all()


def test_a_result_without_a_valid_pixel_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"nearest date is 100 days from the target 2023-06-15, and max_days=90"):
        as_cube(revisits(2, 8, 8), [-100, 100]).sr.upscale("bicubic", target=TARGET)
    overcast = as_cube(np.full((1, 4, 32, 32), 0.6, "float32"))
    with pytest.raises(InputError, match=r"no valid pixel.*cloudy"):
        overcast.sr.upscale("bicubic").compute()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": "monthly"}, "'MS' for months"),
        ({"every": "6h"}, "a day or more"),
        ({"every": "-1D"}, "a day or more"),
        ({"every": "MS", "target": TARGET}, "one day"),
        ({"every": "D", "target": "1900/2200"}, "limit"),
        ({"target": "2023-07/2023-06"}, "ends before"),
        ({"target": slice("2023-06", "2023-07", 2)}, "every="),
        ({"target": "2021"}, "outside the cube's period"),
        ({"max_days": -1}, "0 or more"),
        ({"max_days": "30"}, "number of days"),
    ],
)
def test_bad_periods(options, message):
    with pytest.raises(InputError, match=message):
        as_cube(revisits(2, 4, 4)).sr.upscale("bicubic", **options)
