PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/cubesr demo --overwrite

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch is pinned here, to the release that the published figures were measured with.
# The peer comes without its dependencies, which would bring a CUDA build of torch.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps sen2sr==0.8.5 einops
	touch $@
