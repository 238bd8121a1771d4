# Each target sets up what it needs in .venv. The machine needs Python 3.11 or later and a C++ compiler.
PYTHON ?= python3
# `make test TORCH=2.14.1` tests another PyTorch than the pinned one, in an environment of its own.
VENV ?= .venv$(if $(TORCH),-torch-$(TORCH))
DEV := $(VENV)/$(if $(TORCH),.torch-$(TORCH),.group-dev)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
NATIVE := CMakeLists.txt $(shell find src -name '*.cpp' -o -name '*.h' -o -name '*.hpp')

.PHONY: demo test test-install lint

# Status 3 means a finding, which is what the demo is there to show.
demo: $(VENV)/.built $(VENV)/.group-demo
	$(BIN)/tensorsan run examples/train.py; test $$? -eq 3

# Hundreds of processes import the package, so its bytecode is kept; and each worker has one core to compute on.
test: $(VENV)/.built $(DEV)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

# Builds the package, and tries it in new environments. docs/install.md has the options.
test-install: $(VENV)/.built $(DEV)
	$(BIN)/python -m pytest tests/install $(ARGS)

lint: $(VENV)/.built $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	@touch $@

$(VENV)/.built: pyproject.toml $(NATIVE) | $(VENV)/.created
	$(PIP) --editable .
	@touch $@

$(VENV)/.group-%: pyproject.toml | $(VENV)/.created
	$(PIP) --group $*
	@touch $@

$(VENV)/.torch-%: pyproject.toml | $(VENV)/.created
	$(PIP) --group beside-torch torch==$*
	@touch $@
