"""One step of training: the pass through the network, and the update by Adam, or by Muon and Adam."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cubesr.errors import ModelError
from cubesr.nn.hardware import fast_dtype
from cubesr.nn.network import Network

_MUON_WEIGHT_DECAY = 0.05

# Compact networks run as CUDA graphs, since launching their kernels takes longest. Larger ones keep a GPU busy as it
# is, and need the memory that recordings would hold.
_MOST_PARAMETERS = 5_000_000


def _as_matrix(tensor: Tensor) -> Tensor:
    """A view of a linear weight or a channels-last convolution kernel, one row an output."""
    return tensor.movedim(1, -1).reshape(len(tensor), -1)


class _WithoutBfloat16(TorchFunctionMode):
    """Muon always works in bfloat16. Where that is emulated, it takes longer than the backward pass."""

    def __torch_function__(self, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if function is Tensor.bfloat16 else function(*args, **kwargs or {})


class Optimiser:
    """Steps a channels-last network. Muon takes matrices only, so it is given views of the kernels.

    With ``scale_loss``, the loss is scaled up so that float16 gradients do not vanish. A step that
    overflows is skipped, and halves the scale.
    """

    def __init__(self, network: nn.Module, *, muon: bool, scale_loss: bool) -> None:
        self.network = network
        named = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.weights = {name: p for name, p in named.items() if muon and p.ndim in (2, 4) and min(p.shape[:2]) >= 8}
        self.matrices = {name: _as_matrix(weight.detach()) for name, weight in self.weights.items()}
        others = [p for name, p in named.items() if name not in self.weights]
        self.parts: dict[str, torch.optim.Optimizer] = {
            "adam": torch.optim.Adam(others, betas=(0.9, 0.99 if muon else 0.999), fused=others[0].is_cuda or None)
        }
        if self.matrices:
            self.parts["muon"] = torch.optim.Muon(
                list(self.matrices.values()), weight_decay=_MUON_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
            )
        self.loss_scale = 2.0**14 if scale_loss else 1.0

    def step(self, loss: Tensor, learning_rate: float) -> None:
        self.network.zero_grad()
        (loss * self.loss_scale).backward()  # type: ignore[no-untyped-call]
        gradients = [p.grad for p in self.network.parameters() if p.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients)) / self.loss_scale
        if not norm < torch.inf:
            if self.loss_scale == 1:
                raise ModelError("Training diverged: the gradients are not finite. Start afresh with a lower rate.")
            self.loss_scale /= 2
            return
        # One division undoes the loss scale and clips the norm at 1.
        nn.utils.clip_grads_with_norm_(self.network.parameters(), 1, torch.tensor(self.loss_scale * max(norm, 1)))
        for name, weight in self.weights.items():
            self.matrices[name].grad = None if weight.grad is None else _as_matrix(weight.grad)
        with nullcontext() if fast_dtype(loss.device) == torch.bfloat16 else _WithoutBfloat16():
            for part in self.parts.values():
                part.param_groups[0]["lr"] = learning_rate
                part.step()

    def state(self) -> dict[str, Tensor]:
        return {"magnify": torch.tensor(self.loss_scale)} | {
            f"{name}.{index}.{key}": value
            for name, part in self.parts.items()
            for index, entries in part.state_dict()["state"].items()
            for key, value in entries.items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        self.loss_scale = float(state.pop("magnify"))
        saved = {name: part.state_dict() for name, part in self.parts.items()}
        for label, value in state.items():
            name, index, key = label.split(".")
            saved[name]["state"].setdefault(int(index), {})[key] = value
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])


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
