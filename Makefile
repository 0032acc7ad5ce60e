PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
BIN := .venv/bin
ONE_THREAD := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE
WITHOUT_TRANSFORMERS := tests/backends tests/distributed tests/fuzz tests/ops tests/runtime
TRANSFORMERS_4 := transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
WINDOWS := $(CURDIR)/.venv-windows
WINDOWS_PIP := $(PYTHON) -m pip install --quiet --no-compile --only-binary=:all: \
	--platform win_amd64 --python-version 3.11 --target .venv-windows/Lib/site-packages
# pip reads dependencies as the host would, and would give torch those of Linux. So they are listed here.
WINDOWS_PACKAGES := filelock fsspec jinja2 networkx sympy colorama numba platformdirs rich expecttest hypothesis pytest
# Wine lacks parts of the C library, and what Intel's OpenMP needs to pin threads. Its installers and debugger stay off.
WINE_SETTINGS := WINEPREFIX="$(WINDOWS)/wine" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe=" KMP_AFFINITY=disabled
WINE_PYTHON := $(WINE_SETTINGS) PYTHONPATH="Z:$(CURDIR)/src" OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE wine "$(WINDOWS)/python.exe" -u
ARM := $(CURDIR)/.venv-arm
ARM_PIP := $(PYTHON) -m pip install --quiet --no-compile --only-binary=:all: --python-version 3.11 \
	$(foreach glibc,_2_28 _2_27 2014,--platform manylinux$(glibc)_aarch64) --target .venv-arm/lib/python3.11/site-packages
ARM_PACKAGES := filelock fsspec jinja2 networkx sympy numba platformdirs rich typer expecttest hypothesis pytest
# With BF16 and I8MM, with the dot product alone, and with neither. qemu is far slower with SVE or signed pointers.
ARM_CPUS := max,sve=off,pauth=off neoverse-n1 cortex-a72
ARM_PYTHON := $(ONE_THREAD) PYTHONPATH=src qemu-aarch64 -cpu $$cpu -L "$(ARM)/aarch64-conda-linux-gnu/sysroot" \
	"$(ARM)/bin/python3.11" -m tests.support.cross $(BIN)/python
# The torch that is pinned for .venv may be a CPU build, and a CUDA build chooses its own Triton.
GPU_TORCH ?= torch
GPU_PYTHON ?= .venv-gpu/bin/python
GPU_STEPS := gpu-test gpu-bench gpu-test-untried gpu-tune

.PHONY: demo test test-oldest test-newest test-windows test-arm fuzz lint docs bench wheel has-gpu $(GPU_STEPS)

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: .venv/.installed
	$(ONE_THREAD) $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# transformers needs Python 3.11, so what imports it is left out. That torch may hang as it destroys a Gloo group.
test-oldest: .venv-oldest/.installed
	$(ONE_THREAD) .venv-oldest/bin/python -m pytest -n 2 --dist worksteal $(WITHOUT_TRANSFORMERS) -k "not under_torchrun" $(ARGS)

# .venv holds the older Triton and transformers that some tests load.
test-newest: .venv/.installed .venv-newest/.installed
	$(ONE_THREAD) ATTNKIT_TRITON_3_6="$(CURDIR)/.venv/triton-3.6" .venv-newest/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

# Python under Wine needs pipes for its standard streams.
test-windows: SHELL := bash
test-windows: .SHELLFLAGS := -o pipefail -c
test-windows: .venv-windows/.installed
	: | $(WINE_PYTHON) -m attnkit.cli selftest 2>&1 | cat
	: | $(WINE_PYTHON) -m attnkit.cli bench D4 N3 --rounds 1 2>&1 | cat
	: | $(WINE_PYTHON) -m pytest $(or $(ARGS),@tests/portable.txt) 2>&1 | cat

test-arm: .venv/.installed .venv-arm/.installed
	set -e; for cpu in $(ARM_CPUS); do \
		$(ARM_PYTHON) attnkit.cli selftest; \
		$(ARM_PYTHON) pytest $(or $(ARGS),@tests/arm.txt); \
	done

fuzz: .venv/.installed
	$(ONE_THREAD) $(BIN)/python -m tests.fuzz $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/mkdocs build --strict

wheel: .venv/.installed
	$(BIN)/python tools/build_wheel.py $(ARGS)

bench: .venv-bench/.installed .venv-bench/.built
	.venv-bench/bin/attnkit bench $(ARGS)

$(GPU_STEPS): gpu-%: $(if $(filter .venv-gpu/%,$(GPU_PYTHON)),.venv-gpu/.installed)
	PYTHONPATH="$(CURDIR)/src" $(GPU_PYTHON) tools/check_gpu.py $* $(ARGS)

# Asked before several GB are downloaded.
has-gpu:
	@nvidia-smi --list-gpus 2> /dev/null || { echo "This step needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "transformers needs Python 3.11: name one in PYTHON=")'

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

# No pins: what a user's pip installs today. Delete the folder to get later releases.
.venv-newest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet -e ".[dev]"
	.venv-newest/bin/pip list | grep -E "^(torch|triton|transformers|numba) "
	touch $@

.venv-gpu/.installed: pyproject.toml constraints.txt | has-gpu
	$(PYTHON) -m venv .venv-gpu
	grep -vE "^(torch|triton)==" constraints.txt > .venv-gpu/constraints.txt
	.venv-gpu/bin/pip install --quiet $(GPU_TORCH)
	.venv-gpu/bin/pip install --quiet -c .venv-gpu/constraints.txt -e ".[gpu,transformers,test]"
	touch $@

# The newest Typer needs pydantic, which needs a library that Wine 8 lacks.
.venv-windows/.installed: constraints.txt
	rm -rf .venv-windows
	micromamba create --quiet --yes --prefix "$(WINDOWS)" --platform win-64 -c conda-forge python=3.11
	$(WINDOWS_PIP) -c constraints.txt --no-deps torch
	$(WINDOWS_PIP) -c constraints.txt $(WINDOWS_PACKAGES)
	$(WINDOWS_PIP) typer==0.20.0
	$(WINE_SETTINGS) wineboot --init
	$(WINE_SETTINGS) winecfg -v win10
	touch $@

# Later wheels of torch for Arm need CUDA's libraries.
.venv-arm/.installed: constraints.txt
	rm -rf .venv-arm
	micromamba create --quiet --yes --prefix "$(ARM)" --platform linux-aarch64 -c conda-forge python=3.11 sysroot_linux-aarch64=2.28
	$(ARM_PIP) --no-deps torch==2.9.1
	$(ARM_PIP) -c constraints.txt $(ARM_PACKAGES)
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
