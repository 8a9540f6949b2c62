"""What every model that runs on tiles offers: upscalers, modules from elsewhere and the segmenter alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

# The ground that weights learnt from, as pairs of a CRS and polygons in WKT. Empty if it is not known.
Footprint = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What a model takes and gives, and what is needed to rebuild its network."""

    format_version: int
    architecture: str
    config: dict[str, Any]
    bands: list[str]
    reflectance_scale: float  # the network takes and gives reflectance times this
    scale: int
    revisits: int  # how many it was trained for
    halo: int  # input pixels of context on each side of a tile
    size_multiple: int  # the sides of a tile, without its halo, are padded to a multiple of this
    license: str
    pixel_m: float | None = None  # the size of input pixel that it was trained for, if that is known
    footprint: Footprint = ()

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes of a model whose one output is a class number. Empty if its outputs are its bands."""
        return tuple(self.config.get("classes", ()))

    @property
    def predicts_error(self) -> bool:
        """Whether it can give the expected error as one more output."""
        return bool(self.config.get("error_width"))


@runtime_checkable
class Model(Protocol):
    """Weights that are hashable, travel in a Dask graph, and are loaded once by each worker."""

    @property
    def name(self) -> str: ...

    @property
    def sha256(self) -> str: ...

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def patch_px(self) -> int | None:
        """The side of every input, halo included. None if it takes any size."""

    def __hash__(self) -> int: ...

    def load(self) -> nn.Module:
        """A copy of the network, in evaluation mode, on the CPU, in float32."""

    def load_on(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """A copy of the network for ``run``. Its layers are in ``dtype``, or as near it as they tolerate."""

    def run(self, network: Any, frames: Tensor, with_error: bool) -> list[Tensor]:
        """Map (batch, revisit, band, y, x) to one float32 (batch, y, sub-row, x, sub-column) for each output."""
