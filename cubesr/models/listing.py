"""``list_models``: the models by name, as a table."""

import math

import pandas as pd
from safetensors import safe_open

from cubesr.models.architectures import ARCHITECTURES
from cubesr.models.checkpoint import SHIPPED, describe
from cubesr.models.registry import shipped

# Short enough for the table to fit 80 columns.
_PURPOSES = {
    "sen4x": "best quality; default",
    "sen4x-lite": "speed on a CPU",
    "bicubic": "a baseline",
    "borrow": "fill_gaps only",
    "sen4x-late": "revisits, fused last",
    "swin2sr": "one image, attention",
    "highresnet": "revisits, convolutions",
    "esrgan": "revisits, adversarial",
    "espcn": "one image, smallest",
    "drcn": "one image, recursive",
    "edsr": "one image, residual",
    "rdn": "one image, dense",
    "rdn2": "training across years",
}


def list_models() -> pd.DataFrame:
    """The models by name, those with weights first. It does not import torch.

    Returns
    -------
    pandas.DataFrame
        ``scale``, ``revisits``, ``parameters`` and ``MB`` are read from the shipped checkpoints. They are blank for the
        architectures that you train yourself with :func:`cubesr.train`.

    Examples
    --------
    >>> import cubesr
    >>> cubesr.list_models().loc["sen4x", "weights"]
    'yes'
    """
    rows = {}
    for name in sorted([*ARCHITECTURES, "borrow"], key=list(_PURPOSES).index):
        facts: dict[str, object] = {"weights": "no"}
        if (path := SHIPPED / f"{name}.safetensors").exists():
            spec = describe(path).spec
            with safe_open(path, "numpy") as file:
                parameters = sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
            facts = {
                "weights": "yes",
                "scale": spec.scale,
                "revisits": spec.revisits if name in shipped() else "",  # borrow takes none
                "parameters": parameters,
                "MB": round(path.stat().st_size / 1e6, 1),
            }
        rows[name] = facts | {"for": _PURPOSES[name]}
    columns = next(iter(rows.values()))
    return pd.DataFrame([dict.fromkeys(columns, "") | row for row in rows.values()], pd.Index(rows, name="model"))
