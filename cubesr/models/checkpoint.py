"""The checkpoint format: safetensors, with a JSON spec and a checksum in the header. Nothing is ever unpickled."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from cubesr.errors import ModelError, OutputExistsError
from cubesr.models.architectures import build_network, get_family
from cubesr.models.protocol import ModelSpec
from cubesr.sensors import RGBN

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from cubesr.nn.network import Network

FORMAT_VERSION = 3
SHIPPED = Path(__file__).parent / "weights"
_SPEC_KEY, _CHECKSUM_KEY, _FOOTPRINT_KEY = "cubesr", "cubesr_sha256", "cubesr_footprint"
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
_MAX_HEADER_BYTES = 2**20
# Settings that cost memory or time but no weights, so that the size of the file does not bound them.
_LIMITS = {
    "scale": 32,
    "revisits": 64,
    "halo": 512,
    "size_multiple": 256,
    "window": 16,
    "recursions": 256,
    "extra_projections": 64,
}
_DISK_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Checkpoint:
    """Trained weights. Every worker has the shipped ones; any others are held here, and travel with the graph."""

    name: str
    sha256: str
    spec: ModelSpec = field(compare=False)
    content: bytes | None = field(default=None, compare=False, repr=False)
    patch_px = None

    def __dask_tokenize__(self) -> object:
        return self.sha256

    def load(self) -> Network:
        import torch
        from safetensors.torch import load as load_tensors

        content = self.content or (SHIPPED / f"{self.name}.safetensors").read_bytes()
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise ModelError(
                f"The weights of {self.name!r} differ from those that upscale was called with. "
                "Give every worker the same cubesr version."
            )
        tensors = load_tensors(content)
        if self.content:
            with torch.device("meta"):  # allocates nothing, however wide the header says that the network is
                expected = build_network(self.spec.architecture, self.spec.config).state_dict()
            if expected.keys() != tensors.keys() or any(expected[key].shape != tensors[key].shape for key in tensors):
                raise _make_damage_error(
                    self.name, "its tensors are not those of the network that its header describes"
                )
        network = build_network(self.spec.architecture, self.spec.config)
        network.load_state_dict(tensors)
        network.footprint = self.spec.footprint  # for the checkpoints that are made of it
        return network.eval()

    def load_on(self, device: torch.device, dtype: torch.dtype) -> Network:
        import torch

        from cubesr.nn.hardware import choose_dtype, use_winograd
        from cubesr.nn.quantise import is_calibrated, use_int8

        network = self.load()
        if dtype == torch.int8 and is_calibrated(network):
            use_int8(network)
            return network
        dtype = choose_dtype(device) if dtype == torch.int8 else dtype
        if device.type == "cpu":  # cuDNN has its own
            use_winograd(network)
        return network.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def run(self, network: Network, frames: Tensor, with_error: bool) -> list[Tensor]:
        return network.cells(frames, with_error=with_error)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read and check a checkpoint, without importing torch."""
    try:
        with path.open("rb") as file:
            if (length := int.from_bytes(file.read(_LENGTH_BYTES), "little")) > _MAX_HEADER_BYTES:
                raise ValueError("oversized header")
            metadata = json.loads(file.read(length))["__metadata__"]
            header = json.loads(metadata[_SPEC_KEY])
            if (version := header["format_version"]) > FORMAT_VERSION:
                raise ModelError(
                    f"{path} has checkpoint format {version}, and this cubesr reads up to {FORMAT_VERSION}. "
                    "Upgrade cubesr."
                )
            file.seek(0)
            content = file.read()
        footprint = tuple((str(crs), str(wkt)) for crs, wkt in json.loads(metadata.get(_FOOTPRINT_KEY, "[]")))
        spec, tensors = ModelSpec(**header, footprint=footprint), safetensors.numpy.load(content)
        _check_spec(spec, len(tensors), path)
    except ModelError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not a cubesr checkpoint, is cut short, or has a header of over {_MAX_HEADER_BYTES:,} bytes. "
            "Write one with cubesr.models.save. For other weights, load them into their own torch module and give "
            "that to cubesr.models.wrap."
        ) from error
    if _CHECKSUM_KEY not in metadata:
        if _has_zeroed_block(tensors):
            raise _make_damage_error(path, "part of it is zeroed")
    elif metadata[_CHECKSUM_KEY] != hashlib.sha256(memoryview(content)[_LENGTH_BYTES + length :]).hexdigest():
        raise _make_damage_error(path, "its weights do not match their checksum")
    check_finite(tensors.values(), path)
    shipped = path.parent == SHIPPED
    return Checkpoint(
        path.stem if shipped else path.name, hashlib.sha256(content).hexdigest(), spec, None if shipped else content
    )


def _make_damage_error(name: object, cause: str) -> ModelError:
    return ModelError(f"The checkpoint {name} is damaged: {cause}. Copy or download it again.")


def _check_spec(spec: ModelSpec, tensor_count: int, name: object) -> None:
    """Refuse a header that would take long or much memory to act on."""
    config = dict(spec.config)
    for settings in (vars(spec), config):
        for key in _LIMITS.keys() & settings.keys():
            least = 0 if key in ("halo", "extra_projections") else 1
            if not isinstance(value := settings[key], int) or not least <= value <= _LIMITS[key]:
                raise ModelError(f"{name} has {key} {value!r}. It must be a whole number, {least} to {_LIMITS[key]}.")
    layers = max(int(config.get(key, 1)) for key in ("depth", "layers", "block_convs"))
    if int(config.get("blocks", 0)) * layers > tensor_count:
        raise _make_damage_error(name, "its header describes more layers than it has tensors")
    if (spec.scale, len(spec.bands)) != (config["scale"], config["bands"]) or not 0 < spec.reflectance_scale < np.inf:
        raise _make_damage_error(name, "its scale, bands or reflectance scale do not fit its network")


