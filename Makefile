PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: run test lint gpu-check install

run: install
	@test -e .git || .venv/bin/dvc config --local core.no_scm true
	@.venv/bin/dvc repro
	@echo "To use yoloforge and dvc directly: source .venv/bin/activate"

# Two files run at a time, so idle threads must not spin.
test: install
	OMP_WAIT_POLICY=PASSIVE .venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# It installs nothing: without .venv, it takes this machine's own Python and PyTorch.
DATA ?= ../shared/datasets/aquarium
RESULTS ?= reports/gpu-check.json
gpu-check: export YOLOFORGE_WEIGHTS ?= $(realpath ../shared/weights)
gpu-check:
	@env $(PYTHON) benchmarks/gpu_check.py "$(DATA)" "$(RESULTS)"

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info[:2] in ((3, 11), (3, 12)) or sys.exit("yoloforge needs Python 3.11 or 3.12: make PYTHON=python3.12")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	@echo "Installing the pinned dependencies. This takes a few minutes and about 8 GB."
	.venv/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# On all cores, where pip would use one. Some libraries ship files that are not meant to compile.
	@.venv/bin/python -W ignore -m compileall -qq -j 0 -x '/(tests?|examples)/' .venv/lib src >/dev/null 2>&1 || true
	@.venv/bin/python -m yoloforge.integrations.fiftyone.database
	@touch $@
