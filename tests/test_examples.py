"""The benchmarks keep running."""

import jobs
import pytest
import scenes
import speed


@pytest.mark.parametrize(("what", "unit"), [("models", "km2/s"), ("bands", "km2/s"), ("graph", "tasks")])
def test_speed_benchmark(what, unit, capsys):
    speed.main([what, "--side", "32"])
    assert unit in capsys.readouterr().out


def test_job_benchmark(tmp_path):
    result = jobs.job(str(scenes.catalog(tmp_path, 64, 20, overcast=0.9)))
    assert result["cloud left"] == 0
    assert result["clear revisits"] >= 2
