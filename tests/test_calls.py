"""benchmarks/calls.py keeps running, and leaves out no call."""

import inspect

import calls
from inputs import Inputs

import cubesr
from cubesr import demo
from cubesr.plot.plots import Plots


def test_every_public_call_has_a_row():
    public = [name for name in cubesr.__all__ if name != "errors"]
    public += [f"plot.{name}" for name in vars(Plots) if not name.startswith("_")]
    for module in (cubesr.landcover, demo):
        public += [f"{module.__name__.removeprefix('cubesr.')}.{name}" for name in module.__all__ if name.islower()]
    assert [name for name in public if not any(row.startswith(name) for row in calls.ROWS)] == []
    assert all(hasattr(Inputs, name) for row in calls.ROWS.values() for name in inspect.signature(row).parameters)


def test_rows_are_picked_by_words(capsys):
    calls.main(["lite, south-up", "open_labels", "--size", "small"])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[4:]]
    assert len(rows) == 3
    assert all(float(wall) >= 0 and float(cpu) >= 0 for _, wall, cpu, _ in rows)
