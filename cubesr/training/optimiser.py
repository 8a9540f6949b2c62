"""Muon for the weight matrices and AdamW for the rest."""

import torch
from torch import Tensor, nn


def _as_matrix(tensor: Tensor) -> Tensor:
    """A view of a linear weight or a channels-last convolution kernel, one row an output."""
    return tensor.movedim(1, -1).reshape(len(tensor), -1)


class Optimiser:
    """Steps a channels-last network. Muon takes matrices only, so it is given views of the kernels."""

    def __init__(self, network: nn.Module, *, weight_decay: float) -> None:
        self.network = network
        named = dict(network.named_parameters())
        self.weights = {name: p for name, p in named.items() if p.ndim in (2, 4) and min(p.shape[:2]) >= 8}
        self.matrices = {name: _as_matrix(weight.detach()) for name, weight in self.weights.items()}
        others = [p for name, p in named.items() if name not in self.weights]
        self.parts: dict[str, torch.optim.Optimizer] = {
            "muon": torch.optim.Muon(
                list(self.matrices.values()), weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw"
            ),
            "adam": torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0),
        }

    def step(self, learning_rate: float) -> None:
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, error_if_nonfinite=True)
        for name, weight in self.weights.items():
            self.matrices[name].grad = None if weight.grad is None else _as_matrix(weight.grad)
        for part in self.parts.values():
            part.param_groups[0]["lr"] = learning_rate
            part.step()
        self.network.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{index}.{key}": value.contiguous()
            for name, part in self.parts.items()
            for index, entries in part.state_dict()["state"].items()
            for key, value in entries.items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        saved = {name: part.state_dict() for name, part in self.parts.items()}
        for label, value in state.items():
            name, index, key = label.split(".")
            saved[name]["state"].setdefault(int(index), {})[key] = value
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])
