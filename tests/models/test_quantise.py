import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import as_cube, pixels, revisits

from cubesr import models
from cubesr.nn.hardware import choose_inference_dtype
from cubesr.nn.quantise import Conv, Encoding, calibrate, is_calibrated, use_int8
from cubesr.training.rounding import round_weights

pytestmark = pytest.mark.skipif(choose_inference_dtype(torch.device("cpu")) != torch.int8, reason="no 8-bit kernels")


class Layers(torch.nn.Module):
    def __init__(self, leak):
        super().__init__()
        self.signed, self.hidden = Encoding(8), Encoding(8, signed=bool(leak))
        self.first, self.second = Conv([self.signed], [self.hidden], leak=leak), Conv([self.hidden], [self.signed])
        self.last = Conv([self.signed], 3, 1)

    def forward(self, image):
        image = self.signed(image)
        return self.last(self.signed.add(self.second(self.first(image), image.clone()), image))


def quantised(network, image):
    calibrate(network.eval(), lambda: network(image))
    quick = copy.deepcopy(network)
    use_int8(quick)
    return quick


@pytest.mark.parametrize("leak", [0, 4, 8])
@torch.no_grad()
def test_bytes_follow_floats_whatever_each_channel_s_size(leak):
    torch.manual_seed(0)
    network = Layers(leak)
    image = (torch.randn(2, 8, 100, 100) * torch.logspace(-0.5, 1, 8)[:, None, None]).contiguous(
        memory_format=torch.channels_last
    )
    exact = network(image)
    assert 0 < (quantised(network, image)(image) - exact).std() < 0.04 * exact.std()


@torch.no_grad()
def test_rounded_weights_are_whole_counts_and_change_the_output_less_than_plain_rounding():
    torch.manual_seed(0)
    network, image = Layers(0), torch.randn(2, 1, 60, 60) + 0.1 * torch.randn(2, 8, 60, 60) + 1
    calibrate(network.eval(), lambda: network(image))
    plain, careful = copy.deepcopy(network), copy.deepcopy(network)
    round_weights(careful, image[:1])
    for name in ("first", "second", "last"):
        conv, rounded = getattr(plain, name), getattr(careful, name)
        steps = conv.measure_steps().view(-1, 1, 1, 1) / conv.input_steps.view(-1, 1, 1)
        conv.weight.copy_((conv.weight / steps).round() * steps)
        assert torch.allclose(rounded.measure_steps(), conv.measure_steps())
        assert torch.allclose(rounded.weight / steps, (rounded.weight / steps).round(), atol=1e-3)
    errors = [(each(image[1:]) - network(image[1:])).square().mean() for each in (careful, plain)]
    assert errors[0] < 0.5 * errors[1]


@torch.no_grad()
def test_values_beyond_the_range_saturate_and_do_not_wrap():
    torch.manual_seed(0)
    network = Layers(0)
    for parameter in network.parameters():
        parameter.abs_()
    quick = quantised(network, torch.randn(1, 8, 30, 30))
    levels = [quick(torch.full((1, 8, 5, 5), value))[0, 0, 2, 2].item() for value in (0.0, 0.3, 3.0, 300.0)]
    assert levels == sorted(levels)


def test_training_voids_the_calibration(tmp_path):
    network, frames = models.build("sen4x-lite"), torch.from_numpy(revisits(2, 16, 16))[None]
    cube = as_cube(frames[0].numpy())
    calibrate(network, lambda: network(frames))
    assert not np.array_equal(pixels(cube.sr.upscale(network)), pixels(cube.sr.upscale(network, precision="float32")))
    network(frames).sum().backward()
    assert not is_calibrated(network)


def test_precision_follows_the_limit_on_instructions(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    code = (
        "import torch, cubesr.nn.hardware as h; assert h.choose_inference_dtype(torch.device('cpu')) == torch.float32"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
