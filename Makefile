PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
INSTALLED := .venv/installed
# Tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test test-quick test-slow test-matrix test-lowest test-gpu lint

lab: $(INSTALLED)  ## Open the tour in JupyterLab.
	$(BIN)/whymiss lab .

test: $(INSTALLED)  ## All but the slow tests. It needs no download.
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-quick: $(INSTALLED)  ## The short tests that need neither torch nor a browser.
	$(BIN)/pytest -n 2 --dist loadfile --quick -m "not slow and not hypothesis" $(ARGS)

test-slow: $(INSTALLED)  ## Notebooks, Hugging Face models, installs and the longest runs.
	$(BIN)/pytest -n 2 --dist loadfile -m slow $(ARGS)

test-matrix: test-on-2.11-3.12 test-on-2.16-3.13 test-on-2.16-3.14

test-on-%: $(INSTALLED)  ## The tests that run torch, on another TORCH-PYTHON pair.
	$(BIN)/uv venv --quiet --allow-existing --python $(lastword $(subst -, ,$*)) .venv-$*
	$(BIN)/uv pip install --quiet --python .venv-$* "torch==$(firstword $(subst -, ,$*)).*" \
		--editable ".[hf,dask,dev]"
	.venv-$*/bin/pytest -n 2 --dist loadfile -m "not slow" tests/runtime tests/compiles $(ARGS)

test-lowest: $(INSTALLED)  ## All but the slow tests, with each dependency at its lower bound.
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct \
		--editable ".[hf,dask]"
	$(BIN)/uv pip install --quiet --python .venv-lowest --editable ".[dev]"
	.venv-lowest/bin/pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-gpu:  ## The CUDA path. It uses .venv if there is one, and installs nothing.
	PYTHONPATH=toolkit$${PYTHONPATH:+:$$PYTHONPATH} \
		$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m tests.gpu.check $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==$(TORCH) || \
		echo "torch $(TORCH) did not install here, so pip will choose another, if there is one."
	$(BIN)/pip install --quiet --editable ".[hf,dask,dev]"
	touch $@
