"""The choices of a training run, and the two recipes that make them."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

from cubesr.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/training.md explains each. None is worked out from the model or the data."""

    steps: int = 2000
    batch: int = 8
    seed: int = 0
    optimiser: Literal["muon", "adam"] = "muon"
    learning_rate: float | None = None
    loss: Literal["relative", "l1", "adversarial"] = "relative"
    perceptual: str = "hf://timm/vgg16.tv_in1k"
    max_days: int = 730
    clip: bool = False
    matching: Literal["sensor", "histogram", "none"] = "sensor"
    align: bool = True
    tile_px: int | None = None
    patch_px: int = 32
    stride_px: int = 16

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal and value not in get_args(field.type):
                raise InputError(f"{field.name}={value!r} is unknown. Use one of {get_args(field.type)}.")
        least = {"steps": 1, "batch": 1, "seed": 0, "max_days": 0, "stride_px": 1, "patch_px": 16}
        for name, minimum in (least | ({"tile_px": self.patch_px} if self.tile_px is not None else {})).items():
            if not isinstance(value := getattr(self, name), int) or value < minimum:
                raise InputError(f"{name}={value!r} must be a whole number of at least {minimum}.")
        if self.learning_rate is not None and not self.learning_rate > 0:
            raise InputError(f"learning_rate={self.learning_rate!r} must be above zero.")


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
}


def settings_of(recipe: str, changes: dict[str, Any]) -> Settings:
    if recipe not in RECIPES:
        raise InputError(f"recipe={recipe!r} is unknown. Use one of {list(RECIPES)}.")
    known = [field.name for field in fields(Settings)]
    if unknown := [name for name in changes if name not in known]:
        raise InputError(f"There is no setting {unknown}. Use some of {known}.")
    return Settings(**RECIPES[recipe] | changes)
