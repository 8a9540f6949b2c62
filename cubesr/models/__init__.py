"""Networks by name, their checkpoints, and the weights that ship with cubesr."""

from cubesr.models.architectures import build
from cubesr.models.checkpoint import Checkpoint, ModelSpec, load, save
from cubesr.models.foreign import wrap
from cubesr.models.registry import find

__all__ = ["Checkpoint", "ModelSpec", "build", "find", "load", "save", "wrap"]
