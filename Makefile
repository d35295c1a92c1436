PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# cuda12, cuda13 or none. Without a driver it is cuda13, whose compiler the tests use.
CUDA ?= $(shell sh deploy/cuda-extra)
EXTRAS := all,$(CUDA)
LOCK := requirements/$(if $(filter cuda12,$(CUDA)),cuda12,cuda13).lock
INSTALLED := $(VENV)/.installed-$(CUDA)
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: install demo test test-deploy lint bench lock

install: $(INSTALLED)

demo: install
	$(BIN)/gpuflow demo

# One process more than cores, since many tests wait for a cluster.
test: install
	$(PYTEST) --numprocesses $$(($$(getconf _NPROCESSORS_ONLN) + 1)) --dist worksteal \
	    --ignore tests/deploy -m "not deploy" $(PYTEST_ARGS)

test-deploy: install
	$(PYTEST) tests/deploy $(PYTEST_ARGS)
	$(PYTEST) --ignore tests/deploy -m deploy $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraints $(LOCK) --group bench
	$(BIN)/python benchmarks/run_all.py

lock: install
	for extra in cuda12 cuda13; do \
	    $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
	        --custom-compile-command "make lock" --extra all --extra $$extra --group dev \
	        --output-file requirements/$$extra.lock pyproject.toml || exit; \
	done

# The environment is rebuilt whole, because the two CuPy packages overwrite each other's files.
$(INSTALLED): pyproject.toml $(LOCK)
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraints $(LOCK) \
	    --editable ".[$(EXTRAS:,none=)]" --group dev
	$(BIN)/python -m compileall -q gpukernels workflows/gpuflow tests/emulator
	touch $@
