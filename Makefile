PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: .venv/.installed
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/.installed
	.venv-bench/bin/attnkit bench $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/triton-3.6 "triton==3.6.0; sys_platform == 'linux'"
	touch $@

.venv-bench/.installed: pyproject.toml constraints.txt benchmarks/peers.txt benchmarks/peers-no-deps.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet -c constraints.txt -e ".[plot]" -r benchmarks/peers.txt
	.venv-bench/bin/pip install --quiet -c constraints.txt --no-deps -r benchmarks/peers-no-deps.txt
	touch $@
