"""Rounding a network's weights to those that it has in 8 bits, with the least change to its output (GPTQ).

Rounded one by one, weights leave offsets that add up through the fusion of revisits. Here each error is made up for by
the weights that are still to be rounded, and last by the bias (Frantar et al. 2023).
"""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from cubesr.nn.quantise import MAX_WEIGHT, Conv
from cubesr.training.prune import set_kernels, sum_normal_equations

_RIDGE = 1e-3


@torch.no_grad()
def round_weights(network: nn.Module, frames: Tensor) -> None:
    """Of a calibrated network, in place. Its ranges must not change afterwards."""
    grams: dict[Any, Any] = defaultdict(int)

    def observe(conv: Any, inputs: tuple[Tensor, ...]) -> None:
        grams[conv] += sum_normal_equations(inputs[0], inputs[0][:, :0], conv.kernel_size[0], _RIDGE)[0]

    with ExitStack() as hooks:
        for conv in network.modules():
            if isinstance(conv, Conv):
                hooks.enter_context(conv.register_forward_pre_hook(observe))
        network(frames)
    for conv, gram in grams.items():
        steps = (conv.measure_steps()[:, None] / conv.input_steps).repeat_interleave(conv.weight[0, 0].numel(), 1).T
        solution = torch.cat([conv.weight.flatten(1).T, conv.bias[None]]).double()
        shares = torch.linalg.cholesky(gram.inverse(), upper=True)
        for row, (step, given) in enumerate(zip(steps, solution[:-1] / steps, strict=True)):
            # The largest weight of each output sets its step, so it stays.
            counts = torch.where(given.abs() > MAX_WEIGHT - 1e-3, given, solution[row] / step)
            error = solution[row] - counts.round().clamp(-MAX_WEIGHT, MAX_WEIGHT) * step
            solution[row:] -= torch.outer(shares[row, row:] / shares[row, row], error)
        set_kernels(conv, solution)
