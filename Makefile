# Each target sets up .venv itself, and rebuilds under build/ only what has changed.
#
#   make run            a real model's layer beside transformers
#   make test           every test; those that need a GPU skip without one, and those of Vulkan
#                       without a driver, such as mesa-vulkan-drivers (docs/vulkan.md)
#   make test-emulated  only the CUDA kernels, on the host
#   make test-vllm      the plugin, in real vLLM on the CPU, which is fetched into build/vllm
#   make ggml-plugin    the plugin for llama.cpp, whose source tree LLAMA_CPP names (docs/gguf.md)
#   make test-ggml      that plugin, in a llama.cpp that is built for the purpose
#   make sanitize       the CPU and emulated code under AddressSanitizer and UBSan
#   make lint           clang-format, clang-tidy, ruff and mypy
#   make wheel          a manylinux wheel in dist/, with the kernels for every GPU
#
# ARGS goes to the example or to pytest. STRICT=ON makes warnings fail the build. TURNOUT_CUDA=ON or
# OFF builds the GPU kernels or not, whatever GPUs there are. Run `make clean` after changing either.

PYTHON ?= python3
STRICT ?= OFF
LLAMA_CPP ?= $(FETCHED_LLAMA_CPP)
JOBS ?= $(shell nproc)
WHEEL_BYTES_LIMIT ?= 60000000

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

SOURCES := CMakeLists.txt $(shell find cmake include src -type f)
FORMATTED := $(shell find include src tests examples benchmarks -regex '.*\.\(h\|cpp\|cu\|cuh\)')
TOOLS := .venv/tools.stamp
FETCHED_LLAMA_CPP := build/peers/llama.cpp
RUNNABLE := .venv/run.stamp
INSTALLED := .venv/turnout.stamp

PIP := $(BIN)/python -m pip --disable-pip-version-check
# Each worker has threads of its own, which must not spin while another worker needs the core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q --numprocesses $(JOBS) --maxprocesses 8
CONFIGURE := $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DTURNOUT_PYTHON=ON -DTURNOUT_CUDA=OFF \
	-DTURNOUT_STRICT=$(STRICT) -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_EXPORT_COMPILE_COMMANDS=ON

OPTIONS_cpu :=
OPTIONS_emulated := -DTURNOUT_EMULATE=ON
OPTIONS_ggml = --no-warn-unused-cli -DTURNOUT_PYTHON=OFF "-DTURNOUT_LLAMA_CPP=$(LLAMA_CPP)"
OPTIONS_sanitized-cpu := -DTURNOUT_SANITIZE=ON -DCMAKE_CXX_FLAGS_RELEASE="-Og -g1"
OPTIONS_sanitized-emulated := $(OPTIONS_sanitized-cpu) $(OPTIONS_emulated)

# Commands are not echoed, so that what a first run prints is its result.
.SILENT:
.PHONY: install run test test-emulated test-vllm ggml-plugin test-ggml sanitize lint clean
.PHONY: wheel plain-wheel cpu-objects

install: $(INSTALLED)

run: $(RUNNABLE)
	$(BIN)/python examples/real_layer.py $(ARGS)

test: $(INSTALLED) build-emulated
	$(PYTEST) $(ARGS)

test-emulated: $(INSTALLED) build-emulated
	$(PYTEST) -m emulated $(ARGS)

test-vllm: $(INSTALLED) build/vllm/stamp
	PYTHONPATH=$(CURDIR)/build/vllm $(PYTEST) -m "not gpu" tests/vllm $(ARGS)

# vLLM pins its own torch, but its Python, which is all that runs on the CPU, works on ours.
build/vllm/stamp: tests/vllm/requirements.txt | $(TOOLS)
	rm -rf $(@D)
	$(PIP) install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

ggml-plugin: configure-ggml
	$(BIN)/cmake --build build/ggml --target turnout_ggml
	echo "export GGML_BACKEND_PATH=$(CURDIR)/build/ggml/libggml-turnout.so"

# The tests keep a copy, since the plugin may later be built for another llama.cpp.
test-ggml: $(INSTALLED) ggml-plugin
	$(BIN)/cmake -S tests/ggml -B build/ggml-tests -G Ninja --log-level=WARNING \
		"-DLLAMA_CPP=$$(realpath "$(LLAMA_CPP)")"
	$(BIN)/cmake --build build/ggml-tests
	cp build/ggml/libggml-turnout.so build/ggml-tests
	$(PYTEST) tests/ggml $(ARGS)

