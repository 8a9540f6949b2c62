"""A task takes its share of the machine, and leaves the process as it found it."""

import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
import torch
from helpers import as_cube, revisits

from cubesr import models, resources
from cubesr.nn.hardware import allow_stream_mismatch, choose_dtype


class Recorder(torch.nn.Module):
    """Notes where it runs, in the class, since ``upscale`` runs a copy."""

    calls = []  # noqa: RUF012

    def forward(self, image):
        self.calls.append((threading.get_ident(), torch.get_num_threads()))
        return torch.full(image.shape, 0.1)


@pytest.fixture
def record():
    def run(**options):
        Recorder.calls.clear()
        model = models.wrap(Recorder(), scale=1, patch_px=256, halo=0)
        as_cube(revisits(1, 2, 3000)).sr.upscale(model, **options).compute(num_workers=3)
        return [set(values) for values in zip(*Recorder.calls, strict=True)]

    return run


def test_threads_share_the_cores(monkeypatch):
    monkeypatch.setattr(resources, "CPU_COUNT", 8)
    with ThreadPoolExecutor(1) as worker:
        assert list(worker.map(resources.count_task_threads, [1, 2, 3, 100])) == [8, 4, 2, 1]
        with dask.config.set(num_workers=2):
            assert worker.submit(resources.count_task_threads, 100).result() == 4
    assert resources.count_task_threads(100) == 8  # the synchronous scheduler


def test_the_user_s_torch_threads_are_obeyed_and_kept(record, monkeypatch):
    monkeypatch.setattr(resources, "CPU_COUNT", 12)
    original = torch.get_num_threads()
    try:
        for chosen, used in [(3, 2), (1, 1), (5, 2)]:
            torch.set_num_threads(chosen)
            with dask.config.set(num_workers=6):
                assert record()[1] == {used}
            with ThreadPoolExecutor(1) as new_thread:
                assert torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == chosen
    finally:
        torch.set_num_threads(original)


def test_an_accelerator_is_called_from_one_thread(record):
    """The meta device takes the path of MPS, and every machine has it."""
    assert record(device="meta")[0] == {resources.call_on(torch.device("meta"), threading.get_ident)}
    assert resources.call_on(torch.device("cpu"), threading.get_ident) == threading.get_ident()


def test_the_cpu_s_precision_follows_its_instructions():
    features = pytest.importorskip("torch", "2.13").cpu.get_capabilities()
    assert (choose_dtype(torch.device("cpu")) == torch.bfloat16) == bool(features.get("avx512_bf16"))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_freed_memory_is_kept_only_until_tasks_have_paused():
    code = """
import ctypes, psutil
from cubesr import resources

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
start = psutil.Process().memory_info().rss

def kept_mb():
    for block in [ctypes.memset(libc.malloc(2**23), 1, 2**23) for _ in range(25)]:
        libc.free(block)
    return (psutil.Process().memory_info().rss - start) / 1e6

resources._IDLE_SECONDS = 60
with resources.limit_threads(1):
    assert kept_mb() > 150
assert kept_mb() > 150  # for the next call

resources._IDLE_SECONDS = 0
with resources.limit_threads(1):
    assert kept_mb() > 150
resources._TASKS._timer.join()
assert kept_mb() < 100
"""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    subprocess.run([sys.executable, "-c", code], env=plain, check=True)


@pytest.mark.parametrize("chosen", [False, True])
def test_autograd_s_warning_of_cuda_streams_is_put_back(chosen):
    is_on = torch._C._warn_on_accumulate_grad_stream_mismatch
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(chosen)
    with allow_stream_mismatch(torch.device("cuda")):
        assert not is_on()
    assert is_on() == chosen
