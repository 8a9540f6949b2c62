"""Selection announces what it will read, in few rounds."""

import numpy as np
import pytest
from helpers import BANDS, TARGET, as_cube, clear_scl, cover, revisits

from cubesr.blocks.windows import InMemoryPixels, Task
from cubesr.revisits.plan import plan_selection


class Downloads:
    """Counts a round whenever a read has to wait: all that was announced before it arrives together."""

    def __init__(self):
        self.announced, self.arrived, self.used, self.rounds = set(), set(), set(), 0

    def open(self, read, window):
        def wait(name, step):
            key = window, name, step
            assert key in self.announced
            if key not in self.arrived:
                self.arrived, self.rounds = set(self.announced), self.rounds + 1
            self.used.add(key)
            return read(name, step)

        wait.is_remote = True
        wait.prefetch = lambda names, steps: self.announced.update((window, n, s) for n in names for s in steps)
        return wait


@pytest.fixture
def downloads(monkeypatch):
    downloads, task = Downloads(), InMemoryPixels.task
    monkeypatch.setattr(InMemoryPixels, "task", lambda self, at: Task(None, downloads.open, task(self, at), str(at)))
    return downloads


def test_cloud_that_the_scl_missed_costs_a_round_for_several_dates(downloads):
    frames = revisits(30, 32, 32)
    frames[9:21:2], frames[10:21:2] = 0.5, 0.7
    plan_selection(
        as_cube(frames, 5 * np.arange(-15, 15), clear_scl(frames)), BANDS, n=8, targets=[TARGET]
    ).compute_stacks()
    unforeseen = len({step for _, name, step in downloads.used if name == "red"}) - 8
    assert 2 < downloads.rounds <= 3 + unforeseen / 3


@pytest.mark.parametrize(("target", "n", "rounds"), [(TARGET, 8, 2), (TARGET, 1, 2), ("2023-07", 8, 3), (None, 8, 3)])
@pytest.mark.parametrize("cloudy", [False, True])
def test_reads_are_announced_in_few_rounds_with_little_waste(downloads, target, n, rounds, cloudy):
    frames = revisits(30, 16, 480)
    scl = clear_scl(frames)
    if cloudy:
        cover(frames, scl, np.s_[[11, 14, 16, 17], :])
        cover(frames, scl, np.s_[15, :, :200])
    cube = as_cube(frames, 5 * np.arange(-15, 15), scl)
    cube["nir08"] = cube.nir
    plan_selection(cube, BANDS, n=n, targets=target and [target], coarse_bands=["nir08"]).compute_stacks()
    assert downloads.rounds <= rounds + (cloudy and not target)
    wasted = {(window, step) for window, name, step in downloads.announced - downloads.used if name != "scl"}
    assert len(wasted) <= 2
