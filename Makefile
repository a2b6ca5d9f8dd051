PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Without cached bytecode, each of the hundreds of processes that the tests start compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: check-gpu demo test test-slow test-e2e test-packaging test-simulation test-torch test-long lint format generate docs reference bench clean

demo: $(VENV)/base.done
	@$(BIN)/python examples/demo.py

check-gpu: $(VENV)/base.done
	@$(BIN)/device-check $(ARGS)

# More workers than two cores, since many tests wait for a process.
test: $(VENV)/test.done
	$(BIN)/pytest -n 4 --dist worksteal

test-slow: $(VENV)/test.done
	$(BIN)/pytest -n 4 --dist worksteal -m 'slow and not (e2e or simulation or long or torch)'

# Each worker has a node of its own. Sorted by their number of tests, the longest files would start last.
test-e2e: $(VENV)/torch.done
	tests/e2e/node-lab install
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder -m e2e $(ARGS)

test-packaging: $(VENV)/test.done
	$(BIN)/pytest -m packaging

test-simulation: $(VENV)/test.done
	$(BIN)/pytest -m simulation

test-torch: $(VENV)/torch.done
	$(BIN)/pytest -m 'torch and not long'

test-long: $(VENV)/torch.done
	$(BIN)/pytest -m long

lint: $(VENV)/test.done $(VENV)/lint.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/device-codegen --check

format: $(VENV)/lint.done
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

generate: $(VENV)/test.done
	$(BIN)/device-codegen

# A warning is an error, so a broken link or anchor fails. -E reads every page again, since only that finds them all.
docs: $(VENV)/docs.done
	$(BIN)/python docs/generate.py --check
	$(BIN)/sphinx-build --quiet --fail-on-warning -E --conf-dir docs . build/site
	@echo "Open build/site/docs/index.html"

reference: $(VENV)/test.done
	$(BIN)/python docs/generate.py

bench: $(VENV)/torch.done $(VENV)/bench.done
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base.done: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV)"
	@$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	@touch $@

# PyTorch is no extra of the package. Its CPU build is enough, and much smaller, where pip's index offers it.
$(VENV)/torch.done: $(VENV)/test.done
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch lightning numpy
	@touch $@

$(VENV)/%.done: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@
