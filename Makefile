PYTHON ?= python3
VENV ?= .venv
# The versions to test with. /dev/null gives the newest releases, in a new VENV.
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin

# Compiling every installed file takes minutes, so Python compiles and keeps those that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow mypy pytest docs bench gpu

demo: $(VENV)/.demo
	$(BIN)/seqbatch bench $(SOURCE) --seconds 15 --output build/demo.png

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory -j2 mypy pytest

mypy: $(VENV)/.test
	$(BIN)/mypy

# Threads that spin while they wait would take the other test process's core.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal

pytest: $(VENV)/.test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.test
	$(PYTEST) -m slow

docs: $(VENV)/.docs
	$(BIN)/python docs/gather.py
	$(BIN)/zensical build --strict --clean
	@echo "To read it: $(BIN)/zensical serve, or open build/site/index.html (search needs the server)."

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ONLY)

# Its own environment sees the packages of $(PYTHON), so pip keeps that torch and adds the rest.
GPU := $(VENV)/gpu
# The first that is visible. With several, Trainer would split each batch among them.
ONE_GPU = CUDA_VISIBLE_DEVICES=$$(echo "$${CUDA_VISIBLE_DEVICES:-0}" | cut -d, -f1)

gpu:
	@$(PYTHON) -c "import torch; assert torch.cuda.is_available()" 2>/dev/null || \
		{ echo "make gpu needs a CUDA GPU, and a torch that can use it in $(PYTHON). Set PYTHON= for another." >&2; exit 1; }
	@test -d "$$SEQBATCH_DATA" || \
		{ echo "Set SEQBATCH_DATA to the folder of data that docs/benchmarks.md describes." >&2; exit 1; }
	$(PYTHON) -m venv $(GPU)
	$(PYTHON) -c "import sys; print(*filter(None, sys.path), sep='\n')" \
		> "$$($(GPU)/bin/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(GPU)/bin/pip install --quiet --no-compile -e ".[test]"
	$(ONE_GPU) $(GPU)/bin/python -m pytest -m gpu
	$(ONE_GPU) PYTHONPATH=examples $(GPU)/bin/python -m benchmarks.jobs --device cuda
	$(ONE_GPU) PYTHONPATH=examples $(GPU)/bin/python -m benchmarks.flat_attention --device cuda

# An old pip takes twice as long to find the packages.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=26"

EXTRAS_demo = native,plot

# One stamp for each target. torch goes first, so that no other package chooses its version.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -c $(CONSTRAINTS) torch
	$(BIN)/pip install --quiet --no-compile -c $(CONSTRAINTS) -e ".[$(or $(EXTRAS_$*),$*)]"
	touch $@

.PRECIOUS: $(VENV)/.%
