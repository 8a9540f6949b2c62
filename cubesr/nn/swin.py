"""Residual Swin V2 blocks (Liu et al. 2022), arranged as in Swin2SR (Conde et al. 2022)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MAX_LOGIT_SCALE = math.log(100)
_MASKED = -100.0


def conv3(inputs: int, outputs: int) -> nn.Conv2d:
    """A 3 x 3 convolution that keeps the image's size."""
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _split_windows(image: Tensor, window: int) -> Tensor:
    """(batch, y, x, channel) to (batch, window, token, channel)."""
    batch, height, width, channels = image.shape
    cells = image.reshape(batch, height // window, window, width // window, window, channels)
    return cells.transpose(2, 3).reshape(batch, -1, window * window, channels)


def _join_windows(windows: Tensor, window: int, height: int, width: int) -> Tensor:
    cells = windows.reshape(len(windows), height // window, width // window, window, window, -1)
    return cells.transpose(2, 3).reshape(len(windows), height, width, -1)


def _wrap_mask(height: int, width: int, window: int, like: Tensor) -> Tensor:
    """Logits that keep apart the pixels which a cyclic shift brings in from opposite edges."""
    rows, columns = (torch.arange(n, device=like.device) >= n - window // 2 for n in (height, width))
    region = _split_windows((2 * rows[:, None] + columns)[None, :, :, None], window)[0]
    return (region != region.mT).to(like.dtype)[:, None] * _MASKED


class WindowAttention(nn.Module):
    """Scaled cosine attention with a continuous, log-spaced position bias."""

    offsets: Tensor

    def __init__(self, width: int, heads: int, window: int, bias_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.project = nn.Linear(width, width)
        self.logit_scale = nn.Parameter(torch.full((heads, 1, 1), math.log(10)))
        self.position = nn.Sequential(nn.Linear(2, bias_width), nn.ReLU(), nn.Linear(bias_width, heads, bias=False))
        cells = torch.cartesian_prod(torch.arange(window), torch.arange(window))
        offsets = (cells[:, None] - cells) * (8 / (window - 1))
        self.register_buffer("offsets", offsets.sign() * torch.log2(offsets.abs() + 1) / 3, persistent=False)

    def forward(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = (
            layer(windows).unflatten(-1, (self.heads, -1)).transpose(2, 3)
            for layer in (self.query, self.key, self.value)
        )
        scale = self.logit_scale.clamp(max=_MAX_LOGIT_SCALE).exp().to(query.dtype)
        logits = (query @ key.mT) * (scale * _inverse_length(query)) * _inverse_length(key).mT
        logits = logits + (16 * self.position(self.offsets).sigmoid() - 8).permute(2, 0, 1)
        if mask is not None:
            logits = logits + mask
        mixed: Tensor = self.project((logits.softmax(-1) @ value).transpose(2, 3).flatten(-2))
        return mixed


def _inverse_length(vectors: Tensor) -> Tensor:
    return ((vectors * vectors).sum(-1, keepdim=True) + 1e-4).rsqrt()


class SwinLayer(nn.Module):
    """Window attention and an MLP, each normalised before it joins the residual stream."""

    def __init__(self, width: int, heads: int, window: int, mlp_ratio: int, bias_width: int, shifted: bool) -> None:
        super().__init__()
        self.window = window
        self.shift = window // 2 if shifted else 0
        self.attention = WindowAttention(width, heads, window, bias_width)
        self.mlp = nn.Sequential(nn.Linear(width, mlp_ratio * width), nn.GELU(), nn.Linear(mlp_ratio * width, width))
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        # Post-norm branches have unit variance whatever their weights, and would drown the image at first.
        nn.init.constant_(self.attention_norm.weight, 0.05)
        nn.init.constant_(self.mlp_norm.weight, 0.05)

    def forward(self, image: Tensor) -> Tensor:
        """Map (batch, y, x, channel) to the same."""
        _, height, width, _ = image.shape
        mask = None
        if self.shift:
            image = image.roll((-self.shift, -self.shift), (1, 2))
            mask = _wrap_mask(height, width, self.window, image)
        windows = _split_windows(image, self.window)
        windows = windows + self.attention_norm(self.attention(windows, mask))
        windows = windows + self.mlp_norm(self.mlp(windows))
        image = _join_windows(windows, self.window, height, width)
        return image.roll((self.shift, self.shift), (1, 2)) if self.shift else image


class ResidualSwinBlock(nn.Module):
    """Swin layers, then convolutions, inside one skip connection.

    ``layers`` numbers this block's layers within the network; the odd ones shift their windows.
    With ``convs=1`` the block closes as Swin2SR's does: one 3 x 3 and one 1 x 1 convolution. With more,
    it closes with that many 3 x 3 convolutions, which buy more quality per CPU second than attention.
    """

    def __init__(
        self, *, width: int, layers: range, heads: int, window: int, mlp_ratio: int, bias_width: int, convs: int
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(SwinLayer(width, heads, window, mlp_ratio, bias_width, shifted=bool(i % 2)) for i in layers)
        )
        self.convs = nn.ModuleList(conv3(width, width) for _ in range(convs))
        self.embed = nn.Conv2d(width, width, 1) if convs == 1 else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, channel, y, x) to the same."""
        branch: Tensor = self.layers(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        for index, conv in enumerate(self.convs):
            branch = conv(F.leaky_relu(branch, 0.1, inplace=True) if index else branch)
        branch = self.embed(branch)
        return features + branch
