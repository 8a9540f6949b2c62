"""Residual Swin V2 blocks (Liu et al. 2022), arranged as in Swin2SR (Conde et al. 2022)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.nn.network import conv3

_MAX_LOGIT_SCALE = math.log(100)
_MASKED = -1000.0
_CACHED_VALUES = 2**18


def _window_order(height: int, width: int, window: int, shift: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The flat index of each pixel as (window, token), and which side of the cyclic shift it is from."""
    y, x = (torch.arange(shift, size + shift, device=device).view(-1, window) for size in (height, width))
    y, x = y[:, None, :, None], x[None, :, None, :]
    order, region = y % height * width + x % width, 2 * (y >= height) + (x >= width)
    return order.view(-1, window**2), region.view(-1, window**2)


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
        steps = torch.arange(window, device="cpu")  # arithmetic on the meta device imports for a second
        cells = torch.cartesian_prod(steps, steps)
        offsets = (cells[:, None] - cells) * (8 / (window - 1))
        self.register_buffer("offsets", offsets.sign() * torch.log2(offsets.abs() + 1) / 3, persistent=False)

    def position_bias(self) -> Tensor:
        """(head, token, token), centred on zero, which softmax ignores and 16-bit floats like."""
        return (16 * self.position(self.offsets).sigmoid() - 8).permute(2, 0, 1).contiguous()

    def forward(self, windows: Tensor, bias: Tensor) -> Tensor:
        """Map (batch, window, token, channel) to the same."""
        query, key, value = (
            layer(windows).unflatten(-1, (self.heads, -1)).transpose(2, 3)
            for layer in (self.query, self.key, self.value)
        )
        scale = self.logit_scale.clamp(max=_MAX_LOGIT_SCALE).exp().to(query.dtype)
        # On a CPU these products are a fifth faster than the fused kernel.
        logits = (query @ key.mT) * (scale * _inverse_length(query)) * _inverse_length(key).mT
        values = (logits + bias).softmax(-1) @ value
        mixed: Tensor = self.project(values.transpose(2, 3).flatten(-2))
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
        batch, height, width, channels = image.shape
        order, region = _window_order(height, width, self.window, self.shift, image.device)
        tokens = image.reshape(batch, -1, channels)
        output = tokens.new_empty(batch * height * width, channels)
        starts = torch.arange(batch, device=image.device)[:, None] * (height * width)
        bias = self.attention.position_bias()
        # Windows are independent, and a CPU is twice as fast on as many as fit its cache.
        in_cache = image.is_cpu and not torch.is_grad_enabled()
        step = max(_CACHED_VALUES // (batch * channels * self.window**2), 1) if in_cache else len(order)
        for pixels, sides in zip(order.split(step), region.split(step), strict=True):
            windows = tokens.index_select(1, pixels.flatten()).unflatten(1, pixels.shape)
            wraps = self.shift and (not in_cache or sides.any())  # only the last row and column of windows do
            mask = (
                bias + (sides[:, None, :, None] != sides[:, None, None, :]).to(bias.dtype) * _MASKED if wraps else bias
            )
            windows = self.attention_norm(self.attention(windows, mask)).add_(windows)
            windows = self.mlp_norm(self.mlp(windows)).add_(windows)
            output.index_copy_(0, (pixels.flatten() + starts).flatten(), windows.flatten(0, 2).to(output.dtype))
        return output.view(image.shape)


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
        return self.embed(branch).add_(features)
