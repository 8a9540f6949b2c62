"""The checkpoint format: safetensors, with a JSON spec in the header. Nothing is ever unpickled."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from cubesr.errors import ModelError, OutputExistsError
from cubesr.models.architectures import assemble, family_of
from cubesr.sensors import BANDS

if TYPE_CHECKING:
    from cubesr.nn.network import Network

FORMAT_VERSION = 3
SHIPPED = Path(__file__).parent / "weights"
_HEADER_KEY = "cubesr"


@dataclass(frozen=True)
class ModelSpec:
    """What is needed to rebuild a network and to feed it."""

    format_version: int
    architecture: str
    config: dict[str, Any]
    bands: list[str]
    reflectance_scale: float  # the network takes and gives reflectance times this
    scale: int
    revisits: int  # how many it was trained for
    halo: int  # input pixels of context on each side of a tile
    size_multiple: int
    license: str
    pixel_m: float | None = None  # the size of input pixel that it was trained for, if that is known


@dataclass(frozen=True)
class Checkpoint:
    """Trained weights. Every worker has the shipped ones; any others are held here, and travel with the graph."""

    name: str
    sha256: str
    spec: ModelSpec = field(compare=False)
    content: bytes | None = field(default=None, compare=False, repr=False)

    def __dask_tokenize__(self) -> object:
        return self.sha256


def describe(path: Path) -> Checkpoint:
    """Read a checkpoint's spec and checksum, without importing torch."""
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
        if (version := header["format_version"]) <= FORMAT_VERSION:
            spec = ModelSpec(**header)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} is not a cubesr checkpoint, or is cut short. Write one with cubesr.models.save. For other "
            "weights, load them into their own torch module and pass that, with scale=."
        ) from error
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{path} has checkpoint format {version}, and this cubesr reads up to {FORMAT_VERSION}. Upgrade cubesr."
        )
    content, shipped = path.read_bytes(), path.parent == SHIPPED
    return Checkpoint(
        path.stem if shipped else path.name, hashlib.sha256(content).hexdigest(), spec, None if shipped else content
    )


def load(checkpoint: Checkpoint) -> Network:
    """The trained network, in evaluation mode, on the CPU, in float32."""
    from safetensors.torch import load as load_tensors

    content = checkpoint.content or (SHIPPED / f"{checkpoint.name}.safetensors").read_bytes()
    if hashlib.sha256(content).hexdigest() != checkpoint.sha256:
        raise ModelError(
            f"The weights of {checkpoint.name!r} differ from those that upscale was called with. "
            "Give every worker the same cubesr version."
        )
    network = assemble(checkpoint.spec.architecture, checkpoint.spec.config)
    network.load_state_dict(load_tensors(content))
    return network.eval()


def snapshot(
    network: Network,
    *,
    bands: Sequence[str] = BANDS,
    reflectance_scale: float = 1.0,
    revisits: int | None = None,
    halo: int | None = None,
    license: str = "unspecified",
    pixel_m: float | None = None,
) -> Checkpoint:
    """The network's present weights, as a checkpoint in memory."""
    from safetensors.torch import save as save_tensors

    if (family := family_of(network)) is None:
        raise ModelError(
            f"A {type(network).__name__} is not a network of cubesr.models.build, so it has no checkpoint."
        )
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
    )
    tensors = {name: value.detach().cpu().float().contiguous() for name, value in network.state_dict().items()}
    header = {key: value for key, value in asdict(spec).items() if value is not None}
    content = save_tensors(tensors, {_HEADER_KEY: json.dumps(header)})
    return Checkpoint(type(network).__name__, hashlib.sha256(content).hexdigest(), spec, content)


def save(network: Network, path: str | Path, *, overwrite: bool = False, **spec: Any) -> Path:
    """Write ``network`` as a checkpoint that ``upscale(model=path)`` takes.

    ``spec`` may give ``bands`` (red, green, blue and nir by default), ``reflectance_scale`` (1), ``revisits``
    and ``halo`` (the architecture's own), ``license``, and ``pixel_m``, the size of input pixel that ``upscale``
    then insists on.
    """
    path = Path(path)
    if path.exists() and not overwrite:
        raise OutputExistsError(f"{path} exists. Choose another path, or pass overwrite=True.")
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(snapshot(network, **spec).content or b"")
    return partial.replace(path)
