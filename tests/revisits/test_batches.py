"""Selection as a GPU runs it: many tiles at once, with nothing left on the host by mistake."""

import pickle
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from helpers import BANDS, TARGET, as_cube, clear_scl, cover, texture
from scipy import ndimage
from torch.utils._pytree import tree_leaves

from cubesr import resources
from cubesr.imaging import correlate
from cubesr.revisits.plan import plan_selection

WAITING = {"tolist", "item", "numpy", "nonzero", "__bool__"}


class OnDevice(torch.Tensor):
    """Stands in for a CUDA tensor: it refuses to meet one of the host, and counts the calls that wait for it."""

    calls = Counter()  # noqa: RUF012
    device = torch.device("cuda")

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(isinstance(tensor, cls) for tensor in tensors), function
        cls.calls[function.__name__] += 1
        return super().__torch_function__(function, types, args, kwargs)


def move(tensor, device):
    return tensor.clone().as_subclass(OnDevice) if device == OnDevice.device else tensor


def make(factory, *args, device=None, **options):
    return move(factory(*args, **options), device)


@pytest.fixture(params=["stand-in", "cuda"])
def gpu(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if request.param == "stand-in":
        monkeypatch.setattr(resources, "choose_device", torch.device)
        monkeypatch.setattr(torch.Tensor, "to", lambda self, device, **_: move(self, device))
        for name in ("empty", "arange"):
            monkeypatch.setattr(torch, name, partial(make, getattr(torch, name)))
    OnDevice.calls.clear()
    yield
    correlate._plan_spectra.cache_clear()
    correlate._tabulate_shifts.cache_clear()


def shifted_dates(height, width):
    shifts = [(0, 0), (1.0, -0.6), (-0.5, 1.2), (0.3, 0.3)]
    return np.array([ndimage.shift(texture(height, width), (0, *by), order=1, mode="grid-wrap") for by in shifts])


@pytest.mark.parametrize("geometry", [None, "2023-06-25"])
def test_a_gpu_gives_the_cpu_s_stack(gpu, geometry):
    frames = shifted_dates(40, 512)
    scl = clear_scl(frames)
    frames[:, :, 30:, 100:140], frames[:, :, 4:8, 300:400] = np.nan, 1e-4
    cover(frames, scl, np.s_[0, :20, 150:480])
    cover(frames, scl, np.s_[1, 10:, 200:260])
    options = {"n": 4, "targets": [TARGET], "geometry": geometry, "shift_result": True}
    (on_gpu,), (on_cpu,) = (
        plan_selection(as_cube(frames, scl=scl), BANDS, device=device, **options).compute_stacks()
        for device in ("cuda", "cpu")
    )
    assert on_gpu.pixels.device.type == "cuda"
    assert np.allclose(on_gpu.images, on_cpu.images, atol=2e-4, equal_nan=True)  # a shift may differ by 0.01 px
    assert all(np.array_equal(on_gpu.quality[name], layer, equal_nan=True) for name, layer in on_cpu.quality.items())
    assert isinstance(pickle.loads(pickle.dumps(on_gpu)).pixels, np.ndarray)


@pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)
def test_a_gpu_is_waited_for_twice_for_each_shape_of_tile(gpu):
    plan_selection(as_cube(shifted_dates(16, 512)), BANDS, n=4, targets=[TARGET], device="cuda").compute_stacks()
    assert OnDevice.calls["fft_rfft2"] == 3  # of four tiles, the inner two are alike
    assert sum(OnDevice.calls[name] for name in WAITING) == 2 * 3
