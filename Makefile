# Everything goes into .venv. Only Python 3.11 or later, make and git are needed.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# One environment holds one CUDA, so the extra follows PyTorch's.
CUDA_EXTRA := import torch; print("cuda13" if str(torch.version.cuda).startswith("13") else "cuda")

.PHONY: demo setup test lint benchmark gpu-check

demo: .venv/base
	$(BIN)/bittrue demo

setup: .venv/all

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/python -m benchmarks.speed

# It installs nothing. Without .venv, it takes PYTHON as it is.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --no-compile --editable .
	touch $@

.venv/all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[cluster,pnr,train,test]'
	[ "$$(uname)" = Darwin ] || $(INSTALL) --editable ".[$$($(BIN)/python -c '$(CUDA_EXTRA)')]"
	touch $@ .venv/base
