PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
WORKERS ?= 2
SOURCES := pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test lint benchmarks asan

demo: $(VENV)/installed
	"$(BIN)/steelblocks" info
	"$(BIN)/steelblocks" bench
	mkdir -p build
	"$(BIN)/python" examples/draw_scratch.py build/scratch.png
	"$(BIN)/steelblocks" predict build/scratch.png

# Each worker has one thread, so that the workers do not fight over the cores.
test: $(VENV)/installed
	OMP_NUM_THREADS=1 "$(BIN)/pytest" -n $(WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/installed
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"

benchmarks: $(VENV)/installed
	"$(BIN)/pytest" benchmarks --benchmark-columns=median,iqr,rounds $(ARGS)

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

# Ultralytics, a peer in the tests, brings opencv-python, which needs libGL and overwrites the headless build's files.
$(VENV)/installed: $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install --no-compile --editable ".[dev]"
	"$(BIN)/pip" uninstall --yes opencv-python
	"$(BIN)/pip" install --no-compile --force-reinstall --no-deps opencv-python-headless
	touch $@
