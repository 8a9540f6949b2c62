"""The ``.sr`` accessor. Each method is one call to the function of the same name in ``cubesr``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import xarray as xr

if TYPE_CHECKING:
    import os
    from collections.abc import Iterable, Mapping, Sequence

    from zarr.abc.store import Store

    from cubesr.cube.area import Area
    from cubesr.cube.dates import Date
    from cubesr.inference.dry_run import Estimate
    from cubesr.models.registry import ModelLike
    from cubesr.plot.plots import Plots

Cube = TypeVar("Cube", xr.Dataset, xr.DataArray)


@xr.register_dataset_accessor("sr")
@xr.register_dataarray_accessor("sr")
class SuperResolution(Generic[Cube]):
    """Select revisits, upscale, fill years, score, draw, and write the result."""

    def __init__(self, cube: Cube) -> None:
        self._cube: Cube = cube

    def __repr__(self) -> str:
        from cubesr.plot.summary import summarise

        return summarise(self._cube)

    @property
    def plot(self) -> Plots:
        """Call it for true colour, or use its methods. See :class:`cubesr.plot.plots.Plots`."""
        from cubesr.plot.plots import Plots

        return Plots(self._cube)

    def to_reflectance(
        self,
        *,
        scale: float | None = None,
        offset: float | Sequence[float] | xr.DataArray | None = None,
        items: Any = None,
        has_offset: bool | Mapping[str, bool] | None = None,
    ) -> Cube:
        """Stored numbers as reflectance, lazily. See :func:`cubesr.to_reflectance`."""
        from cubesr.cube.reflectance import to_reflectance

        return to_reflectance(self._cube, scale=scale, offset=offset, items=items, has_offset=has_offset)

    def select_revisits(self, n: int = 8, *, target: Date | None = None) -> Cube:
        """The ``n`` best revisits of each tile, registered and imputed. See :func:`cubesr.select_revisits`."""
        from cubesr.revisits.select import select_revisits

        return select_revisits(self._cube, n, target=target)

    def upscale(
        self,
        model: ModelLike = "sen4x",
        *,
        target: Date | Sequence[Date] | None = None,
        revisits: int | None = None,
        area: Area = None,
        geometry: Date | Literal["auto", "own"] = "auto",
        uncertainty: bool = False,
        scale: int | None = None,
        device: str | None = None,
        precision: Literal["auto", "float32"] = "auto",
        resources: Mapping[str, float] | None = None,
        check_resolution: bool = True,
    ) -> Cube:
        """The target date on a finer grid, lazily. See :func:`cubesr.upscale`."""
        from cubesr.inference.upscale import upscale

        return upscale(
            self._cube,
            model,
            target=target,
            revisits=revisits,
            area=area,
            geometry=geometry,
            uncertainty=uncertainty,
            scale=scale,
            device=device,
            precision=precision,
            resources=resources,
            check_resolution=check_resolution,
        )

    def stable_mask(
        self, *, window: int = 8, stride: int = 4, threshold: float | Literal["adaptive"] = 0.5, align: bool = False
    ) -> xr.DataArray:
        """Where each pair of dates shows the same structure, lazily. See :func:`cubesr.stable_mask`."""
        from cubesr.crossyear.stable import stable_mask

        return stable_mask(self._cube, window=window, stride=stride, threshold=threshold, align=align)

    def fill_gaps(
        self,
        archive: xr.Dataset | xr.DataArray,
        *,
        model: ModelLike | None = "auto",
        years: Sequence[int] | int | None = None,
        day: str | None = None,
        geometry: Literal["cube", "archive"] = "cube",
        white: float | None = None,
        device: str | None = None,
        check_resolution: bool = True,
    ) -> Cube:
        """One sharp image a year, lazily. See :func:`cubesr.fill_gaps`."""
        from cubesr.crossyear.fill import fill_gaps

        return fill_gaps(
            self._cube,
            archive,
            model=model,
            years=years,
            day=day,
            geometry=geometry,
            white=white,
            device=device,
            check_resolution=check_resolution,
        )

    def evaluate(
        self,
        reference: xr.Dataset | xr.DataArray | None = None,
        *,
        data_range: float | None = None,
        cube: xr.Dataset | xr.DataArray | None = None,
        target: Date | Sequence[Date] | None = None,
        metrics: str | Iterable[str] | None = None,
        align: bool = False,
        harmonise: bool = False,
    ) -> xr.Dataset:
        """Scores against a true image or the coarse input, lazily. See :func:`cubesr.evaluate`."""
        from cubesr.evaluation.scores import evaluate

        return evaluate(
            self._cube,
            reference,
            data_range=data_range,
            cube=cube,
            target=target,
            metrics=metrics,
            align=align,
            harmonise=harmonise,
        )

    def dry_run(self, model: ModelLike = "sen4x", **options: Any) -> Estimate:
        """What ``upscale`` with these options would read, write and take. See :func:`cubesr.dry_run`."""
        from cubesr.inference.dry_run import dry_run

        return dry_run(self._cube, model, **options)

    def to_zarr(
        self,
        store: str | os.PathLike[str] | Store,
        *,
        overwrite: bool = False,
        append: bool = False,
        pack: bool = False,
        overviews: bool = False,
        progress: bool = True,
        zarr_format: Literal[2, 3] = 2,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Compute into a Zarr store that keeps its CRS, or go on doing so. See :func:`cubesr.to_zarr`."""
        from cubesr.store.zarr import to_zarr

        to_zarr(
            self._cube,
            store,
            overwrite=overwrite,
            append=append,
            pack=pack,
            overviews=overviews,
            progress=progress,
            zarr_format=zarr_format,
            storage_options=storage_options,
        )

    def to_cog(self, path: str | os.PathLike[str], *, overwrite: bool = False, progress: bool = True) -> None:
        """Compute one date into a Cloud Optimized GeoTIFF. See :func:`cubesr.to_cog`."""
        from cubesr.store.cog import to_cog

        to_cog(self._cube, path, overwrite=overwrite, progress=progress)
