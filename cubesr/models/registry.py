"""From whatever a user gives as ``model`` to weights that can be run."""

from __future__ import annotations

import math
import os
import sys
from typing import TYPE_CHECKING, Any

import pandas as pd
from safetensors import safe_open

from cubesr.errors import ModelError
from cubesr.models import hub
from cubesr.models.architectures import ARCHITECTURES, get_family
from cubesr.models.checkpoint import SHIPPED, Checkpoint, make_checkpoint, read_checkpoint
from cubesr.models.foreign import wrap
from cubesr.models.protocol import Model

if TYPE_CHECKING:
    from torch import nn

    ModelLike = str | os.PathLike[str] | nn.Module | Model


def list_shipped() -> list[str]:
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
    remedy = f"Use one of {list_shipped()}, a checkpoint's path, or a Hugging Face repository as 'hf://owner/name'."
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"The model is a {type(model).__name__}, not a name, a path or a torch module. {remedy}")
    if model in list_shipped():
        return read_checkpoint(SHIPPED / f"{model}.safetensors")
    if (path := hub.locate(os.fspath(model))) is not None:
        return read_checkpoint(path)
    if model in ARCHITECTURES:
        raise ModelError(
            f"{model!r} ships without weights. Give cubesr.train model={model!r}, then pass the checkpoint that it "
            f"writes. {list_shipped()} are ready to use."
        )
    shown = hub.redact_address(os.fspath(model))
    raise ModelError(f"Unknown model {shown!r}: no shipped model or file has this name. {remedy}")


def resolve_upscaler(model: ModelLike, scale: int | None = None, revisits: int | None = None) -> Model:
    """The upscaler that ``model`` stands for. ``scale`` and ``revisits`` describe a module from elsewhere."""
    given: Any = model
    if "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module):
        if get_family(given):
            given = make_checkpoint(given)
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


def list_models() -> pd.DataFrame:
    """The models by name, those with weights first. It does not import torch.

    Returns
    -------
    pandas.DataFrame
        ``scale``, ``revisits``, ``parameters`` and ``MB`` are read from the shipped checkpoints. They are blank for the
        architectures that you train yourself with :func:`cubesr.train`.

    Examples
    --------
    >>> import cubesr
    >>> cubesr.list_models().loc["sen4x", "weights"]
    'yes'
    """
    purposes = {name: each.purpose for name, each in ARCHITECTURES.items()} | {"borrow": "fill_gaps only"}
    rows = []
    for name, purpose in purposes.items():
        facts: tuple[object, ...] = "no", "", "", "", ""
        if (path := SHIPPED / f"{name}.safetensors").exists():
            spec = read_checkpoint(path).spec
            with safe_open(path, "numpy") as file:
                weights = [key for key in file.keys() if not key.endswith(".step")]  # noqa: SIM118
                parameters = sum(math.prod(file.get_slice(key).get_shape()) for key in weights)
            revisits = spec.revisits if name in ARCHITECTURES else ""  # only upscalers take revisits
            facts = "yes", spec.scale, revisits, parameters, round(path.stat().st_size / 1e6, 1)
        rows.append((name, *facts, purpose))
    table = pd.DataFrame(rows, columns=["model", "weights", "scale", "revisits", "parameters", "MB", "for"])
    return table.set_index("model").sort_values("weights", ascending=False, kind="stable")
