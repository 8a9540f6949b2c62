"""Print the oldest versions that pyproject.toml allows, as pins: Python's, the dependencies' and the named extras'."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
extras = [requirement for extra in sys.argv[1:] for requirement in project["optional-dependencies"][extra]]
for requirement in ["python" + project["requires-python"], *project["dependencies"], *extras]:
    print(requirement.replace(">=", "=="))
