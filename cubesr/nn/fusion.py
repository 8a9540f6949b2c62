"""Recursive pairwise fusion of revisits, after HighRes-net (Deudon et al. 2020)."""

import torch
from torch import Tensor, nn

from cubesr.nn.swin import conv3


class RecursiveFusion(nn.Module):
    """Halve the number of views with one shared block until a single one is left.

    Any number of views works: the middle one of an odd number waits for the next round.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        pair = 2 * width
        self.update = nn.Sequential(conv3(pair, pair), nn.PReLU(), conv3(pair, pair), nn.PReLU())
        self.merge = nn.Sequential(conv3(pair, width), nn.PReLU())

    def forward(self, views: Tensor) -> Tensor:
        """Map (view, batch, y, x, channel), best view first, to (batch, y, x, channel)."""
        while len(views) > 1:
            half = len(views) // 2
            better, middle, worse = views[:half], views[half:-half], views[-half:]
            pairs = torch.cat([better, worse], -1).flatten(0, 1).permute(0, 3, 1, 2)
            merged = self.merge(pairs + self.update(pairs)).permute(0, 2, 3, 1)
            views = better + merged.unflatten(0, (half, -1))
            if len(middle):
                views = torch.cat([views, middle])
        return views[0]
