"""Look up networks and weights by name."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cubesr.errors import ModelError
from cubesr.models.checkpoint import SHIPPED, Checkpoint, describe

if TYPE_CHECKING:
    from cubesr.nn.sen4x import Sen4x

# Departures from the paper's configuration; docs/model.md gives the reasons.
_SIZES: dict[str, dict[str, Any]] = {
    "paper": {},
    "compact": {
        "view_width": 8,
        "width": 64,
        "blocks": 2,
        "depth": 1,
        "heads": 1,
        "window": 4,
        "bias_width": 32,
        "block_convs": 4,
        "head_width": 0,
        "normalise_contrast": True,
    },
}


def build(name: str = "sen4x", *, size: str = "compact", **changes: Any) -> Sen4x:
    """An untrained torch module.

    Parameters
    ----------
    name
        The architecture: ``"sen4x"``.
    size
        ``"paper"`` (30.5 million parameters) or ``"compact"``, the shape of the shipped weights.
    **changes
        Any field of :class:`cubesr.nn.sen4x.Sen4xConfig`, such as ``width=96``.
    """
    from cubesr.nn.sen4x import Sen4x, Sen4xConfig

    if name != "sen4x":
        raise ModelError(f"Unknown architecture {name!r}. Use 'sen4x'.")
    if size not in _SIZES:
        raise ModelError(f"Unknown size {size!r}. Use one of {list(_SIZES)}.")
    return Sen4x(Sen4xConfig(**_SIZES[size] | changes))


def find(model: str | os.PathLike[str]) -> Checkpoint:
    """The trained weights with this name, or at this path."""
    shipped = sorted(path.stem for path in SHIPPED.glob("*.safetensors"))
    remedy = f"Use one of {shipped}, or the path of a checkpoint written by cubesr.models.save."
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"The model is a {type(model).__name__}, not a name or a path. {remedy}")
    if model in shipped:
        return describe(str(model))
    path = Path(model).expanduser()
    if not path.is_file():
        raise ModelError(f"Unknown model {os.fspath(model)!r}: no shipped model or file has this name. {remedy}")
    return describe(str(path.resolve()))
