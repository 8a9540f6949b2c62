"""Networks by name, their checkpoints, and the weights that ship with cubesr."""

from cubesr.models.checkpoint import Checkpoint, ModelSpec, load, save
from cubesr.models.registry import build, find

__all__ = ["Checkpoint", "ModelSpec", "build", "find", "load", "save"]
