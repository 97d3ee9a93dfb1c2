# make        installs what the build lacks, and builds build/bitflock
# make demo   trains and quantizes a small model on Fashion-MNIST
# make check  runs the unit tests and one short case of each command
# make test   runs all tests
# make lint   checks format, clang-tidy, ruff and mypy; `make format` rewrites the format
# make test-arm  runs the kernels' tests on an emulated Arm CPU
# make wheel  builds the manylinux wheel into dist/; TORCH=2.16 builds it for one PyTorch only
# make dist   also builds the source package, and checks both
# make fuzz   fuzzes the parsers under sanitizers
# make gpu-check  packs a folder that checks the CUDA path on a machine with a GPU
# make bench  measures speed and memory; `make bench-faults` disturbs runs and times their ends
#
# TORCH_ROOT=DIR uses an existing PyTorch (its `torch` folder) or LibTorch instead of downloading
# one. The choice is remembered in build/.

TORCH_ROOT ?= $(shell cat build/torch-root 2>/dev/null)
PYTHON ?= python3
WERROR ?= OFF
TORCH =
JOBS ?= $(shell nproc)
VENV := .venv/bin
RELEASE := JOBS=$(JOBS) build/release/venv/bin/python
BENCHMARKS ?= training_speed.py chart.py "training_speed.py --avx2" training_memory.py \
  calibration_speed.py calibration_memory.py scaling.py data_scale.py detection_speed.py \
  codebook_speed.py codec_speed.py limits.py

SETUP = PYTHON="$(PYTHON)" TORCH_ROOT="$(TORCH_ROOT)" WERROR="$(WERROR)" tools/setup.sh

.PHONY: all test-tools all-tools demo check test test-arm lint format release-tools wheel dist fuzz bench bench-faults gpu-check clean
.NOTPARALLEL:

all:
	@$(SETUP) build
	cmake --build build --parallel $(JOBS)

test-tools:
	@$(SETUP) check

all-tools:
	@$(SETUP) all

demo: all
	@tools/install-packages.sh dataset-fashion-mnist
	@tools/demo.sh

check: test-tools
	cmake --build build --parallel $(JOBS) --target all unit_tests
	build/unit_tests --gtest_brief=1
	$(VENV)/python -m pytest tests/test_repository.py tests/commands/test_each_command.py

# More pytest processes than cores, since many tests wait for timeouts.
test: all-tools
	cmake --build build --parallel $(JOBS) --target all unit_tests gpu_tests file_faults test_device
	build/unit_tests --gtest_brief=1
	build/gpu_tests --gtest_brief=1
	$(VENV)/python -m pytest --numprocesses=3 --dist=loadfile

test-arm:
	WERROR=$(WERROR) JOBS=$(JOBS) tools/arm/test.sh

lint: all-tools
	cmake --build build --target tensorboard.pb.h schema/onnx-ml.pb.h
	$(VENV)/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy
	$(VENV)/mypy --python-version 3.10 python
	$(VENV)/python tools/tidy.py

format: all-tools
	$(VENV)/clang-format -i $(CXX_FILES)
	$(VENV)/ruff format

release-tools:
	@PYTHON="$(PYTHON)" tools/release/setup.sh

wheel: release-tools
	$(RELEASE) tools/release/make_wheel.py $(TORCH)

dist: wheel
	$(RELEASE) -m build --sdist --no-isolation --outdir dist
	$(RELEASE) tools/release/check.py $(TORCH)

fuzz: test-tools all
	$(VENV)/python tools/fuzz.py

bench: export CUDA_VISIBLE_DEVICES =
bench: all-tools all
	@tools/install-packages.sh linux-perf
	$(VENV)/python -m pip install --quiet --requirement tools/requirements-bench.txt
	@missed=0; for script in $(BENCHMARKS); do $(VENV)/python bench/$$script || missed=1; done; exit $$missed

bench-faults: test-tools all
	cmake --build build --target file_faults
	$(VENV)/python bench/watch_cost.py
	$(VENV)/python bench/chaos.py

gpu-check: all-tools all
	cmake --build build --parallel $(JOBS) --target gpu_tests test_device
	$(VENV)/python bench/pack_gpu_check.py

clean:
	rm -rf build dist

CXX_FILES = $$(find bitflock cpp examples fuzz tests -name '*.cpp' -o -name '*.cu' -o -name '*.h')
