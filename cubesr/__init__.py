"""Super-resolve satellite data cubes. Importing this adds the ``.sr`` accessor to xarray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cubesr import accessor, errors

if TYPE_CHECKING:
    from cubesr import landcover, models
    from cubesr.archive.open import open_archive
    from cubesr.crossyear.fill import fill_gaps
    from cubesr.crossyear.stable import stable_mask
    from cubesr.cube.reflectance import to_reflectance
    from cubesr.evaluation.scores import evaluate
    from cubesr.inference.dry_run import dry_run
    from cubesr.inference.upscale import upscale
    from cubesr.models.listing import list_models
    from cubesr.revisits.select import select_revisits
    from cubesr.stac.sentinel2 import open_sentinel2
    from cubesr.store.cog import to_cog
    from cubesr.store.zarr import to_zarr
    from cubesr.training.train import train

__all__ = [
    "accessor",
    "dry_run",
    "errors",
    "evaluate",
    "fill_gaps",
    "landcover",
    "list_models",
    "models",
    "open_archive",
    "open_sentinel2",
    "select_revisits",
    "stable_mask",
    "to_cog",
    "to_reflectance",
    "to_zarr",
    "train",
    "upscale",
]

# Loaded on first use, so that importing is quick and training needs no geospatial library.
_HOMES = {
    "dry_run": "inference.dry_run",
    "evaluate": "evaluation.scores",
    "fill_gaps": "crossyear.fill",
    "list_models": "models.listing",
    "open_archive": "archive.open",
    "open_sentinel2": "stac.sentinel2",
    "select_revisits": "revisits.select",
    "stable_mask": "crossyear.stable",
    "to_cog": "store.cog",
    "to_reflectance": "cube.reflectance",
    "to_zarr": "store.zarr",
    "train": "training.train",
    "upscale": "inference.upscale",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"cubesr.{_HOMES[name]}"), name)
    if name in ("landcover", "models"):
        return import_module(f"cubesr.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("cubesr")
    raise AttributeError(f"module 'cubesr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
