# PYTHON makes the virtual environment. If it has a Paddle, that one is used.
PYTHON ?= python3
VENV := .venv
EXTRAS := test,lint
MAKEFLAGS += --no-print-directory
IN_VENV := . $(VENV)/bin/activate &&
PIP := $(IN_VENV) pip install --quiet
SOURCES = $(shell find custom_ops spmd_rules benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu*')
SDIST := $(CURDIR)/build/fused_rope_paddle.tar.gz
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 8

.PHONY: build test test-peers test-install test-paddle-2.6 demo generate bench lint format \
	check-cuda sanitize clean FORCE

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

# The sdist, installed into a clean environment that has no Paddle.
test-install: $(SDIST)
	scripts/check_install.sh "$(PYTHON)" build/clean $(SDIST)

# The same beside a GPU build of Paddle, then the tests on what was installed. It needs nvcc, no GPU.
test-paddle-2.6: $(SDIST)
	CUDAARCHS=$${CUDAARCHS:-90} CMAKE_ARGS=-DFUSED_ROPE_WERROR=ON scripts/check_install.sh \
		"$(PYTHON)" build/paddle-2.6 "$(SDIST)[test]" paddlepaddle-gpu==2.6.2 setuptools
	build/paddle-2.6/bin/python -m pytest $(PYTEST_ARGS) -m "not download"

# Compiles the glue for a GPU build of the Paddle in $(VENV), which may itself be a CPU build.
check-cuda: $(VENV)/ready
	$(IN_VENV) cmake -S . -B build/cuda -G "Unix Makefiles" -DFUSED_ROPE_COMPILE_CUDA=ON \
		-DFUSED_ROPE_WERROR=ON -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python
	$(MAKE) -C build/cuda custom_ops/device.cc.o

sanitize: $(VENV)/ready
	$(IN_VENV) scripts/sanitize.sh $(PYTEST_ARGS)

$(SDIST): $(VENV)/ready FORCE
	rm -rf build/sdist
	$(IN_VENV) python -m build --quiet --sdist --no-isolation --outdir build/sdist
	mv build/sdist/*.tar.gz $@

FORCE:

clean:
	rm -rf build python/*.egg-info python/fused_rope_paddle/*.so python/fused_rope_paddle/build_info.json

$(VENV)/ready: pyproject.toml
	scripts/make_venv.sh "$(PYTHON)" $(VENV)
	$(PIP) "setuptools>=77" "cmake>=3.24"
	$(PIP) --no-build-isolation --editable ".[$(EXTRAS)]"
	touch $@
