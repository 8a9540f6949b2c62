"""Other people's torch modules, with what must be known to feed them."""

from __future__ import annotations

import copy
import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cubesr.errors import ModelError
from cubesr.models.checkpoint import FORMAT_VERSION, check_finite
from cubesr.models.protocol import ModelSpec
from cubesr.sensors import RGBN

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn


@dataclass(frozen=True)
class WrappedModule:
    """A torch module from elsewhere, as a :class:`Model`."""

    name: str
    sha256: str  # of the weights
    token: str  # of the weights, the code and the settings
    spec: ModelSpec = field(compare=False)
    patch_px: int
    module: nn.Module = field(compare=False, repr=False)

    def __dask_tokenize__(self) -> object:
        return self.token

    def load(self) -> nn.Module:
        return copy_to_device(self.module, "cpu")

    def load_on(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """Always in float32, since nothing is known of its layers."""
        return copy_to_device(self.module, device)

    def run(self, network: nn.Module, frames: Tensor, with_error: bool) -> list[Tensor]:
        slots = [slot if slot < frames.shape[1] else 0 for slot in range(self.spec.revisits)]
        given = frames[:, slots].squeeze(1)
        output = network(given)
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


def copy_to_device(module: nn.Module, device: torch.device | str) -> nn.Module:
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
    bands: Sequence[str] = RGBN,
    revisits: int = 1,
    reflectance_scale: float = 1.0,
    patch_px: int = 128,
    halo: int = 16,
) -> WrappedModule:
    """A copy of any torch module, as a ``model`` for ``upscale``. It runs in float32, in evaluation mode.

    Parameters
    ----------
    module : torch.nn.Module
    scale : int
        How many times finer its output is.
    bands : sequence of str
        The bands that it takes and gives, in its order.
    revisits : int
        With 1 it gets (batch, band, y, x); with more, (batch, revisit, band, y, x), the target date first.
    reflectance_scale : float
        It takes and gives reflectance times this.
    patch_px, halo : int
        Every input is ``patch_px`` square, and ``halo`` pixels of each side are discarded.

    Returns
    -------
    Model

    Raises
    ------
    ModelError
        If ``scale`` is no whole number, the halo leaves nothing of a patch, or a weight is not finite.

    Examples
    --------
    >>> import torch
    >>> from cubesr import models
    >>> models.wrap(torch.nn.Upsample(scale_factor=2), scale=2, bands=["nir", "red"]).spec.bands
    ['nir', 'red']
    """
    from dask.base import tokenize

    if not isinstance(scale, int) or scale < 1 or not 0 <= 2 * halo < patch_px:
        raise ModelError(f"scale={scale!r} must be a whole number, and halo={halo} under half of patch_px={patch_px}.")
    module = copy_to_device(module, "cpu").float().eval()
    check_finite((weight.detach().numpy() for weight in module.parameters()), type(module).__name__)
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.contiguous().numpy().tobytes())
    spec = ModelSpec(
        format_version=FORMAT_VERSION,
        architecture="module",
        config={},
        bands=list(bands),
        reflectance_scale=reflectance_scale,
        scale=scale,
        revisits=revisits,
        halo=halo,
        size_multiple=patch_px - 2 * halo,
        license="unspecified",
    )
    token = tokenize(digest.hexdigest(), _describe_code_and_settings(module), spec)
    return WrappedModule(type(module).__name__, digest.hexdigest(), token, spec, patch_px, module)


def _describe_code_and_settings(module: nn.Module) -> object:
    """All that decides a module's output but its weights, in a form that Dask tokenises alike in every process."""
    import torch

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
    return str(module), methods, settings
