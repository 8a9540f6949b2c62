"""The file that lets a killed run go on."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from cubesr.errors import InputError

Tensors = dict[str, Tensor]


def save(path: Path, parts: dict[str, Tensors], identity: dict[str, Any], progress: dict[str, Any]) -> None:
    """Replace the file in one step, so that a kill leaves the old state or the new one."""
    tensors = {f"{part}/{name}": value.contiguous() for part, named in parts.items() for name, value in named.items()}
    partial = path.with_suffix(".partial")
    save_file(tensors, partial, {"identity": json.dumps(identity), "progress": json.dumps(progress)})
    partial.replace(path)


def load(path: Path, identity: dict[str, Any]) -> tuple[dict[str, Tensors], dict[str, Any]]:
    """The parts and the progress that were saved, if they belong to the same run."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    check_same_run(path, json.loads(metadata.get("identity", "{}")), identity)
    parts: dict[str, Tensors] = {}
    for label, value in load_file(path).items():
        part, name = label.split("/")
        parts.setdefault(part, {})[name] = value.clone()
    return parts, json.loads(metadata["progress"])


def check_same_run(path: Path, found: dict[str, Any], wanted: dict[str, Any]) -> None:
    wanted = json.loads(json.dumps(wanted))
    if differing := [
        f"{key}={found.get(key)}, not {value}" for key, value in wanted.items() if found.get(key) != value
    ]:
        raise InputError(
            f"{path} belongs to a run with {'; '.join(differing)}. "
            "Use the same settings to go on with it, or another folder to start afresh."
        )
