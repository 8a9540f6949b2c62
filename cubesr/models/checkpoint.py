"""The checkpoint format: safetensors, with a JSON spec in the header. Nothing is ever unpickled."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from cubesr.errors import ModelError, OutputExistsError

if TYPE_CHECKING:
    from cubesr.nn.sen4x import Sen4x

FORMAT_VERSION = 1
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


@dataclass(frozen=True)
class Checkpoint:
    """A small reference to weights. Dask graphs carry this, and each worker loads the file once."""

    location: str  # a shipped model's name, or an absolute path
    sha256: str
    spec: ModelSpec = field(compare=False)

    @property
    def name(self) -> str:
        return Path(self.location).name


def _path_of(location: str) -> Path:
    return Path(location) if Path(location).is_absolute() else SHIPPED / f"{location}.safetensors"


def describe(location: str) -> Checkpoint:
    """Read a checkpoint's spec and checksum, without importing torch."""
    path = _path_of(location)
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
    except (SafetensorError, KeyError) as error:
        raise ModelError(f"{path} is not a cubesr checkpoint. Write one with cubesr.models.save.") from error
    if header["format_version"] > FORMAT_VERSION:
        raise ModelError(
            f"{path} has checkpoint format {header['format_version']}, and this cubesr reads up to "
            f"{FORMAT_VERSION}. Upgrade cubesr."
        )
    return Checkpoint(location, hashlib.sha256(path.read_bytes()).hexdigest(), ModelSpec(**header))


def load(checkpoint: Checkpoint) -> Sen4x:
    """The trained network, in evaluation mode, on the CPU, in float32."""
    from safetensors.torch import load as load_tensors

    from cubesr.nn.sen4x import Sen4x, Sen4xConfig

    content = _path_of(checkpoint.location).read_bytes()
    if hashlib.sha256(content).hexdigest() != checkpoint.sha256:
        raise ModelError(
            f"The weights of {checkpoint.location!r} differ from those that upscale was called with. Call it "
            "again, and on a cluster give every worker the same cubesr version and checkpoint."
        )
    network = Sen4x(Sen4xConfig(**checkpoint.spec.config))
    network.load_state_dict(load_tensors(content))
    return network.eval()


def save(
    network: Sen4x,
    path: str | Path,
    *,
    bands: tuple[str, ...] = ("red", "green", "blue", "nir"),
    reflectance_scale: float = 1.0,
    revisits: int = 8,
    halo: int = 16,
    license: str = "unspecified",
    overwrite: bool = False,
) -> Path:
    """Write ``network`` as a checkpoint that ``upscale(model=path)`` takes. The options fill its spec."""
    from safetensors.torch import save_file

    path, config = Path(path), network.config
    if path.exists() and not overwrite:
        raise OutputExistsError(f"{path} exists. Choose another path, or pass overwrite=True.")
    if len(bands) != config.bands:
        raise ModelError(f"The network has {config.bands} bands, and bands={bands} names {len(bands)}.")
    if halo % config.window:
        raise ModelError(f"halo={halo} must be a multiple of the attention window, {config.window}.")
    spec = ModelSpec(
        format_version=FORMAT_VERSION,
        architecture="sen4x",
        config=asdict(config),
        bands=list(bands),
        reflectance_scale=reflectance_scale,
        scale=config.scale,
        revisits=revisits,
        halo=halo,
        size_multiple=config.window,
        license=license,
    )
    tensors = {name: value.detach().float().contiguous() for name, value in network.state_dict().items()}
    save_file(tensors, path, {_HEADER_KEY: json.dumps(asdict(spec))})
    return path
