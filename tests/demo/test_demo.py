import numpy as np
import pytest
import xarray as xr

import cubesr
from cubesr import demo


def test_the_small_cube_lies_on_the_archive(tmp_path):
    cube = demo.make_cube()
    photo = cubesr.open_archive(demo.make_archive(tmp_path)[0], like=cube).isel(time=0)
    fine = cube.sr.upscale("bicubic", target=demo.TARGET)
    scores = fine.sr.evaluate(photo, cube=cube, align=True, harmonise=True).compute()
    assert (scores.shift_y, scores.shift_x) == pytest.approx((0, 0), abs=0.3)


def test_the_small_cube_is_new_each_time_and_its_scl_marks_its_clouds():
    first, second = demo.make_cube(), demo.make_cube()
    xr.testing.assert_identical(first, second)
    assert not np.shares_memory(first.red.values, second.red.values)
    bright = first.blue.values > 0.35
    assert (first.scl.values[bright] == 9).all()
    assert bright.any()
    assert (first.scl == 9).any(["y", "x"]).values.tolist() == [False, True, True, False, True, False]
