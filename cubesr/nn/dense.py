"""The residual dense block, which RDN and ESRGAN share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn.network import conv3


class DenseBlock(nn.Module):
    """The defaults are RDN's. ESRGAN has leaky activations, a wider last kernel and a damped branch."""

    def __init__(
        self, width: int, growth: int, layers: int, *, slope: float = 0, fuse_px: int = 1, branch_weight: float = 1
    ) -> None:
        super().__init__()
        self.slope, self.branch_weight = slope, branch_weight
        self.grow = nn.ModuleList(conv3(width + layer * growth, growth) for layer in range(layers))
        self.fuse = nn.Conv2d(width + layers * growth, width, fuse_px, padding=fuse_px // 2)

    def forward(self, features: Tensor) -> Tensor:
        grown = features
        for conv in self.grow:
            grown = torch.cat([grown, F.leaky_relu(conv(grown), self.slope, inplace=True)], 1)
        return features.add(self.fuse(grown), alpha=self.branch_weight)
