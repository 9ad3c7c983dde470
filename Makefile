PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: test test-slow lint demo benchmark gpu-report

# One thread a worker: the tests are small, and those about threads set their own count.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -q --slow -m slow $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(INSTALLED)
	$(BIN)/toan demo $(if $(DATA),"$(patsubst ~/%,$(HOME)/%,$(DATA))")

benchmark: $(INSTALLED)
	$(BIN)/python -m pytest benchmarks/ --benchmark-only $(ARGS)

# Installs and builds nothing, so that it works offline. It takes PYTHON if given, else .venv's.
gpu-report:
	$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) -m benchmarks.gpu.report $(ARGS)

$(INSTALLED): pyproject.toml setup.py $(wildcard csrc/cpu/* csrc/cpu/*/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
