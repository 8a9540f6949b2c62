"""From whatever a user gives as ``model`` to weights that can be run."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from cubesr.errors import ModelError
from cubesr.models import hub
from cubesr.models.architectures import ARCHITECTURES, family_of
from cubesr.models.checkpoint import SHIPPED, Checkpoint, describe, snapshot
from cubesr.models.foreign import wrap
from cubesr.models.protocol import Model

if TYPE_CHECKING:
    from torch import nn

    ModelLike = str | os.PathLike[str] | nn.Module | Model


def shipped() -> list[str]:
    """The names that come with weights."""
    return sorted(path.stem for path in SHIPPED.glob("*.safetensors") if path.stem in ARCHITECTURES)


def find(model: str | os.PathLike[str]) -> Checkpoint:
    """Find trained weights, and check them.

    Parameters
    ----------
    model : str or path
        A shipped name, a checkpoint, the folder of a run, or ``"hf://owner/name[@revision][/file]"``.

    Returns
    -------
    Checkpoint
        Its ``spec`` says what it takes and gives.

    Raises
    ------
    ModelError
        If there are no such weights, or they are damaged.

    Examples
    --------
    >>> from cubesr import models
    >>> models.find("sen4x").spec.bands
    ['red', 'green', 'blue', 'nir']
    """
    remedy = f"Use one of {shipped()}, a checkpoint's path, or a Hugging Face repository as 'hf://owner/name'."
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"The model is a {type(model).__name__}, not a name, a path or a torch module. {remedy}")
    if model in shipped():
        return describe(SHIPPED / f"{model}.safetensors")
    if (path := hub.locate(os.fspath(model))) is not None:
        return describe(path)
    if model in ARCHITECTURES:
        raise ModelError(
            f"{model!r} ships without weights. Give cubesr.train model={model!r}, then pass the checkpoint that it "
            f"writes. {shipped()} are ready to use."
        )
    shown = hub.redact_address(os.fspath(model))
    raise ModelError(f"Unknown model {shown!r}: no shipped model or file has this name. {remedy}")


def resolve(model: ModelLike, scale: int | None = None, revisits: int | None = None) -> Model:
    """The upscaler that ``model`` stands for. ``scale`` and ``revisits`` describe a module from elsewhere."""
    given: Any = model
    if "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module):
        if family_of(given):
            given = snapshot(given)
        elif (scale := scale or getattr(given, "scale", None)) is None:
            raise ModelError(
                f"How much does this {type(given).__name__} enlarge? Pass scale=4 to upscale, for example, "
                "or give its scale, bands and units to cubesr.models.wrap."
            )
        else:
            given = wrap(given, scale=scale, revisits=revisits or 1)
    found = given if isinstance(given, Model) else find(given)
    if found.spec.classes:
        raise ModelError(f"{found.name} maps land cover and does not upscale. Give it to cubesr.landcover.segment.")
    if scale not in (None, found.spec.scale):
        raise ModelError(f"scale={scale} was asked for, and {found.name} enlarges {found.spec.scale} times.")
    return found
