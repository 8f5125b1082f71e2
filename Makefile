PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-oldest lint bench

demo: .venv/base
	$(BIN)/gpueval demo

test: .venv/dev
	$(BIN)/python -m pytest -q

# The oldest supported stack, installed as the Docker image installs it.
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python -m pytest -q

.venv-oldest/ready: pyproject.toml docker/install.sh
	$(PYTHON) -m venv .venv-oldest
	PATH="$$PWD/.venv-oldest/bin:$$PATH" docker/install.sh pascal -e '.[dev]'
	touch $@

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@ .venv/base
