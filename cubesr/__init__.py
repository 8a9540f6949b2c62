"""Super-resolve satellite data cubes. Importing this adds the ``.sr`` accessor to xarray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cubesr import accessor, errors

if TYPE_CHECKING:
    from cubesr import landcover, models
    from cubesr.core.reflectance import to_reflectance
    from cubesr.gapfill.fill import fill_gaps
    from cubesr.gapfill.stable import stable_mask
    from cubesr.inference.dry_run import dry_run
    from cubesr.inference.upscale import upscale
    from cubesr.io.readers.archive import open_archive
    from cubesr.io.readers.landsat import open_landsat
    from cubesr.io.readers.sentinel2 import open_sentinel2
    from cubesr.io.regrid import clip, reproject
    from cubesr.io.writers.cog import to_cog
    from cubesr.io.writers.zarr import to_zarr
    from cubesr.metrics.scores import evaluate
    from cubesr.models.registry import list_models
    from cubesr.revisits.select import cloud_mask, select_revisits
    from cubesr.training.train import train

__all__ = [
    "accessor",
    "clip",
    "cloud_mask",
    "dry_run",
    "errors",
    "evaluate",
    "fill_gaps",
    "landcover",
    "list_models",
    "models",
    "open_archive",
    "open_landsat",
    "open_sentinel2",
    "reproject",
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
    "clip": "io.regrid",
    "cloud_mask": "revisits.select",
    "dry_run": "inference.dry_run",
    "evaluate": "metrics.scores",
    "fill_gaps": "gapfill.fill",
    "list_models": "models.registry",
    "open_archive": "io.readers.archive",
    "open_landsat": "io.readers.landsat",
    "open_sentinel2": "io.readers.sentinel2",
    "reproject": "io.regrid",
    "select_revisits": "revisits.select",
    "stable_mask": "gapfill.stable",
    "to_cog": "io.writers.cog",
    "to_reflectance": "core.reflectance",
    "to_zarr": "io.writers.zarr",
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