def _has_zeroed_block(tensors: dict[str, np.ndarray]) -> bool:
    """The sign of damage in a file with no checksum. Only an untrained head is zero throughout."""
    kept = [values for name, values in sorted(tensors.items()) if values.any() or "head" not in name]
    return bytes(_DISK_BLOCK_BYTES) in b"".join(values.tobytes() for values in kept)


def check_finite(weights: Iterable[np.ndarray], name: object) -> None:
    if not all(np.isfinite(values).all() for values in weights):
        raise ModelError(
            f"The weights of {name} hold NaN or infinity: they are damaged, or their training diverged. "
            "Copy them again, or train with a lower learning rate."
        )


def load(checkpoint: Checkpoint) -> Network:
    """The trained network of a checkpoint.

    Parameters
    ----------
    checkpoint : Checkpoint
        From :func:`find`.

    Returns
    -------
    torch.nn.Module
        In evaluation mode, on the CPU, in float32.

    Raises
    ------
    ModelError
        If the tensors do not fit the architecture.

    Examples
    --------
    >>> from cubesr import models
    >>> models.load(models.find("sen4x-lite")).config.scale
    4
    """
    return checkpoint.load()


def make_checkpoint(
    network: Network,
    *,
    bands: Sequence[str] = RGBN,
    reflectance_scale: float = 1.0,
    revisits: int | None = None,
    halo: int | None = None,
    license: str = "unspecified",
    pixel_m: float | None = None,
) -> Checkpoint:
    """The network's present weights, as a checkpoint in memory."""
    name = type(network).__name__
    if (family := get_family(network)) is None:
        raise ModelError(f"A {name} is not a network of cubesr.models.build, so it has no checkpoint.")
    config, multiple = network.config, network.size_multiple
    if len(bands) != config.bands:
        raise ModelError(
            f"The network has {config.bands} bands, and bands={tuple(bands)} names {len(bands)}. "
            "Name them in cubesr.models.save(network, path, bands=...)."
        )
    halo = network.halo + -network.halo % multiple if halo is None else halo
    if halo % multiple:
        raise ModelError(f"halo={halo} must be a multiple of the attention window, {multiple}.")
    spec = ModelSpec(
        format_version=2 if pixel_m is None else FORMAT_VERSION,  # format 3 only adds pixel_m
        architecture=family,
        config=asdict(config),
        bands=list(bands),
        reflectance_scale=reflectance_scale,
        scale=config.scale,
        revisits=revisits or network.revisits,
        halo=halo,
        size_multiple=multiple,
        license=license,
        pixel_m=pixel_m,
        footprint=network.footprint,
    )
    tensors = {key: value.cpu().float().contiguous().numpy() for key, value in network.state_dict().items()}
    _check_spec(spec, len(tensors), name)
    check_finite(tensors.values(), name)
    content = _serialise(tensors, spec)
    return Checkpoint(name, hashlib.sha256(content).hexdigest(), spec, content)


def _serialise(tensors: dict[str, np.ndarray], spec: ModelSpec) -> bytes:
    """safetensors writes several metadata keys in random order, and the same weights must give the same bytes."""
    bare = safetensors.numpy.save(tensors)
    start = _LENGTH_BYTES + int.from_bytes(bare[:_LENGTH_BYTES], "little")
    fields = {key: value for key, value in asdict(spec).items() if value is not None}
    footprint = fields.pop("footprint")  # under a key of its own, which readers of the same format can pass over
    metadata = {_SPEC_KEY: json.dumps(fields), _CHECKSUM_KEY: hashlib.sha256(bare[start:]).hexdigest()}
    metadata |= {_FOOTPRINT_KEY: json.dumps(footprint)} if footprint else {}
    header = json.dumps({"__metadata__": metadata} | json.loads(bare[_LENGTH_BYTES:start])).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)  # aligns the tensors
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header + bare[start:]


def save(network: Network, path: str | Path, *, overwrite: bool = False, **spec: Any) -> Path:
    """Write a network as a checkpoint that ``upscale(model=path)`` takes.

    Parameters
    ----------
    network : torch.nn.Module
        One of :func:`build`.
    path : str or Path
        The file, by convention ``*.safetensors``.
    overwrite : bool
        Replace the file, once the new one is whole.
    **spec
        ``bands`` (red, green, blue and nir by default), ``reflectance_scale`` (1), ``revisits`` and ``halo`` (the
        architecture's own), ``license``, and ``pixel_m``, the size of input pixel that ``upscale`` then insists on.

    Returns
    -------
    Path

    Raises
    ------
    ModelError
        If the network is from elsewhere, does not fit ``spec``, or has weights that are not finite.
    OutputExistsError
        If the file exists, without ``overwrite``.

    Examples
    --------
    >>> from cubesr import models
    >>> models.save(models.build("sen4x-lite"), "mine.safetensors", license="CC0-1.0").name
    'mine.safetensors'
    """
    path = Path(path).expanduser()
    if path.exists() and not overwrite:
        raise OutputExistsError(f"{path} exists. Choose another path, or pass overwrite=True.")
    content = make_checkpoint(network, **spec).content or b""
    partial = path.with_name(f"{path.name}.{uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
