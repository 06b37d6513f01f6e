# The tests need Ray, which has no build for Python 3.15 yet.
PYTHON ?= $(shell command -v python$(file < .python-version) || echo python3)
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet
# Built in place and in a kept folder, so that an edit recompiles only what it touches.
INSTALL := $(PIP) --no-build-isolation --config-settings=build-dir=build/release
NATIVE := $(shell find csrc tests/kernels/native -type f)

.PHONY: setup demo wheel test oldest lint format sanitize sanitize-quick bench bench-quick gpu-check

setup: .venv/built

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) scikit-build-core nanobind cmake ninja
	touch $@

.venv/core: .venv/ready CMakeLists.txt $(NATIVE)
	$(INSTALL) --editable .
	touch $@

.venv/built: .venv/ready CMakeLists.txt $(NATIVE)
	$(INSTALL) --config-settings=cmake.define.SASH_MODELS=ON --editable '.[dev,hf,plot,ray]'
	touch $@ .venv/core

# For this machine's Python and glibc. cibuildwheel makes the set that runs on older systems too.
wheel: .venv/ready
	$(PIP) auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

demo: .venv/core
	$(BIN)/sash generate EleutherAI/gpt-neo-125m --file examples/sash-windows.txt --max-tokens 100

# Two at a time, so idle threads must sleep and not spin.
test: setup
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

oldest: setup
	$(PYTHON) -m venv build/oldest
	build/oldest/bin/pip install --quiet $$($(PYTHON) tests/oldest.py --pins)
	$(INSTALL) --config-settings=cmake.define.SASH_MODELS=ON --no-deps --upgrade --target build/oldest/site .
	PYTHONPATH=build/oldest/site build/oldest/bin/python tests/oldest.py

# Python runs with -S, or the editable install would come before the instrumented one.
# libstdc++ is preloaded so that the sanitizer can follow C++ exceptions.
sanitize: PATHS := .*
sanitize: TESTS := tests/kernels tests/cache tests/model tests/engine tests/text
sanitize-quick: PATHS := avx2|avx_vnni_model|neon
sanitize-quick: TESTS := $(addprefix tests/kernels/test_,attention.py formats.py layer.py pages.py)
sanitize sanitize-quick: setup
	$(PIP) --no-build-isolation --no-deps --upgrade --target build/$@/site \
	  --config-settings=build-dir=build/$@/cmake \
	  --config-settings='cmake.define.SASH_PATHS=$(PATHS)' \
	  --config-settings=cmake.define.SASH_MODELS=ON \
	  --config-settings=cmake.define.SASH_SANITIZE=ON .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 \
	  PYTHONPATH=build/$@/site:$(wildcard .venv/lib/python3*/site-packages) \
	  $(BIN)/python -S -m pytest --capture=sys -m 'not hub' \
	  -k 'not triton and not compile and not reference' $(TESTS)

bench: setup
	benchmarks/setup_peers.sh
	$(BIN)/python -m benchmarks $(SUITES)

bench-quick: setup
	$(BIN)/python -m benchmarks --quick $(SUITES)

gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(if $(RESULTS),--results $(RESULTS))

lint: setup
	$(BIN)/python -m nanobind.stubgen --quiet -m sash.kernels.cpu._native -o src/sash/kernels/cpu/_native.pyi
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: setup
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)
