"""Choosing a device, and running tiles on it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import as_cube, pixels, revisits

import cubesr
from cubesr import models, resources
from cubesr.errors import InputError, ModelError
from cubesr.inference import runner, tiling

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(resources, "parse_device", lambda name: torch.device(name or "cuda"))
    monkeypatch.setattr(resources, "_try_device", resources._try_device.__wrapped__)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))


def test_workers_take_a_gpu_each_whatever_their_names(two_gpus, monkeypatch, tmp_path):
    turns = [("b", None, "cuda:0"), ("a", "cuda", "cuda:1"), ("c", "cpu", "cpu"), ("d", None, "cuda:0")]
    for name, asked, given in [*turns, ("a", None, "cuda:1")]:
        worker = SimpleNamespace(local_directory=str(tmp_path / name))
        monkeypatch.setattr(resources, "_get_worker", lambda worker=worker: worker)
        assert resources.choose_device(asked) == torch.device(given)


def test_a_gpu_that_torch_has_no_kernels_for_is_not_chosen(two_gpus, monkeypatch):
    def fail(size, device):
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", fail)
    with pytest.warns(UserWarning, match="on the CPU"):
        assert resources.choose_device(None).type == "cpu"
    with pytest.raises(InputError, match="no kernels"):
        resources.choose_device("cuda")


def tiled(network, images):
    height, width = images.shape[-2:]
    return np.array(tiling.run_tiled(network, images, np.s_[0:height, 0:width], np.ones((height, width), bool)))


def test_batches_shrink_when_memory_runs_out():
    class Cramped(torch.nn.Upsample):
        room = 2

        def forward(self, images):
            if len(images) > self.room:
                raise torch.OutOfMemoryError
            return super().forward(images)

    network, images = (
        runner.Runner(models.wrap(Cramped(None, 2), scale=2), torch.device("cpu"), "auto"),
        revisits(1, 3, 960),
    )
    network.batch = 8
    assert np.array_equal(tiled(network, images)[:, 0, ::2, ::2], images[0])
    assert network.batch == 2
    Cramped.room = 0
    with pytest.raises(ModelError, match="does not fit"):
        tiled(network, images)


@pytest.mark.parametrize("name", ["sen4x", "sen4x-lite"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_float16_where_there_is_no_bfloat16(name, device, monkeypatch):
    monkeypatch.setattr(runner, "choose_inference_dtype", lambda device: torch.float16)
    images = revisits(8, 12, 12)
    images[0, :, 3, 3], images[:, :, 8:] = 3, 0.001
    half, full = (runner.Runner(models.find(name), torch.device(device), p) for p in ("auto", "float32"))
    assert np.abs(tiled(half, images) - tiled(full, images)).mean() < 1e-4


@cuda
def test_cuda_streams_keep_tiles_in_order_among_threads():
    cube = as_cube(revisits(4, 600, 2100))
    on_gpu, on_cpu = (pixels(cube.sr.upscale("sen4x-lite", device=d, precision="float32")) for d in ("cuda", "cpu"))
    assert np.abs(on_gpu - on_cpu).max() < 1e-4


@cuda
def test_cuda_gets_a_module_s_plain_tensors():
    class Weighted(torch.nn.Upsample):
        def forward(self, images):
            return super().forward(images) * self.weights

    module, cube = Weighted(scale_factor=2), as_cube(revisits(1, 8, 8))
    module.weights = torch.full((4, 1, 1), 0.5)
    assert np.allclose(*(pixels(cube.sr.upscale(module, scale=2, device=device)) for device in ("cuda", "cpu")))


@cuda
def test_cuda_trains(tmp_path):
    from cubesr.demo.town import draw_town

    archive = as_cube(draw_town(np.random.default_rng(0))[None])
    archive = archive.assign_coords(x=archive.x / 4, y=archive.y / 4)
    weights = cubesr.train(archive=archive, out=tmp_path, steps=20, device="cuda", progress=False)
    assert np.isfinite(pixels(as_cube(revisits(2, 8, 8)).sr.upscale(weights))).all()
