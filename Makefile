PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: lab test test-slow lint

lab: $(INSTALLED)  ## Open the tour in JupyterLab.
	$(BIN)/whymiss lab .

test: $(INSTALLED)  ## Everything that needs no download.
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(INSTALLED)  ## Notebooks, Hugging Face models and installs.
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[hf,dask,dev]"
	touch $@
