"""Files of Hugging Face repositories."""

import re
from pathlib import Path

from cubesr.core.secrets import redact
from cubesr.errors import ModelError

MODEL_FILE = "model.safetensors"
_ADDRESS = re.compile(r"(hf://)?(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(@(?P<revision>[^/]+))?(?(1)(/(?P<file>.+))?)")


def is_address(text: str) -> bool:
    """``hf://owner/name[@revision][/file]``, or ``owner/name`` unless it looks like a mistyped path."""
    if (match := _ADDRESS.fullmatch(text)) is None:
        return False
    return text.startswith("hf://") or not (Path(match["owner"]).exists() or text.endswith(".safetensors"))


def download(address: str) -> Path:
    """The file's place in the hub's cache. The client takes its endpoint and token from its own settings."""
    from huggingface_hub import hf_hub_download

    match = _ADDRESS.fullmatch(address)
    assert match is not None
    repository, file = f"{match['owner']}/{match['name']}", match["file"] or MODEL_FILE
    try:
        return Path(hf_hub_download(repository, file, revision=match["revision"]))
    except Exception as error:  # HTTP, cache and validation errors share no base class
        problem = redact(f"{type(error).__name__}: {error}".splitlines()[0])
    # Raised out here so that the first error, whose text may hold a token, is not attached.
    raise ModelError(
        f"{address!r} is no local file, and {file} could not be fetched from the Hugging Face repository "
        f"{repository} ({problem}). Check the name, and run `hf auth login` if the repository is private."
    )


def locate(place: str) -> Path | None:
    """A local file, a folder's model.safetensors, or a download. None if ``place`` is none of them."""
    path = Path(place).expanduser()
    path = path / MODEL_FILE if path.is_dir() else path
    if path.is_file():
        return path
    return download(place) if is_address(place) else None
