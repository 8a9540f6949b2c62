"""One loaded network a process, fed batches that fit its device."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.errors import ModelError
from cubesr.models import Model
from cubesr.nn.hardware import choose_inference_dtype
from cubesr.resources import call_on, choose_device

TileReader = Callable[[], NDArray[np.float32] | Tensor]  # gives (revisit, band, y, x) reflectance, on any device
# Takes a tile's number and its layers, on the device, and gives the layers to copy to the host.
Finish = Callable[[int, list[Tensor]], list[Tensor]]
Cells = list[NDArray[np.float32]]  # for each output, (y, sub-row, x, sub-column)
_Run = Callable[[Tensor], list[list[Tensor]]]
# A CPU is fastest on what fits its cache; an accelerator wants more at once.
_ACCELERATOR_BATCH = 4
_LOADING = threading.Lock()


class Runner:
    def __init__(self, model: Model, device: torch.device, precision: str) -> None:
        self.model, self.device = model, device
        self.batch = 1 if device.type == "cpu" else _ACCELERATOR_BATCH
        call_on(device, self._load, precision)

    def _load(self, precision: str) -> None:
        dtype = choose_inference_dtype(self.device) if precision == "auto" else torch.float32
        self.network = self.model.load_on(self.device, dtype)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            self._streams = cycle([torch.cuda.Stream(self.device) for _ in range(2)])

    def map(self, tiles: Sequence[TileReader], with_error: bool, finish: Finish | None = None) -> Iterator[Cells]:
        """Run tiles of one size, in order.

        On CUDA, batches alternate between two streams, and each starts before the last one's result is handed over.
        So cutting, copying both ways and pasting go on while the GPU computes.
        """
        done = 0
        waiting: list[tuple[list[list[Tensor]], Any]] = []
        while done < len(tiles) or waiting:
            if done < len(tiles):
                group = tiles[done : done + self.batch]
                try:
                    run = partial(self._run, with_error=with_error, finish=finish, first=done)
                    waiting.append(self._start(group, run))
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
                results, copied = waiting.pop(0)
                if copied is not None:
                    copied.synchronize()
                yield from ([layer.numpy() for layer in layers] for layers in results)

    def _start(self, tiles: Sequence[TileReader], run: _Run) -> tuple[list[list[Tensor]], Any]:
        """Each tile's layers on the host, and on CUDA the event after which they are filled."""
        inputs = [torch.as_tensor(tile()) for tile in tiles]
        frames = inputs[0][None] if len(inputs) == 1 else torch.stack(inputs)
        if self.device.type == "cuda":
            return call_on(self.device, self._launch_on_stream, frames if frames.is_cuda else frames.pin_memory(), run)
        return call_on(self.device, self._run_to_host, frames, run), None

    def _run_to_host(self, frames: Tensor, run: _Run) -> list[list[Tensor]]:
        return [[layer.cpu() for layer in layers] for layers in run(frames.to(self.device))]

    @torch.inference_mode()
    def _launch_on_stream(self, frames: Tensor, run: _Run) -> tuple[list[list[Tensor]], Any]:
        stream = next(self._streams)
        if frames.is_cuda:  # they were selected and cut on the default stream
            stream.wait_stream(torch.cuda.default_stream(frames.device))
            frames.record_stream(stream)
        # cuDNN rounds float32 to 10 bits unless told not to.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.cuda.stream(stream):
            results = run(frames.to(self.device, non_blocking=True))
            copies = [[layer.contiguous().to("cpu", non_blocking=True) for layer in layers] for layers in results]
            return copies, stream.record_event()

    @torch.inference_mode()
    def _run(self, frames: Tensor, with_error: bool, finish: Finish | None, first: int) -> list[list[Tensor]]:
        factor = self.model.spec.reflectance_scale
        layers = self.model.run(self.network, frames if factor == 1 else frames * factor, with_error)
        results = map(list, zip(*(layer if factor == 1 else layer / factor for layer in layers), strict=True))
        return [result if finish is None else finish(number, result) for number, result in enumerate(results, first)]


_cached = lru_cache(maxsize=4)(Runner)


def get_runner(model: Model, device: str | None, precision: str) -> Runner:
    with _LOADING:
        return _cached(model, choose_device(device), precision)
