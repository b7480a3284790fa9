# PYTHON makes the virtual environment. If it has a Paddle, that one is used.
PYTHON ?= python3
VENV := .venv
EXTRAS := test,lint
MAKEFLAGS += --no-print-directory
IN_VENV := . $(VENV)/bin/activate &&
PIP := $(IN_VENV) pip install --quiet
SOURCES = $(shell find custom_ops spmd_rules benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu*')

.PHONY: build test test-peers demo generate bench lint format check-cuda clean

build: $(VENV)/ready
	$(IN_VENV) python setup.py --quiet build_ext --inplace

test: build
	$(IN_VENV) python -m pytest $(PYTEST_ARGS)

test-peers:
	for peer in transformers paddleformers; do \
		$(MAKE) test VENV=build/$$peer EXTRAS=test,$$peer PYTEST_ARGS=tests/peers/test_$$peer.py || exit; \
	done

demo: build
	$(IN_VENV) python -m examples.launch 2 examples.train_sharded

generate: build
	$(IN_VENV) python -m examples.generate

bench: build
	$(IN_VENV) python -m benchmarks $(BENCH_ARGS)

lint: $(VENV)/ready
	$(IN_VENV) ruff check
	$(IN_VENV) ruff format --check
	$(IN_VENV) mypy
	@$(IN_VENV) clang-format --dry-run --Werror $(SOURCES)

format: $(VENV)/ready
	$(IN_VENV) ruff check --fix-only --quiet
	$(IN_VENV) ruff format --quiet
	@$(IN_VENV) clang-format -i $(SOURCES)

# Compiles the CUDA kernels and their glue. It needs nvcc, but neither a GPU nor a GPU Paddle.
check-cuda: $(VENV)/ready
	$(IN_VENV) cmake -S . -B build/cuda -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python \
		-DFUSED_ROPE_COMPILE_CUDA=ON -DFUSED_ROPE_WERROR=ON
	$(IN_VENV) cmake --build build/cuda --parallel $$(nproc) --target fused_rope_ops

clean:
	rm -rf build python/*.egg-info python/fused_rope_paddle/*.so python/fused_rope_paddle/build_info.json

$(VENV)/ready: pyproject.toml
	scripts/make_venv.sh "$(PYTHON)" $(VENV)
	$(PIP) "setuptools>=77" "cmake>=3.24"
	$(PIP) --no-build-isolation --editable ".[$(EXTRAS)]"
	touch $@
