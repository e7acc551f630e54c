PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
WORKERS ?= 2
OLD_TRITON ?= build/triton-3.6
# Each worker has one thread, so that the workers do not fight over the cores.
PYTEST := OMP_NUM_THREADS=1 "$(BIN)/pytest" -n $(WORKERS) --dist worksteal
SOURCES := pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)

# Packages are installed uncompiled, so Python must keep the bytecode of the few modules that it comes to use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-kernels lint benchmarks asan

demo: $(VENV)/demo
	"$(BIN)/steelblocks" info
	"$(BIN)/steelblocks" bench
	mkdir -p build
	"$(BIN)/python" examples/draw_scratch.py build/scratch.png
	"$(BIN)/steelblocks" predict build/scratch.png --weights neu-det-llr

test: $(VENV)/installed
	$(PYTEST) $(ARGS)

# The kernels' tests again, with the oldest Triton that we support. They then emulate Hopper, for which it miscompiles.
test-kernels: $(VENV)/installed $(OLD_TRITON)
	PYTHONPATH="$(abspath $(OLD_TRITON))" $(PYTEST) tests/gpusim tests/kernels $(ARGS)

$(OLD_TRITON): | $(VENV)/installed
	"$(BIN)/pip" install --no-compile --no-deps --target $@ triton==3.6.0

lint: $(VENV)/installed
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"

benchmarks: $(VENV)/installed
	"$(BIN)/pytest" benchmarks --ignore benchmarks/tests --benchmark-columns=median,iqr,rounds $(ARGS)

# The CPU kernels' tests on a copy of the package built with AddressSanitizer. Fresh memory is filled with NaN.
# The test of peak memory is left out, since it would count the sanitizer's own.
ASAN_TESTS ?= tests/ops tests/nn
asan: export PATH := $(BIN):$(PATH)
asan: $(VENV)/installed
	rm -rf build/asan/tree
	mkdir -p build/asan/tree
	cp -RL steelblocks tests pyproject.toml build/asan/tree
	cmake -S . -B build/asan/objects -G Ninja -DPython_EXECUTABLE="$(BIN)/python" -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address" -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$(CURDIR)/build/asan/modules"
	cmake --build build/asan/objects
	cp build/asan/modules/*.so build/asan/tree/steelblocks
	cd build/asan/tree && \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=16777216:malloc_context_size=0 \
	  PYTHONPATH="$$PWD" python -m pytest --capture=sys -k "not scratch_is_under" $(ASAN_TESTS) $(ARGS)

$(VENV)/demo: $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install --no-compile --editable ".[train]"
	touch $@

# Ultralytics, a peer in the tests, brings opencv-python, which needs libGL and overwrites the headless build's files.
$(VENV)/installed: $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install --no-compile --editable ".[dev]"
	"$(BIN)/pip" uninstall --yes opencv-python
	"$(BIN)/pip" install --no-compile --force-reinstall --no-deps opencv-python-headless
	touch $@ $(VENV)/demo
