"""Networks by name, their checkpoints, and the weights that ship with cubesr."""

from cubesr.models.architectures import build
from cubesr.models.checkpoint import Checkpoint, load, save
from cubesr.models.foreign import wrap
from cubesr.models.protocol import Model, ModelSpec
from cubesr.models.registry import find

__all__ = ["Checkpoint", "Model", "ModelSpec", "build", "find", "load", "save", "wrap"]
