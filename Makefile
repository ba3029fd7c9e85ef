PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python
PACKAGES := base engine data mia storage tuning audit extraction reporting attack bench cli
# Many tests start a subprocess, so bytecode is cached even if the environment disables that.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-unit lint install

demo: install
	$(BIN)/lmextract demo

test: .venv/.dev
	$(PYTEST)

test-unit: .venv/.dev
	$(PYTEST) -m 'not integration'

# mypy finds packages by directory name, so it checks a tree of symbolic links in the installed layout.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types/lmextract
	for name in $(PACKAGES); do ln -sfn ../../../$$name build/types/lmextract/$$name; done
	MYPYPATH=build/types $(BIN)/mypy $(PACKAGES:%=-p lmextract.%)
	$(BIN)/lint-imports

install: .venv/.installed

# Set TORCH_INDEX to install torch from another index, such as PyTorch's CPU-only one.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(if $(TORCH_INDEX),$(INSTALL) torch --index-url $(TORCH_INDEX))
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) --editable '.[dev]'
	touch $@
