PYTHON ?= python3
BIN := .venv/bin
# The release that CI tests. `make test TORCH=torch==2.11.0` tries another in a fresh .venv.
TORCH ?= torch==2.13.0
TRITON ?= triton==3.6.0

# Many tests start a process, which would otherwise compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE
# The tests' workers share cores, where a thread that spins takes time from another.
test: export OMP_WAIT_POLICY = passive
test: export OPENBLAS_NUM_THREADS = 1

.PHONY: demo test lint clean

demo: .venv/installed
	$(BIN)/sparsa demo

test: lint
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile "$(TORCH)" -e .
	touch $@

# CPU builds of torch bring no Triton, and it has wheels for Linux alone.
.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install -q --no-compile -e ".[dev]"
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/python -m pip install -q --no-compile "$(TRITON); sys_platform == 'linux'"
	touch $@

clean:
	rm -rf .venv dist .mypy_cache .ruff_cache .pytest_cache
