"""The cross-year paper's samples: coarse images made from an archive, and masked pairs between its dates."""

from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.images import scene_limits
from cubesr.core.cube import as_dataset, naming_remedy
from cubesr.core.grid import Grid, Window, scale_window
from cubesr.core.times import merge_same_day
from cubesr.core.values import masked, white_for
from cubesr.errors import InputError
from cubesr.gapfill.similarity import Test
from cubesr.gapfill.stable import stable_mask
from cubesr.sensors import BANDS
from cubesr.training.harmonise import Image, coarsen
from cubesr.training.settings import Settings
from cubesr.training.sources import Cutter, Pairs, Step, Tile

LEAST_STABLE_SHARE = 0.1
_SPREAD_PX = 2


def downsampled(archive: xr.Dataset | xr.DataArray, scale: int, stretch: bool) -> tuple[xr.Dataset, xr.Dataset]:
    """A coarse cube made from an archive, and the archive in its units.

    Each date is stretched from its minimum to its maximum if asked, or if the values are not reflectance.
    Pixels of 10 m are blurred as Sentinel-2's are, and others are plain means.
    """
    sharp = as_dataset(archive)
    if not (bands := [band for band in BANDS if band in sharp]):
        raise InputError(f"The archive has none of the bands {list(BANDS)}. {naming_remedy(sharp)}")
    sharp = merge_same_day(masked(sharp[bands], bands))
    sharp = sharp if "time" in sharp.dims else sharp.expand_dims("time")
    height, width = (size - size % scale for size in Grid.of(sharp).shape)
    sharp = sharp.isel(y=slice(height), x=slice(width)).transpose("time", "y", "x")
    low, high = (xr.DataArray(limit, dims="time") for limit in scene_limits(sharp).compute().T)
    if stretch or white_for(float(high.max())) != 1:
        sharp = (sharp - low) / (high - low).where(high > low, 1)
    sharp = sharp.astype(np.float32).chunk(time=1, y=128 * scale, x=128 * scale)
    grid = Grid.of(sharp).coarser(scale)

    def coarse(band: da.Array) -> Any:
        if not grid.is_sentinel2:
            return da.coarsen(np.mean, band, {1: scale, 2: scale})
        depth = {0: 0, 1: _SPREAD_PX * scale, 2: _SPREAD_PX * scale}
        wide = da.overlap.overlap(band, depth, "reflect")
        chunks = [wide.chunks[0], *([size // scale for size in axis] for axis in wide.chunks[1:])]
        seen = wide.map_blocks(coarsen, scale, chunks=tuple(map(tuple, chunks)), meta=band._meta)
        return da.overlap.trim_internal(seen, {0: 0, 1: _SPREAD_PX, 2: _SPREAD_PX}, "reflect")

    cube = xr.Dataset({name: (band.dims, coarse(band.data)) for name, band in sharp.items()}, {"time": sharp["time"]})
    return grid.label(cube), sharp


class MaskedPairs(Pairs):
    """Also each date's revisits beside every other date's sharp image, where the two sharp images agree."""

    def __init__(self, cube: xr.Dataset | xr.DataArray, archive: xr.Dataset | xr.DataArray, settings: Settings) -> None:
        super().__init__(cube, archive, settings)
        self.shares: dict[tuple[int, int], float] = {}

    def check(self) -> None:
        super().check()
        if self.dates - len(self.held_out) < 2:
            raise InputError("masked_pairs=True needs sharp images of two dates or more, beside any year held out.")

    def steps(self) -> list[Step]:
        used = [step for step in range(self.dates) if step not in self.held_out]
        dates = self.archive[list(self.bands)].isel(time=used).assign_coords(time=used)
        self._stretches = dict(zip(used, scene_limits(dates).compute(), strict=True))
        pairs = stable_mask(dates, align=self.settings.align)["stable_share"].compute()
        self.shares = {(int(pair["first"]), int(pair["second"])): float(pair) for pair in pairs}
        stable = [pair for pair, share in self.shares.items() if share > LEAST_STABLE_SHARE]
        return [*super().steps(), *(Step(*way) for pair in stable for way in (pair, pair[::-1]))]

    def report(self) -> dict[str, Any]:
        days = np.datetime_as_string(self.archive["time"].values, "D")
        return {"stable_shares": {f"{days[a]}/{days[b]}": round(share, 4) for (a, b), share in self.shares.items()}}

    def read(self, step: Step, window: Window) -> Cutter:
        cut = super().read(step, window)
        if step.coarse == step.sharp:
            return cut
        own = self.sharp(step.coarse, window)
        return lambda part: self._masked(cut(part), own[:, *scale_window(part, self.scale)], step)

    def _masked(self, tile: Tile | str, own: Image, step: Step) -> Tile | str:
        if isinstance(tile, str) or tile.placed is None:
            return tile
        if (placed := self.placed(own, tile.arrays["frames"][0])) is None:
            return "no match between the images"
        first, second = (
            (image - self._stretches[date][0]) / (np.ptp(self._stretches[date]) or 1)
            for image, date in [(placed[0], step.coarse), (tile.placed, step.sharp)]
        )
        stable, _ = Test(8, 4, 0.5, align=False).stable(first, second)
        share: NDArray[Any] = stable.reshape(len(tile.known), self.scale, -1, self.scale).mean((1, 3))
        frames, truth = tile.arrays["frames"], tile.arrays["truth"]
        if self.settings.blank_unstable:
            arrays = {"frames": frames * (share >= 0.5), "truth": truth * stable}
        else:
            arrays = {"frames": frames, "truth": np.where(stable, truth, np.nan)}
        return tile._replace(known=share * tile.known, arrays=arrays, needed=LEAST_STABLE_SHARE)
