PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs

demo: .venv/installed
	$(BIN)/cubesr demo --overwrite

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/site

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch is pinned here, to the release that the published figures were measured with.
# The peer, the oracles and some extras come without their dependencies, which would bring a CUDA build of torch
# or an older pandas.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev,docs]'
	$(BIN)/pip install --quiet --no-deps sen2sr==0.8.5 einops stackstac==0.5.1 torchvision==0.28.0 timm lpips==0.1.4 \
		opensr-test==1.3.3 satalign==0.1.17 opencv-python-headless kornia kornia_rs mpltern satlaspretrain-models==0.3.1
	touch $@
