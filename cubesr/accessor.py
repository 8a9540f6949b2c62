"""The ``.sr`` accessor. Each method is the function of the same name in ``cubesr``, bound to the cube."""

from __future__ import annotations

from types import MethodType
from typing import TYPE_CHECKING, Any

import xarray as xr

import cubesr

if TYPE_CHECKING:
    from cubesr.plot.plots import Plots


class _Method:
    """A function of ``cubesr`` as a method, with its signature and docstring. It is imported on first use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, accessor: SuperResolution | None, owner: type) -> Any:
        function = getattr(cubesr, self._name)
        return function if accessor is None else MethodType(function, accessor._cube)


@xr.register_dataset_accessor("sr")
@xr.register_dataarray_accessor("sr")
class SuperResolution:
    """Select revisits, upscale, fill years, score, draw, and write the result."""

    to_reflectance = _Method()
    cloud_mask = _Method()
    select_revisits = _Method()
    upscale = _Method()
    dry_run = _Method()
    stable_mask = _Method()
    fill_gaps = _Method()
    evaluate = _Method()
    clip = _Method()
    reproject = _Method()
    to_zarr = _Method()
    to_cog = _Method()

    def __init__(self, cube: xr.Dataset | xr.DataArray) -> None:
        self._cube = cube

    def __repr__(self) -> str:
        from cubesr.plot.summary import summarise

        return summarise(self._cube)

    @property
    def plot(self) -> Plots:
        """Call it for true colour, or use its methods. See :class:`cubesr.plot.plots.Plots`."""
        from cubesr.plot.plots import Plots

        return Plots(self._cube)
