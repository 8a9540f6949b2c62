"""The choices of a training run, and the recipes that make them."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, Literal, get_args, get_origin

from cubesr.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/training.md explains each. Those left at None are worked out from the model or the data."""

    steps: int = 2000
    batch: int = 8
    seed: int = 0
    optimiser: Literal["muon", "adam"] = "muon"
    plateau: bool = False
    learning_rate: float | None = None
    loss: Literal["relative", "l1", "mse+ssim", "adversarial", "task"] = "relative"
    perceptual: str = "hf://timm/vgg16.tv_in1k"
    max_days: int = 730
    clip: bool = False
    matching: Literal["sensor", "histogram", "none"] = "sensor"
    align: bool = True
    tile_px: int | None = None
    patch_px: int = 32
    stride_px: int = 16
    patch_m: float | None = None
    stride_m: float | None = None
    scale: int | None = None
    stretch: bool = False
    masked_pairs: bool = False
    blank_unstable: bool = False
    hold_out_year: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal and value not in get_args(field.type):
                raise InputError(f"{field.name}={value!r} is unknown. Use one of {get_args(field.type)}.")
        least = {"steps": 1, "batch": 1, "seed": 0, "max_days": 0, "stride_px": 1, "patch_px": 16}
        optional = {"tile_px": self.patch_px, "scale": 2, "hold_out_year": 1900}
        for name, minimum in (least | {k: v for k, v in optional.items() if getattr(self, k) is not None}).items():
            if not isinstance(value := getattr(self, name), Integral) or value < minimum:
                raise InputError(f"{name}={value!r} must be a whole number of at least {minimum}.")
            object.__setattr__(self, name, int(value))
        for name in ("learning_rate", "patch_m", "stride_m"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name}={value!r} must be above zero.")

    def convert_to_pixels(self, pixel_m: float | None) -> "Settings":
        """With the sizes that were given in metres as input pixels. A patch suits every attention window."""
        if not (self.patch_m or self.stride_m):
            return self
        if pixel_m is None:
            raise InputError("The cube's pixels have no size in metres. Give patch_px and stride_px.")
        return replace(
            self,
            patch_px=max(8 * round(self.patch_m / pixel_m / 8), 16) if self.patch_m else self.patch_px,
            stride_px=max(round(self.stride_m / pixel_m), 1) if self.stride_m else self.stride_px,
        )


RECIPES: dict[str, dict[str, Any]] = {
    "cubesr": {},
    # Sections 3 and 4.2 of the Sen4X paper, which names no loss.
    "paper": {
        "batch": 4,
        "optimiser": "adam",
        "learning_rate": 1e-4,
        "loss": "l1",
        "clip": True,
        "matching": "histogram",
        "tile_px": 158,
        "patch_px": 64,
        "stride_px": 48,
    },
    # Section 2 of the cross-year paper, which names no first learning rate.
    "cross-year": {
        "batch": 25,
        "optimiser": "adam",
        "plateau": True,
        "learning_rate": 1e-3,
        "loss": "mse+ssim",
        "patch_m": 256,
        "stride_m": 128,
        "stretch": True,
        "masked_pairs": True,
    },
}


def check_names(given: Iterable[str], settings: Any) -> None:
    """Refuse names that are no field of the dataclass ``settings``."""
    known = [field.name for field in fields(settings)]
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"There is no setting {unknown}. Use some of {known}.")


def resolve_settings(recipe: str, changes: dict[str, Any]) -> Settings:
    if recipe not in RECIPES:
        raise InputError(f"recipe={recipe!r} is unknown. Use one of {list(RECIPES)}.")
    check_names(changes, Settings)
    in_pixels: dict[str, Any] = {f"{size}_m": None for size in ("patch", "stride") if f"{size}_px" in changes}
    return Settings(**RECIPES[recipe] | in_pixels | changes)
