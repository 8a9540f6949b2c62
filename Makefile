PYTHON ?= python3
BIN := .venv/bin
CONDA := micromamba create --quiet --yes --override-channels --channel conda-forge
FLOORS = $(shell $(PYTHON) .ci/floors.py distributed netcdf s3)

.PHONY: demo test test-floors lint docs ci ci-test

demo: .venv/installed
	$(BIN)/cubesr demo --overwrite

test: .venv/installed
	PATH="$(abspath build/gdal/bin):$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-floors: build/floors/installed
	OMP_NUM_THREADS=1 build/floors/bin/pytest -p no:cacheprovider tests/test_smoke.py

docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/site

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ci: ci-test test-floors docs lint

ci-test: .venv/installed build/gdal/bin/gdalinfo
	$(MAKE) test

# torch is pinned here, to the release that the published figures were measured with.
# The peer, the oracles and some extras come without their dependencies, which would bring a CUDA build of torch
# or an older pandas.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable '.[dev,docs]'
	$(BIN)/pip install --quiet --no-compile --no-deps sen2sr==0.8.5 einops stackstac==0.5.1 torchvision==0.28.0 timm \
		lpips==0.1.4 opensr-test==1.3.3 satalign==0.1.17 opencv-python-headless kornia kornia_rs mpltern \
		satlaspretrain-models==0.3.1
	touch $@

# Every dependency at its floor. torch is conda-forge's, since PyPI's is a CUDA build of several GB.
# It waits for GDAL only because the two share micromamba's cache.
build/floors/installed: pyproject.toml .ci/floors.py | build/gdal/bin/gdalinfo
	$(CONDA) --prefix $(abspath $(@D)) $(patsubst python==%,python=%,$(filter python==%,$(FLOORS))) \
		$(patsubst torch==%,pytorch-cpu=%,$(filter torch==%,$(FLOORS))) nomkl uv
	$(@D)/bin/uv pip install --quiet --system-certs --python $(@D)/bin/python --editable . \
		$(patsubst %,'%',$(filter-out python==% torch==%,$(FLOORS))) hypothesis 'moto[server]' pytest pytest-timeout
	touch $@

# A GDAL that reads a Zarr store's overviews, which rasterio's does not.
build/gdal/bin/gdalinfo:
	$(CONDA) --prefix $(abspath build/gdal) libgdal-core=3.13
