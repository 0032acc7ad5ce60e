PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
BIN := .venv/bin
ONE_THREAD := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE
WITHOUT_TRANSFORMERS := tests/backends tests/distributed tests/fuzz tests/ops tests/runtime
TRANSFORMERS_4 := transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2

.PHONY: demo test test-oldest fuzz lint docs bench

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: .venv/.installed
	$(ONE_THREAD) $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# transformers needs Python 3.11, so what imports it is left out. That torch may hang as it destroys a Gloo group.
test-oldest: .venv-oldest/.installed
	$(ONE_THREAD) .venv-oldest/bin/python -m pytest -n 2 --dist worksteal $(WITHOUT_TRANSFORMERS) -k "not under_torchrun" $(ARGS)

fuzz: .venv/.installed
	$(ONE_THREAD) $(BIN)/python -m tests.fuzz $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/mkdocs build --strict

bench: .venv-bench/.installed .venv-bench/.built
	.venv-bench/bin/attnkit bench $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/triton-3.6 "triton==3.6.0; sys_platform == 'linux'"
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/transformers-4 $(TRANSFORMERS_4)
	touch $@

# That torch brings a Triton older than the GPU backend needs.
.venv-oldest/.installed: pyproject.toml constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet -c constraints-oldest.txt -e ".[plot,test]"
	.venv-oldest/bin/pip uninstall --quiet --yes triton
	touch $@

.venv-bench/.installed: pyproject.toml constraints.txt benchmarks/peers.txt benchmarks/peers-no-deps.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet -c constraints.txt -e ".[plot]" -r benchmarks/peers.txt
	.venv-bench/bin/pip install --quiet -c constraints.txt --no-deps -r benchmarks/peers-no-deps.txt
	touch $@

# llama.cpp is compiled for this CPU, so no cached wheel will do. Its package forces on a library that it never loads,
# which would double the time. Without a C++ compiler, the bench goes on and lists llama.cpp as skipped.
.venv-bench/.built: benchmarks/peers-from-source.txt | .venv-bench/.installed
	echo 'set(LLAMA_BUILD_COMMON OFF)' > .venv-bench/llama.cmake
	-CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE='$(CURDIR)/.venv-bench/llama.cmake'" \
		.venv-bench/bin/pip install --quiet --no-cache-dir -c constraints.txt -r $< && touch $@
