ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
READY := .venv/.installed

.PHONY: demo test test-slow gpu lint bench docs

demo: $(READY)
	$(BIN)/alignrl train sentiment

test: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -n 2 --dist loadgroup

# The tests that `make test` leaves out: real models (downloaded), packaging and many processes.
test-slow: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -n 2 --dist loadgroup -m "slow and not real_model"
	$(BIN)/pytest -q -m real_model

# The device tests and the GPU benchmark, with no download. Without a GPU they run small on the CPU.
gpu: $(READY)
	cd benchmarks && ../$(BIN)/python -m gpu $(WORKLOADS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/compare.py $(WORKLOADS)

docs: $(READY)
	$(BIN)/python docs/generate_options.py
	$(BIN)/python docs/generate_api.py

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "alignrl needs Python 3.15 or later: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
