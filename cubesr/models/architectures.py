"""Untrained networks by name."""

from __future__ import annotations

from dataclasses import fields
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from cubesr.errors import ModelError
from cubesr.sensors import RGBN, SENTINEL2

if TYPE_CHECKING:
    from cubesr.nn.network import Network


class Family(NamedTuple):
    """Where a network's code is, so that torch is imported only to build one."""

    module: str
    network: str
    config: str


# The keys are the `architecture` of a checkpoint.
FAMILIES = {
    "sen4x": Family("sen4x", "Sen4x", "Sen4xConfig"),
    "compact": Family("compact", "Compact", "CompactConfig"),
    "lite": Family("sen4x", "Lite", "LiteConfig"),
    "highresnet": Family("baselines", "HighResNet", "HighResNetConfig"),
    "esrgan": Family("baselines", "Esrgan", "EsrganConfig"),
    "espcn": Family("baselines", "Espcn", "EspcnConfig"),
    "drcn": Family("baselines", "Drcn", "DrcnConfig"),
    "edsr": Family("baselines", "Edsr", "EdsrConfig"),
    "rdn": Family("baselines", "Rdn", "RdnConfig"),
    "bicubic": Family("network", "Bicubic", "Config"),
    "borrow": Family("borrow", "Borrow", "BorrowConfig"),
    "segmenter": Family("segmenter", "Segmenter", "SegmenterConfig"),
}
_SHIPPED_EXTRAS = {"psf_sigma": tuple(SENTINEL2.psf_sigma_px[band] for band in RGBN), "error_width": 16}
_COMPACT = _SHIPPED_EXTRAS | {"keep_centroids": True}
_LITE = {"view_width": 0, "width": 32, "blocks": 4, "block_convs": 2, "mlp_ratio": 0, "attention": False}
# docs/model.md gives the reasons for these departures from the paper.
_COMPACT_SEN4X = _SHIPPED_EXTRAS | {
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
    "extra_projections": 1,
}
_COMPACT_ESRGAN = {"width": 32, "growth": 16, "blocks": 2}
_COMPACT_DRCN = {"width": 32, "recursions": 4, "interpolate_first": False}
_COMPACT_EDSR = {"width": 32, "blocks": 4, "branch_weight": 1.0, "stepwise": False}
_COMPACT_RDN = {"width": 32, "growth": 16, "blocks": 3, "layers": 3, "stepwise": False}
_LATE, _UNFUSED, _ATTENTION = {"fusion": "late"}, {"fusion": "none"}, {"attention": True}


class Architecture(NamedTuple):
    family: str
    purpose: str  # short enough for the table of ``list_models`` to fit 80 columns
    compact: dict[str, Any]  # what differs from the family's defaults at this size
    paper: dict[str, Any] | None  # likewise; None if there is no such size
    back_projects: bool = False  # when it is trained at the compact size on Sentinel-2
    loss: str | None = None  # that it is trained with, in place of the recipe's
    paper_family: str | None = None  # if that size is another class


ARCHITECTURES = {
    "sen4x": Architecture("compact", "best quality; default", _COMPACT, {}, True, paper_family="sen4x"),
    "sen4x-lite": Architecture("compact", "speed on a CPU", _COMPACT | _LITE, None, True),
    "bicubic": Architecture("bicubic", "a baseline", {}, {}),
    "sen4x-teacher": Architecture("sen4x", "full attention; slow", _COMPACT_SEN4X, None, True),
    "sen4x-late": Architecture("sen4x", "revisits, fused last", _COMPACT_SEN4X | _LATE, _LATE, True),
    "swin2sr": Architecture("sen4x", "one image, attention", _COMPACT_SEN4X | _UNFUSED, _UNFUSED, True),
    "highresnet": Architecture("highresnet", "revisits, convolutions", {"width": 24}, {}, True),
    "esrgan": Architecture("esrgan", "revisits, adversarial", _COMPACT_ESRGAN, {}, True, "adversarial"),
    "espcn": Architecture("espcn", "one image, smallest", {}, {}),
    "drcn": Architecture("drcn", "one image, recursive", _COMPACT_DRCN, {}),
    "edsr": Architecture("edsr", "one image, residual", _COMPACT_EDSR, {}),
    "rdn": Architecture("rdn", "one image, dense", _COMPACT_RDN, {}),
    "rdn2": Architecture("rdn", "training across years", _COMPACT_RDN | _ATTENTION, _ATTENTION),
}


def build(name: str = "sen4x", *, size: str = "compact", **changes: Any) -> Network:
    """An untrained torch module that maps (batch, revisit, band, y, x) to (batch, band, Y, X).

    Parameters
    ----------
    name : str
        ``"sen4x"``, ``"sen4x-lite"``, ``"sen4x-teacher"``, ``"sen4x-late"``, ``"swin2sr"``, ``"highresnet"`` or
        ``"esrgan"``; ``"espcn"``, ``"drcn"``, ``"edsr"``, ``"rdn"`` or ``"rdn2"``, of the cross-year paper; or
        ``"bicubic"``.
    size : str
        ``"paper"``, as published, or ``"compact"``, which a CPU can train.
    **changes
        Any field of the network's ``config``, such as ``width=96`` or ``scale=2``.

    Returns
    -------
    torch.nn.Module

    Raises
    ------
    ModelError
        If the name, the size or a setting is unknown.

    Examples
    --------
    >>> import torch
    >>> from cubesr import models
    >>> models.build("sen4x-lite", scale=2)(torch.rand(1, 8, 4, 16, 16)).shape
    torch.Size([1, 4, 32, 32])
    """
    if name not in ARCHITECTURES:
        raise ModelError(f"Unknown architecture {name!r}. Use one of {list(ARCHITECTURES)}.")
    family, _, compact, paper, *_, paper_family = ARCHITECTURES[name]
    sizes = {"compact": compact} if paper is None else {"paper": paper, "compact": compact}
    if size not in sizes:
        raise ModelError(f"Unknown size {size!r} of {name!r}. Use one of {list(sizes)}.")
    other_bands = {"psf_sigma": ()} if changes.get("bands", len(RGBN)) != len(RGBN) else {}
    return build_network(
        paper_family if paper_family and size == "paper" else family, sizes[size] | other_bands | changes
    )


def build_network(family: str, config: dict[str, Any]) -> Network:
    if family not in FAMILIES:
        raise ModelError(f"This cubesr has no architecture {family!r}. Upgrade cubesr.")
    module = import_module(f"cubesr.nn.{FAMILIES[family].module}")
    network_class, config_class = (getattr(module, name) for name in FAMILIES[family][1:])
    known = [field.name for field in fields(config_class)]
    if unknown := [key for key in config if key not in known]:
        raise ModelError(f"A {family} network has no setting {unknown}. Use some of {known}.")
    try:
        return network_class(config_class(**config | {"psf_sigma": tuple(config.get("psf_sigma", ()))}))
    except (ValueError, TypeError, ArithmeticError, RuntimeError) as error:
        raise ModelError(f"A {family} network cannot be built with these settings: {error}") from None


def get_family(network: object) -> str | None:
    """None for a module that is not exactly one of ours."""
    place = type(network).__module__, type(network).__name__
    return next((name for name, f in FAMILIES.items() if place == (f"cubesr.nn.{f.module}", f.network)), None)
