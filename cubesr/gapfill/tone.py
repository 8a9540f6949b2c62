"""Bringing a sharp image of another sensor, or in display values, to the radiometry of a coarse one."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.core.grid import Window
from cubesr.gapfill.local import Nodes, smooth

# In coarse pixels. Contrast is compared between these sizes: finer depends on the optics, coarser on the season.
_FINEST, _COARSEST = 0.7, 3.0
# The share of the misfit that bending a curve must remove, for half of the bend to be believed.
_WORTH_BENDING = 0.05
_LEAST_PIXELS = 9
Values = NDArray[np.float64]


def find_curves(coarse: Tensor, linear: Tensor, square: Tensor, shared: Tensor, nodes: Nodes) -> Tensor:
    """(power, band, y, x): the parabolas that turn a sharp image into one that the sensor would see as ``coarse``.

    ``linear`` and ``square`` are what it sees of the image and of its square. Fitted at the coarse size like this,
    a roof stays as much brighter than its street as it is. The curves are NaN far from any shared pixel.
    """
    levels = torch.stack([linear, square, coarse])
    contrast = smooth(levels, _FINEST, shared) - smooth(levels, _COARSEST, shared)
    terms, used = torch.cat([levels, contrast]).transpose(0, 1).double().numpy(), shared.numpy() > 0

    def judge(window: Window) -> tuple[Values, Values] | None:
        if used[window].sum() < _LEAST_PIXELS:
            return None
        fits = np.array([_fit(*band[:, *window][:, used[window]]) for band in terms]).T
        return fits[:3], fits[3]

    curves = nodes.field(judge, np.zeros((3, len(coarse))))
    return torch.where(curves.abs().amax((0, 1)) > 0, curves, torch.nan)


def _fit(linear: Values, square: Values, level: Values, first: Values, second: Values, wanted: Values) -> Values:
    """One band's three coefficients and their weight, from its levels and then its contrasts."""
    middle, tiny = linear.mean(), 1e-30
    second = second - 2 * middle * first
    kept = np.ones(len(wanted))
    for _ in range(3):  # without the pixels where the ground changed
        power = (kept * first) @ first + tiny
        slope, overlap = (kept * first) @ wanted / power, (kept * first) @ second / power
        misfit, curving = wanted - slope * first, second - overlap * first
        along, spread = (kept * curving) @ misfit, (kept * curving) @ curving + tiny
        removed = along**2 / spread / ((kept * misfit) @ misfit + tiny)
        bend = along / spread * removed / (removed + _WORTH_BENDING)
        misfit = np.abs(misfit - bend * curving)
        kept = 1.0 * (misfit <= 4 * np.median(misfit))
    slope -= bend * overlap
    explained, total = kept @ (slope * first + bend * second) ** 2, kept @ wanted**2 + tiny
    alike = min(explained / total, 1) if slope > 0 else 0
    # Least squares shrinks contrast by as much as the images disagree. Where they are unrelated, as over water, only
    # their brightness tells.
    belief = min(alike / 0.3, 1)
    gain = belief * np.sqrt(total / (explained + tiny))
    slope, bend = gain * slope + (1 - belief) * abs(level.mean()) / (np.sqrt(square.mean()) + tiny), gain * bend
    slope -= 2 * bend * middle
    offset = np.median(level - slope * linear - bend * square)
    return np.array([offset, slope, bend, total * (alike + 1e-3) + 1e-12])


def shading(difference: Tensor, shared: Tensor, sigma: float) -> Tensor:
    """The broad part of a difference (band, y, x), without the pixels where the ground changed."""
    broad = smooth(difference, 2 * sigma, shared)
    for _ in range(2):
        misfit = (difference - broad).abs().mean(0)
        usual = smooth(misfit.sqrt(), 2 * sigma, shared).square() + 1e-9
        broad = smooth(difference, sigma, shared / (1 + (misfit / (3 * usual)) ** 4))
    return broad


def curved(sharp: Tensor, curves: Tensor) -> Tensor:
    """(band, Y, X) through each coarse pixel's curve, which stays level past its turn."""
    offset, slope, bend = curves.repeat_interleave(sharp.shape[2] // curves.shape[3], 3)[:, :, :, None]
    turn = -slope / (2 * bend)
    values = sharp.unflatten(1, (curves.shape[2], -1))
    values = values.clamp(torch.where(bend > 0, turn, -torch.inf), torch.where(bend < 0, turn, torch.inf))
    return torch.addcmul(offset, torch.addcmul(slope, bend, values), values).flatten(1, 2)
