PYTHON ?= python3
# Installed first and pinned, so that nothing later pulls in another build of PyTorch.
TORCH ?= torch==2.13.0

# Python then compiles only the modules that are imported, once; pip would take a minute over all.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: test test-slow lint demo gpu-check

test: lint
	$(BIN)/pytest -n auto --dist worksteal

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy src/anynorm/functional.py
	$(BIN)/lint-imports

demo: $(INSTALLED)
	$(BIN)/python examples/fine_tune.py

# With the machine's own Python: a GPU machine may have no network. ARGS=--rehearse needs no GPU.
gpu-check:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu.check $(ARGS)

$(INSTALLED): pyproject.toml Makefile examples/model_libraries.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile '$(TORCH)'
	$(BIN)/pip install --quiet --no-compile --editable '.[torch,flax,demo,dev]'
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv/model-libraries \
		--requirement examples/model_libraries.txt
	touch $@
