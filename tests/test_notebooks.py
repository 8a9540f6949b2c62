"""The notebooks as git holds them. ``make docs`` runs them, with the checks of notebook_checks.py."""

import json
from pathlib import Path

import notebook_checks
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_is_checked_has_no_outputs_and_is_one_line_from_a_provider(path):
    assert hasattr(notebook_checks, f"check_{path.stem.replace('-', '_')}")
    cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    demo, real = cells[1]["source"][:2]
    assigned, _, values = real.removeprefix("# ").partition(" = ")
    assert demo.startswith(f"{assigned} = ")
    assert len(eval(f"[{values}]")) == len(assigned.split(", "))
