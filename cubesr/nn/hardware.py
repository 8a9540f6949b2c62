"""Fitting a network to its device: precision, CUDA streams and fast convolutions. All private calls of torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.errors import InputError

# With fewer channels, the extra passes over memory cost more than the multiplications save.
_MIN_WINOGRAD_CHANNELS = 256


def find_best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def parse_device(name: str | None) -> torch.device:
    """The best device if there is no name."""
    try:
        device = torch.device(name) if name else find_best_device()
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={name!r} cannot be used here ({error}). Leave it out to choose by itself.") from None
    return device


def choose_dtype(device: torch.device) -> torch.dtype:
    """The narrowest float that the device computes natively. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "mps":
        return torch.float16
    # The public torch.cpu.get_capabilities is newer than the oldest torch that cubesr supports.
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    # These two follow ATEN_CPU_CAPABILITY and ONEDNN_MAX_CPU_ISA.
    return torch.bfloat16 if native and torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32


def choose_inference_dtype(device: torch.device) -> torch.dtype:
    """As ``choose_dtype``, but int8 on a CPU for which oneDNN has fast kernels."""
    fast = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return torch.int8 if fast and torch.backends.mkldnn.is_available() else choose_dtype(device)


@contextmanager
def allow_stream_mismatch(device: torch.device) -> Iterator[None]:
    """A CUDA graph is recorded on another stream than it is replayed on. Autograd handles that, but warns of it."""
    if device.type != "cuda":
        yield
        return
    # Only the setter is public.
    warned = torch._C._warn_on_accumulate_grad_stream_mismatch()  # type: ignore[attr-defined]
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    try:
        yield
    finally:
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(warned)


class RowWinograd(nn.Module):
    """A 3 x 3 convolution for inference, by Winograd's F(2, 3): two rows take four 1 x 3 convolutions, not six."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        top, middle, bottom = conv.weight.detach().split(1, 2)
        self.kernels = nn.ParameterList([top, (top + middle + bottom) / 2, (top - middle + bottom) / 2, bottom])
        self.bias = conv.bias

    def forward(self, images: Tensor) -> Tensor:
        height = images.shape[2]
        shape = len(images), len(self.kernels[0]), height + height % 2, images.shape[3]
        output = torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=torch.channels_last)
        # A band of rows at a time, so that what lies between the steps stays in the cache.
        step = 2 * max(2048 // images.shape[3], 1)
        for image, result in zip(images.split(1), output.split(1), strict=True):
            for top in range(0, height, step):
                bottom = min(top + step, shape[2])
                rows = image[:, :, max(top - 1, 0) : bottom + 1]
                if top == 0 or bottom >= height:
                    rows = F.pad(rows, (0, 0, int(top == 0), max(bottom + 1 - height, 0)))
                self._band(rows, result[:, :, top:bottom])
        return output[:, :, :height]

    def _band(self, rows: Tensor, output: Tensor) -> None:
        a, b, c, d = (rows[:, :, first : rows.shape[2] - 3 + first : 2] for first in range(4))
        both = F.conv2d(b + c, self.kernels[1], self.bias, padding=(0, 1))
        between = F.conv2d(c - b, self.kernels[2], padding=(0, 1))
        torch.add(F.conv2d(a - c, self.kernels[0], padding=(0, 1)).add_(both), between, out=output[:, :, ::2])
        torch.sub(F.conv2d(d - b, self.kernels[3], padding=(0, 1)).add_(both), between, out=output[:, :, 1::2])


def use_winograd(network: nn.Module) -> None:
    """Replace the wide convolutions of a float32 network, in place."""
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if (
                type(layer) is nn.Conv2d
                and layer.kernel_size == (3, 3)
                and (*layer.stride, *layer.padding, *layer.dilation, layer.groups) == (1,) * 7
                and min(layer.weight.shape[:2]) >= _MIN_WINOGRAD_CHANNELS
            ):
                setattr(parent, name, RowWinograd(layer))
