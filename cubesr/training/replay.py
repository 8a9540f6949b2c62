"""Training passes as CUDA graphs. Compact networks are so small that launching their kernels takes longest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cubesr.nn.network import Network

# Larger networks keep a GPU busy as it is, and need the memory that recordings would hold.
_MOST_PARAMETERS = 5_000_000


class _Pass(nn.Module):
    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = network, dtype

    def forward(self, frames: Tensor) -> Tensor:
        cached = not frames.is_cuda  # a graph must cast the weights anew each time
        with torch.autocast(frames.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=cached):
            return self.network(frames, with_error=self.network.error is not None)


def training_pass(network: Network, dtype: torch.dtype, *, record: bool = True) -> Callable[[Tensor], Tensor]:
    """The network under autocast, with its error head. On CUDA, each shape of input is recorded once and replayed.

    The graphs share their memory, so one output must be done with, gradients and all, before the next call.
    """
    graphs: dict[torch.Size, Any] = {}
    plain, pool = _Pass(network, dtype), None
    record = record and sum(parameter.numel() for parameter in network.parameters()) <= _MOST_PARAMETERS

    def run(frames: Tensor) -> Tensor:
        nonlocal pool
        if not (record and frames.is_cuda):
            return plain(frames)
        if frames.shape not in graphs:
            # The recording's stream is not the caller's, and autograd rightly makes one wait for the other.
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
            pool = pool or torch.cuda.graph_pool_handle()
            graphs[frames.shape] = torch.cuda.make_graphed_callables(
                _Pass(network, dtype), (frames.clone(),), num_warmup_iters=2, allow_unused_input=True, pool=pool
            )
        return graphs[frames.shape](frames)

    return run
