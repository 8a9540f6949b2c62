"""Which device to run on, and in which precision."""

import torch

from cubesr.errors import InputError


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def parse_device(name: str | None) -> torch.device:
    """The best device if there is no name."""
    try:
        device = torch.device(name) if name else best_device()
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={name!r} cannot be used here ({error}). Leave it out to choose by itself.") from None
    return device


def fast_dtype(device: torch.device) -> torch.dtype:
    """The narrowest float that the device computes natively. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "mps":
        return torch.float16
    # The public torch.cpu.get_capabilities is newer than the oldest torch that cubesr supports.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
