"""Structured pruning of a compact network, by least squares (He et al. 2017).

Training leaves many hidden channels dead or nearly redundant, and the sub-pixels of the head's output span few
dimensions.
"""

from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn.compact import Compact
from cubesr.nn.quantise import forget_calibration

_RIDGE = 1e-5


def sum_normal_equations(images: Tensor, outputs: Tensor, size: int, ridge: float) -> tuple[Tensor, Tensor]:
    """Of a ridge regression of ``outputs`` on the patches of ``images``. The unknowns are a kernel and its bias."""
    unknowns = images.shape[1] * size**2 + 1
    sums = torch.zeros(unknowns, unknowns + outputs.shape[1], dtype=torch.float64)
    for image, output in zip(images, outputs, strict=True):
        patches = F.pad(F.unfold(image, size, padding=size // 2), (0, 0, 0, 1), value=1)
        sums += patches @ torch.cat([patches, output.flatten(1)]).T
    gram, moments = sums.tensor_split([unknowns], 1)
    return gram + ridge * gram.diag().mean() * torch.eye(unknowns), moments


def set_kernels(conv: Any, solution: Tensor) -> None:
    """From a solution of the normal equations."""
    conv.weight.data = solution[:-1].T.reshape(solution.shape[1], -1, *conv.kernel_size).float()
    conv.bias.data = solution[-1].float()


@torch.no_grad()
def prune(network: Compact, frames: Tensor, hidden_widths: tuple[tuple[int, ...], ...], head_rank: int) -> Compact:
    """A network of these sizes that does on ``frames`` nearly what ``network`` does, which it overwrites."""
    inputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for conv in network.blocks.modules():
            hooks.enter_context(conv.register_forward_pre_hook(lambda conv, args: inputs.update({conv: args[0]})))
        residual = network.predict(frames).residual
    blocks: list[Any] = list(network.blocks)
    for block, widths in zip(blocks, hidden_widths, strict=True):
        pairs = [*([(block.widen, block.narrow)] if block.wide else []), *pairwise(block.convs)]
        # From the last, so that no channel is kept for the sake of one that goes.
        for (writer, reader), width in reversed(list(zip(pairs, widths, strict=True))):
            kept = _drop_inputs(reader, inputs[reader], width)
            writer.weight.data, writer.bias.data = writer.weight[kept], writer.bias[kept]
    pruned = Compact(replace(network.config, hidden_widths=hidden_widths, head_rank=head_rank))
    weights = dict(network.named_parameters()) | _factor_head(network.head, residual, head_rank)
    pruned.load_state_dict(pruned.state_dict() | weights)
    forget_calibration(pruned)
    return pruned


def _drop_inputs(conv: Any, images: Tensor, width: int) -> list[int]:
    """Refit a convolution to ``width`` of its input channels, and list them. The least missed goes first."""
    size, kept = conv.kernel_size[0], list(range(images.shape[1]))
    outputs = F.conv2d(images, conv.weight, conv.bias, padding=size // 2)
    gram, moments = sum_normal_equations(images, outputs, size, _RIDGE)
    while True:
        taps = torch.tensor(kept)[:, None] * size**2 + torch.arange(size**2)
        unknowns = F.pad(taps.flatten(), (0, 1), value=len(gram) - 1)
        inverse = gram[unknowns][:, unknowns].inverse()
        solution = inverse @ moments[unknowns]
        if len(kept) <= width:
            set_kernels(conv, solution)
            return kept
        # The error that a channel's removal adds, once the others have made up for it (Hassibi and Stork 1993).
        kernels = solution[:-1].unflatten(0, taps.shape)
        blocks = inverse[:-1, :-1].reshape(*taps.shape, *taps.shape).diagonal(0, 0, 2).permute(2, 0, 1)
        del kept[int((kernels * torch.linalg.solve(blocks, kernels)).sum((1, 2)).argmin())]


def _factor_head(head: Any, residual: Tensor, rank: int) -> dict[str, Tensor]:
    """The head as the first principal components of its output, and their expansion."""
    values = residual.transpose(0, 1).flatten(1).double()
    basis = torch.linalg.eigh(values @ values.T).eigenvectors[:, -rank:].float()
    return {
        "bottleneck.weight": torch.tensordot(basis.T, head.weight, 1),
        "bottleneck.bias": basis.T @ head.bias,
        "head.weight": basis[..., None, None],
        "head.bias": torch.zeros_like(head.bias),
    }
