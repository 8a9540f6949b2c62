import copy

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cubesr import models
from cubesr.landcover.fit import SegmenterSettings
from cubesr.models.architectures import ARCHITECTURES, build_network
from cubesr.training.loop import make_training_pass

NETWORKS = [name for name in [*ARCHITECTURES, "borrow", "segmenter"] if name != "bicubic"]


def case(name):
    if name == "segmenter":
        return SegmenterSettings().build_network("ab", np.zeros(4), np.ones(4)), torch.rand(1, 1, 4, 64, 64)
    if name == "borrow":
        return build_network(name, {}), torch.rand(1, 20, 4, 16, 16)
    return models.build(name), torch.rand(1, 3, 4, 16, 16)


class Unrecordable(TorchDispatchMode):
    """Collects the operations that pass values between the host and the device."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(word in str(function) for word in ("lift_fresh", "_local_scalar_dense", "nonzero")):
            self.found.append(str(function))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", NETWORKS)
def test_a_pass_holds_nothing_that_a_cuda_graph_cannot(name):
    network, frames = case(name)
    forward = make_training_pass(network, torch.float32)
    forward(frames)
    with Unrecordable() as mode:
        forward(frames).sum().backward()
        assert not mode.found
        frames[:, [0]]
        assert mode.found


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("name", NETWORKS)
def test_cuda_replays_give_the_gradients_of_plain_passes(name):
    network, frames = case(name)
    gradients = []
    for record in (False, True):
        own = copy.deepcopy(network).cuda()
        forward = make_training_pass(own, torch.float32, record=record)
        for factor in (1, 0.5):
            own.zero_grad()
            forward(factor * frames.cuda()).square().mean().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in own.parameters() if p.grad is not None]))
    assert (gradients[0] - gradients[1]).norm() < 1e-2 * gradients[0].norm()
