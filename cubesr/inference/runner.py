"""One loaded network a process, fed batches that fit its device."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.errors import ModelError
from cubesr.inference.resources import call_on, choose_device
from cubesr.models import Model
from cubesr.nn.hardware import choose_dtype

TileReader = Callable[[], NDArray[np.float32]]  # gives (revisit, band, y, x) reflectance
Cells = list[NDArray[np.float32]]  # for each output, (y, sub-row, x, sub-column)
# A CPU is fastest on what fits its cache; an accelerator wants more at once.
_ACCELERATOR_BATCH = 4
_LOADING = threading.Lock()


class Runner:
    def __init__(self, model: Model, device: torch.device, precision: str) -> None:
        self.model, self.device = model, device
        self.batch = 1 if device.type == "cpu" else _ACCELERATOR_BATCH
        call_on(device, self._load, precision)

    def _load(self, precision: str) -> None:
        dtype = choose_dtype(self.device) if precision == "auto" else torch.float32
        self.network = self.model.load_on(self.device, dtype)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            self._streams = cycle([torch.cuda.Stream(self.device) for _ in range(2)])

    def map(self, tiles: Sequence[TileReader], with_error: bool) -> Iterator[Cells]:
        """Run tiles of one size, in order.

        On CUDA, batches alternate between two streams, and each starts before the last one's result is handed over.
        So cutting, copying both ways and pasting go on while the GPU computes.
        """
        done = 0
        waiting: list[tuple[list[Tensor], Any]] = []
        while done < len(tiles) or waiting:
            if done < len(tiles):
                group = tiles[done : done + self.batch]
                try:
                    waiting.append(self._start(group, with_error))
                    done += len(group)
                except torch.OutOfMemoryError:
                    if len(group) == 1 and not waiting:
                        raise ModelError(
                            f"One tile of {self.model.name} does not fit in the memory of {self.device}. Free the "
                            "device, give each worker one thread, or use fewer revisits or a smaller model."
                        ) from None
                    self.batch = max(len(group) // 2, 1)
                else:
                    if len(waiting) == 1 and self.device.type == "cuda":
                        continue
            if waiting:
                layers, copied = waiting.pop(0)
                if copied is not None:
                    copied.synchronize()
                yield from map(list, zip(*(layer.numpy() for layer in layers), strict=True))

    def _start(self, tiles: Sequence[TileReader], with_error: bool) -> tuple[list[Tensor], Any]:
        """The layers on the host, and on CUDA the event after which they are filled."""
        frames = torch.from_numpy(tiles[0]()[None] if len(tiles) == 1 else np.stack([tile() for tile in tiles]))
        if self.device.type == "cuda":
            return call_on(self.device, self._launch_on_stream, frames.pin_memory(), with_error)
        return call_on(self.device, self._run_to_host, frames, with_error), None

    def _run_to_host(self, frames: Tensor, with_error: bool) -> list[Tensor]:
        return [layer.cpu() for layer in self._run(frames.to(self.device), with_error)]

    @torch.inference_mode()
    def _launch_on_stream(self, frames: Tensor, with_error: bool) -> tuple[list[Tensor], Any]:
        stream = next(self._streams)
        # cuDNN rounds float32 to 10 bits unless told not to.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.cuda.stream(stream):
            layers = self._run(frames.to(self.device, non_blocking=True), with_error)
            return [layer.contiguous().to("cpu", non_blocking=True) for layer in layers], stream.record_event()

    @torch.inference_mode()
    def _run(self, frames: Tensor, with_error: bool) -> list[Tensor]:
        factor = self.model.spec.reflectance_scale
        layers = self.model.run(self.network, frames if factor == 1 else frames * factor, with_error)
        return layers if factor == 1 else [layer / factor for layer in layers]


_cached = lru_cache(maxsize=4)(Runner)


def get_runner(model: Model, device: str | None, precision: str) -> Runner:
    with _LOADING:
        return _cached(model, choose_device(device), precision)
