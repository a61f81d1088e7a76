PYTHON ?= python3
EXTRAS ?= dev

.PHONY: run check test cuda lint screenshots docs gpu-kit

run: .venv-run/installed
	@.venv-run/bin/mltop $(ARGS)

# Without cached bytecode, each worker takes three times as long to collect the tests.
check: export PYTHONDONTWRITEBYTECODE =
check: export MLTOP_PROPERTIES = few
check: lint
	.venv/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not live and not slow' $(ARGS)

test: .venv/installed-$(EXTRAS)
	.venv/bin/pytest $(ARGS)

# PyTorch's CUDA build (5.5 GB), for the tests on simulated GPUs. Without it they skip.
cuda: .venv-cuda/installed

lint: .venv/installed-$(EXTRAS)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

screenshots: .venv/installed-$(EXTRAS)
	.venv/bin/python -m tools.screenshots

docs: .venv/installed-$(EXTRAS)
	.venv/bin/python -m tools.reference

gpu-kit: .venv/installed-$(EXTRAS)
	.venv/bin/python -m tools.gpu_kit.build $(ARGS)

# Running mltop should not wait for PyTorch, which only the tests need, to be downloaded.
.venv-run/installed: pyproject.toml
	$(PYTHON) -m venv .venv-run
	.venv-run/bin/pip install --quiet --editable .
	touch $@

.venv/installed-$(EXTRAS): pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

.venv-cuda/installed: tests/standin/cuda/requirements.txt
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet --requirement $<
	touch $@