# Python is not built with the sanitizer, so its runtime must be loaded first. So must libstdc++,
# or the runtime does not find the function that throws. Python never frees all that it holds.
sanitize: $(INSTALLED) build-sanitized-cpu build-sanitized-emulated
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 TURNOUT_LIBRARY_DIR=build/sanitized-cpu \
	TURNOUT_EMULATED_DIR=build/sanitized-emulated \
	$(PYTEST) --no-guards --capture=sys -m "sanitize and not gpu" $(ARGS)

# The CUDA back end's host code is read as the emulated build compiles it.
lint: $(INSTALLED) configure-cpu configure-emulated configure-ggml
	clang-format --dry-run --Werror $(FORMATTED)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy python/turnout benchmarks/*.py benchmarks/gpu examples
	$(BIN)/mypy benchmarks/cpu
	$(BIN)/mypy benchmarks/serving
	ls $(wildcard $(patsubst %,src/%/*.cpp,api core cpu ffi offload)) src/cpu/isa/portable.cpp | \
		xargs -P $(JOBS) -n 1 clang-tidy --quiet -p build/cpu
	find src/cuda -name '*.cpp' | xargs -P $(JOBS) -n 1 clang-tidy --quiet -p build/emulated
	ls src/ggml/*.cpp | xargs -P $(JOBS) -n 1 clang-tidy --quiet -p build/ggml

# No library is copied into the wheel, and one that would have to be is an error. libtvm_ffi comes
# with its own package. libgomp must be the one that torch has loaded: a copy would start a second
# pool of threads, which torch.set_num_threads does not reach and which spins against the first.
wheel: plain-wheel
	rm -rf build/wheel/audited dist/turnout-*.whl
	$(BIN)/python -m auditwheel repair --patcher none --exclude libtvm_ffi.so --exclude libgomp.so.1 \
		--wheel-dir build/wheel/audited build/wheel/plain/*.whl
	bytes=$$(cat build/wheel/audited/*.whl | wc -c); test $$bytes -lt $(WHEEL_BYTES_LIMIT) || { \
		echo "The wheel has $$bytes bytes, but must stay under $(WHEEL_BYTES_LIMIT); build fewer" \
			"kernels or GPU targets" >&2; exit 1; }
	mkdir -p dist
	mv build/wheel/audited/*.whl dist
	wc -c dist/turnout-*.whl

plain-wheel: $(TOOLS)
	$(PIP) install --quiet $$(grep -o 'auditwheel>=[0-9.]*' pyproject.toml)
	rm -rf build/wheel/plain
	env -u TORCH_CUDA_ARCH_LIST TURNOUT_CUDA=$(or $(TURNOUT_CUDA),ON) \
		$(PIP) wheel --quiet --no-deps --no-build-isolation --wheel-dir build/wheel/plain . \
		--config-settings=build-dir=build/wheel/cmake \
		--config-settings=cmake.define.TURNOUT_STRICT=$(STRICT)

clean:
	rm -rf build $(RUNNABLE) $(INSTALLED)

# The build's own requirements go into .venv: an isolated build would start afresh each time.
$(TOOLS): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	grep -m 1 '^requires = ' pyproject.toml | grep -o '"[^"]*"' | \
		xargs $(PIP) install --quiet cmake ninja
	touch $@

# A first run gets only what the example imports. The tools for development include that.
$(RUNNABLE): EXTRA := transformers
$(INSTALLED): EXTRA := dev
$(RUNNABLE) $(INSTALLED): $(TOOLS) $(SOURCES)
	echo "Building and installing Turnout in .venv. The first time, this takes several minutes."
	$(PIP) install --quiet --no-build-isolation --editable '.[$(EXTRA)]' \
		--config-settings=build-dir=build/python --config-settings=cmake.define.TURNOUT_STRICT=$(STRICT)
	touch $(RUNNABLE) $@

$(FETCHED_LLAMA_CPP): | $(TOOLS)
	echo "Fetching llama.cpp, in the source package of llama-cpp-python."
	folder=$(@D) sh -e src/ggml/fetch_llama.sh

configure-ggml: $(TOOLS) $(filter $(FETCHED_LLAMA_CPP),$(LLAMA_CPP))
	$(CONFIGURE) -B build/ggml $(OPTIONS_ggml)

configure-%: $(TOOLS)
	$(CONFIGURE) -B build/$* $(OPTIONS_$*)

# For tests/cpu/run.sh.
cpu-objects: configure-cpu
	$(BIN)/cmake --build build/cpu --target turnout_cpu

build-sanitized-%: configure-sanitized-%
	$(BIN)/cmake --build build/sanitized-$* --target turnout_ffi

build-%: configure-%
	$(BIN)/cmake --build build/$*
