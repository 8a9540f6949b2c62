"""Files of Hugging Face repositories. Only an address that starts with ``hf://`` leaves this machine."""

import os.path
import re
from pathlib import Path

from cubesr.core.secrets import redact
from cubesr.errors import ModelError

MODEL_FILE = "model.safetensors"
_ADDRESS = re.compile(r"hf://(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/?#]+))?(/(?P<file>[^?#]+))?")
_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{20,}")


def redact_address(text: str) -> str:
    """``text`` without the credentials of URLs, and without Hugging Face tokens."""
    return _HUB_TOKEN.sub("hf_...", redact(text))


def download(address: str) -> Path:
    """The file's place in the hub's cache. The client takes its endpoint and token from its own settings."""
    from huggingface_hub import hf_hub_download

    shown = redact_address(address)
    if (match := _ADDRESS.fullmatch(address)) is None:
        raise ModelError(
            f"{shown!r} is not of the form hf://owner/name[@revision][/file]. It takes no token: run `hf auth login`."
        )
    try:
        return Path(hf_hub_download(match["repository"], match["file"] or MODEL_FILE, revision=match["revision"]))
    except Exception as error:  # HTTP, cache and validation errors share no base class
        problem = redact_address(f"{type(error).__name__}: {error}".splitlines()[0])
    # Raised out here so that the first error, whose text may hold a token, is not attached.
    raise ModelError(
        f"{shown!r} could not be fetched from Hugging Face ({problem}). Check the name, that it holds {MODEL_FILE} "
        "or the file that you named, and run `hf auth login` if the repository is private."
    )


def locate(place: str) -> Path | None:
    """A download, a local file or a folder's model.safetensors. None if ``place`` is none of them."""
    if place.startswith("hf://"):
        return download(place)
    # pathlib would raise for a name that is too long, such as a signed URL, and quote it.
    path = Path(os.path.expanduser(place))  # noqa: PTH111
    return next(filter(os.path.isfile, (path, path / MODEL_FILE)), None)
