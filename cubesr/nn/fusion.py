"""Recursive pairwise fusion of revisits, after HighRes-net (Deudon et al. 2020)."""

import torch
from torch import Tensor, nn

from cubesr.nn.network import conv3


def two_convolutions(width: int) -> nn.Sequential:
    """The branch of HighRes-net's residual block."""
    return nn.Sequential(conv3(width, width), nn.PReLU(), conv3(width, width), nn.PReLU())


class RecursiveFusion(nn.Module):
    """Halve the number of views with one shared block until a single one is left.

    Any number of views works: the middle one of an odd number waits for the next round.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        pair = 2 * width
        self.update = two_convolutions(pair)
        self.merge = nn.Sequential(conv3(pair, width), nn.PReLU())

    def forward(self, features: Tensor, count: int) -> Tensor:
        """Map (``count`` views x batch, channel, y, x), best view first, to (batch, channel, y, x)."""
        views = features.permute(0, 2, 3, 1).unflatten(0, (count, -1))
        while len(views) > 1:
            half = len(views) // 2
            better, middle, worse = views[:half], views[half:-half], views[-half:]
            pairs = torch.cat([better, worse], -1).flatten(0, 1).permute(0, 3, 1, 2)
            merged = self.merge(pairs + self.update(pairs)).permute(0, 2, 3, 1)
            views = better + merged.unflatten(0, (half, -1))
            if len(middle):
                views = torch.cat([views, middle])
        return views[0].permute(0, 3, 1, 2)
