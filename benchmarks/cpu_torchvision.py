"""Importing this lets PyPI's torchvision, which is built for CUDA, be imported beside a CPU build of torch.

Its compiled operators then fail to load, and it stops on two of them. timm and the oracles use none.
"""

from importlib.metadata import distributions

import torch

if torch.__version__.endswith("+cpu") and any("+" not in found.version for found in distributions(name="torchvision")):
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
