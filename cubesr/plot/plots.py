"""``cube.sr.plot``: the functions of this package, bound to a cube."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from matplotlib.axes import Axes

from cubesr.core.cube import as_dataset
from cubesr.plot import images, masks, slider, timeline, years
from cubesr.plot.colour import FALSE_COLOUR
from cubesr.plot.figure import Picture
from cubesr.plot.summary import is_mask
from cubesr.plot.view import Image

Options = ParamSpec("Options")
Result = TypeVar("Result")


def _method(function: Callable[Concatenate[Image, Options], Result]) -> Callable[Concatenate["Plots", Options], Result]:
    @wraps(function)
    def method(self: "Plots", /, *args: Options.args, **options: Options.kwargs) -> Result:
        return function(self._cube, *args, **options)

    return method  # type: ignore[return-value]


class Plots:
    """Pictures of a cube or a result. Call it for true colour, or use one of its methods."""

    def __init__(self, cube: Image) -> None:
        self._cube = cube

    def __call__(self, **options: Any) -> Picture | Axes:
        """:meth:`image`, or :meth:`stable` of a stable mask."""
        return self.stable(**options) if is_mask(as_dataset(self._cube)) else self.image(**options)

    def false_colour(self, **options: Any) -> Picture | Axes:
        """:meth:`image` of nir, red and green, in which plants are red."""
        return self.image(bands=FALSE_COLOUR, **options)

    image = _method(images.image)
    compare = _method(images.compare)
    slider = _method(slider.slider)
    revisits = _method(timeline.revisits)
    stable = _method(masks.stable)
    years = _method(years.years)

    def __repr__(self) -> str:
        methods = ", ".join(f".{name}()" for name in vars(Plots) if not name.startswith("_"))
        return f"<cubesr pictures: call it for true colour, or {methods}>"
