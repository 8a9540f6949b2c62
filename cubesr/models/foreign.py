"""Other people's torch modules, with what must be known to feed them."""

from __future__ import annotations

import copy
import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cubesr.errors import ModelError
from cubesr.models.checkpoint import FORMAT_VERSION, ModelSpec
from cubesr.sensors import BANDS

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn


@dataclass(frozen=True)
class Wrapped:
    name: str
    sha256: str  # of the weights
    token: str  # of the weights, the code and the settings
    spec: ModelSpec = field(compare=False)
    patch_px: int
    module: nn.Module = field(compare=False, repr=False)

    def __dask_tokenize__(self) -> object:
        return self.token

    def cells(self, module: nn.Module, frames: Tensor) -> list[Tensor]:
        """Run ``module``, this one on some device, as ``Network.cells`` runs ours."""
        slots = [slot if slot < frames.shape[1] else 0 for slot in range(self.spec.revisits)]
        given = frames[:, slots].squeeze(1)
        output = module(given)
        side = self.patch_px * self.spec.scale
        if (shape := tuple(getattr(output, "shape", ()))) != (len(frames), len(self.spec.bands), side, side):
            raise ModelError(
                f"{self.name} turned a tensor of {tuple(given.shape)} into a {type(output).__name__} of {shape}, not "
                f"the same bands {self.spec.scale} times finer. Check scale=, or describe it with cubesr.models.wrap."
            )
        return [
            band.view(len(band), *[self.patch_px, self.spec.scale] * 2)
            for band in output.float().contiguous().unbind(1)
        ]


def copy_on(module: nn.Module, device: torch.device | str) -> nn.Module:
    """``to`` leaves behind tensors that are plain attributes, such as SEN2SRLite's low-pass mask."""
    import torch

    module = copy.deepcopy(module).to(device)
    for layer in module.modules():
        vars(layer).update({name: value.to(device) for name, value in vars(layer).items() if torch.is_tensor(value)})
    return module


def wrap(
    module: nn.Module,
    *,
    scale: int,
    bands: Sequence[str] = BANDS,
    revisits: int = 1,
    reflectance_scale: float = 1.0,
    patch_px: int = 128,
    halo: int = 16,
) -> Wrapped:
    """A copy of any torch module, as a ``model`` for ``upscale``. It runs in float32, in evaluation mode.

    Parameters
    ----------
    scale
        How many times finer its output is.
    bands
        The bands that it takes and gives, in its order.
    revisits
        With 1 it gets (batch, band, y, x); with more, (batch, revisit, band, y, x), the target date first.
    reflectance_scale
        It takes and gives reflectance times this.
    patch_px, halo
        Every input is ``patch_px`` square, and ``halo`` pixels of each side are discarded.
    """
    import torch
    from dask.base import tokenize

    if not isinstance(scale, int) or scale < 1 or not 0 <= 2 * halo < patch_px:
        raise ModelError(f"scale={scale!r} must be a whole number, and halo={halo} under half of patch_px={patch_px}.")
    module = copy_on(module, "cpu").float().eval()
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.contiguous().numpy().tobytes())
    settings = [
        {
            name: value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
            for name, value in vars(layer).items()
            if name not in vars(torch.nn.Module())
        }
        for layer in module.modules()
    ]
    # Dask names a class of a notebook differently in each process, but not its methods.
    classes = dict.fromkeys(base for layer in module.modules() for base in type(layer).__mro__)
    methods = [
        method
        for base in classes
        for name, method in vars(base).items()
        if inspect.isfunction(method) and name != "__init__" and not base.__module__.startswith("torch.")
    ]
    spec = ModelSpec(
        FORMAT_VERSION, "module", {}, list(bands), reflectance_scale, scale, revisits, halo, 1, "unspecified"
    )
    token = tokenize(digest.hexdigest(), str(module), methods, settings, spec, patch_px)
    return Wrapped(type(module).__name__, digest.hexdigest(), token, spec, patch_px, module)
