PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test test-toolkits test-oldest compile-oldest lint bench gpu-report

demo: .venv/base
	$(BIN)/gpueval demo

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

# Models of the real toolkits, in an environment of their own: they bring another build of OpenCV.
test-toolkits: .venv-toolkits/ready
	OMP_NUM_THREADS=1 .venv-toolkits/bin/python $(PYTEST) -m toolkit tests/toolkits

.venv-toolkits/ready: pyproject.toml
	$(PYTHON) -m venv .venv-toolkits
	.venv-toolkits/bin/python -m pip install --quiet -e '.[toolkits]'
	.venv-toolkits/bin/python -m pip install --quiet --no-deps mmpose==1.3.2 mmdet3d==1.4.0
	touch $@

# The oldest supported stack, installed as the Docker image installs it.
test-oldest: .venv-oldest/ready
	OMP_NUM_THREADS=1 .venv-oldest/bin/python $(PYTEST) --sm 61

# The kernels as compiled for the GTX 1080 Ti by that stack's Triton, without installing its torch.
OLDEST := PYTHONPATH=.venv/oldest-triton $(BIN)/python
compile-oldest: .venv/dev .venv/oldest-triton
	$(OLDEST) -c 'import triton; assert triton.__version__ == "3.3.1"'
	OMP_NUM_THREADS=1 $(OLDEST) $(PYTEST) --sm 61 -m '(triton_on_cpu or full_size) and not gpu'
	$(OLDEST) -m pytest -q tests/kernels/test_proofs.py -k 'compiles and 61'
	$(OLDEST) -m gpueval doctor --device cpu

# Every GPU proof and benchmark on this machine's card, as one file.
gpu-report: .venv/dev
	$(BIN)/python -m benchmarks.gpu_report

.venv/oldest-triton: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --constraint docker/pascal.txt --target $@ triton==3.3.1 numpy

.venv-oldest/ready: pyproject.toml docker/install.sh docker/pascal.txt
	$(PYTHON) -m venv .venv-oldest
	PATH="$$PWD/.venv-oldest/bin:$$PATH" docker/install.sh pascal -e '.[dev]'
	touch $@

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# An environment of its own: vot-toolkit brings another build of OpenCV. Of mmdet3d only one folder is imported.
bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet -e '.[bench]'
	.venv-bench/bin/python -m pip install --quiet --no-deps mmdet3d==1.4.0
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps tidecv
	touch $@ .venv/base
