"""What the values of an image mean, as far as scores depend on it."""

from numbers import Real
from typing import NamedTuple

import numpy as np

from cubesr.core.values import white_for
from cubesr.errors import InputError
from cubesr.metrics.scene import Scene

_APART = 5  # times, by which means that suggest two units must also differ


class Range(NamedTuple):
    value: float
    assumed: bool = False  # for floats, which must then turn out to be reflectance

    @classmethod
    def of(cls, given: float | None, image: Scene, reference: Scene) -> "Range":
        if given is not None:
            return cls(float(given))
        kinds = {image.dtype, reference.dtype}
        if others := [kind for kind in kinds if kind.kind != "f" and kind != np.uint8]:
            raise _unknown(f"{others[0]} numbers")
        return cls(255.0) if np.dtype(np.uint8) in kinds else cls(1.0, assumed=True)

    def check(self, level: float) -> None:
        if self.assumed and white_for(level) != 1:
            raise _unknown(f"values around {level:.3g}, which are no reflectance")


def check_range(given: float | None) -> None:
    if given is not None and (isinstance(given, bool) or not isinstance(given, Real) or not 0 < float(given) < np.inf):
        raise InputError(f"data_range={given!r} must be a number above zero, such as 1 or 255.")


def _unknown(held: str) -> InputError:
    return InputError(
        f"The images hold {held}, so their range is unknown. Give the value of white, such as data_range=255 "
        "for 8-bit imagery or data_range=10000 for scaled reflectance."
    )


def check_same_unit(image: float, other: float, role: str) -> None:
    """From the mean size of the values of each. NaN, for a size that is not known, passes."""
    low, high = sorted((image, other))
    if 0 < _APART * low < high and white_for(low) != white_for(high):
        remedy = " Pass harmonise=True if it is from another sensor, or" if role == "reference" else " Please"
        raise InputError(
            f"The image has values around {image:.3g} and the {role} around {other:.3g}, so their units differ."
            f"{remedy} scale one to the unit of the other."
        )
