# Each target sets up what it needs in .venv. The machine needs Python 3.11 or later and a C++ compiler.
PYTHON ?= python3
# `make test TORCH=2.8.0 JAX=0.12.2 PYTHON=python3.12` tests other releases, in an environment of their own.
# Give either switch or both. The newest JAX needs Python 3.12.
RELEASES := $(if $(TORCH),-torch-$(TORCH))$(if $(JAX),-jax-$(JAX))
PYTHON_TAG := $(if $(RELEASES),$(shell $(PYTHON) -c 'import sys; print("-py%d.%d" % sys.version_info[:2])'))
VENV ?= .venv$(PYTHON_TAG)$(RELEASES)
# With VENV_FLAGS=--system-site-packages, a PyTorch that PYTHON already has is used, such as a CPU build from conda.
VENV_FLAGS ?=
DEV := $(VENV)/$(if $(RELEASES),.with$(RELEASES),.group-dev)
# Newer releases of torchao fail to import with these, and take transformers with them.
TORCHAO := $(if $(filter 2.8% 2.9%,$(TORCH)),'torchao<0.18')
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
NATIVE := CMakeLists.txt $(shell find src/tensorsan/_census src/tensorsan/_launch -name '*.cpp' -o -name '*.h' -o -name '*.hpp')

.PHONY: demo test test-asan test-compare test-compiled test-install test-training lint

# Status 3 means a finding, which is what the demo is there to show.
demo: $(VENV)/.built $(VENV)/.group-demo
	$(BIN)/tensorsan run examples/train.py; test $$? -eq 3

# Hundreds of processes import the package, so its bytecode is kept; and each worker has one core to compute on.
test: $(VENV)/.built $(DEV)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

# Compiles each program that has a known answer, which takes about ten seconds apiece. Add ARGS=--gpu for CUDA too.
test-compiled: $(VENV)/.built $(DEV)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto tests/programs/sweep_compiled.py $(ARGS)

# Runs `tensorsan compare` on each program that has a known answer for it, which takes about half a minute apiece.
test-compare: $(VENV)/.built $(DEV)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto tests/compare/sweep_known_answers.py $(ARGS)

# The long sweeps: healthy runs, planted faults and spikes, every stack, and JAX's scripts.
test-training: $(VENV)/.built $(DEV)
	OMP_NUM_THREADS=1 $(BIN)/python tests/health/sweep_training.py
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto tests/guard/sweep_*.py tests/jax_source/sweep_*.py $(ARGS)

# The native hook under AddressSanitizer. The C++ library is loaded first too, or no exception could be thrown.
test-asan: $(VENV)/.built $(DEV)
	CXXFLAGS='-fsanitize=address -g1' TENSORSAN_HOOK=native $(BIN)/python -c 'from tensorsan._frontends.torch.hook_build import _built; _built()'
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	CXXFLAGS='-fsanitize=address -g1' TENSORSAN_HOOK=native OMP_NUM_THREADS=1 $(BIN)/python -m pytest --capture=sys \
	$(patsubst %,tests/pytorch/test_%.py,hook inside_autograd blame symptoms foreach indexed) \
	tests/compare/test_recording.py tests/compare/test_programs.py $(ARGS)

# Builds the package, and tries it in new environments. docs/install.md has the options.
test-install: $(VENV)/.built $(DEV)
	$(BIN)/python -m pytest tests/install $(ARGS)

lint: $(VENV)/.built $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	$(PIP) 'pip>=25.1'
	@touch $@

$(VENV)/.built: pyproject.toml $(NATIVE) | $(VENV)/.created
	$(PIP) --editable .
	@touch $@

$(VENV)/.group-%: pyproject.toml | $(VENV)/.created
	$(PIP) --group $*
	@touch $@

$(VENV)/.with-%: pyproject.toml | $(VENV)/.created
	$(PIP) $(if $(TORCH),--group beside-torch torch==$(TORCH) $(TORCHAO),--group dev) $(if $(JAX),jax==$(JAX))
	@touch $@
