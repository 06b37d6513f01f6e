PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
NATIVE := $(shell find csrc -type f)

.PHONY: setup demo test lint format sanitize

setup: .venv/built

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) scikit-build-core nanobind cmake ninja
	touch $@

# Built in place and in a kept folder, so that an edit recompiles only what it touches.
.venv/built: .venv/ready CMakeLists.txt $(NATIVE)
	$(PIP) --no-build-isolation --config-settings=build-dir=build/release --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/sash generate EleutherAI/gpt-neo-125m --file examples/sash-windows.txt --max-tokens 100

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: setup
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)
