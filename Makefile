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
# Extras of pyproject.toml. Each has an environment, and its tests are tests/peers/test_<peer>*.py.
PEERS := paddleformers paddlenlp paddlex transformers
MORE_TESTS_transformers := tests/peers/test_diffusers*.py

.PHONY: build test test-peers $(PEERS:%=test-%) test-install test-paddle-2.6 demo generate \
	finetune bench lint format check-cuda sanitize clean FORCE

build: $(VENV)/ready
	$(IN_VENV) python setup.py --quiet build_ext --inplace

test: build
	$(IN_VENV) python -m pytest $(PYTEST_ARGS)

test-peers: $(PEERS:%=test-%)

# Without plugins, as those of $(VENV) may not suit the versions that a peer brings.
$(PEERS:%=test-%): test-%: build build/peers/%/ready
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 build/peers/$*/bin/python -m pytest \
		$(wildcard tests/peers/test_$**.py $(MORE_TESTS_$*))

demo: build
	$(IN_VENV) python -m examples.launch 2 examples.train_sharded

generate: build
	$(IN_VENV) python -m examples.generate

finetune: build build/peers/paddleformers/ready
	build/peers/paddleformers/bin/python -m examples.finetune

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

# A peer's environment shares the Paddle of $(VENV) and the compiled package, so it builds nothing.
build/peers/%/ready: $(VENV)/ready
	scripts/make_venv.sh $(VENV)/bin/python $(@D)
	echo $(CURDIR)/python > $$(echo $(@D)/lib/python*/site-packages)/checkout.pth
	$(IN_VENV) python -c 'from importlib.metadata import requires; \
		print(*requires("fused-rope-paddle"), sep="\n")' \
		| sed -n 's/; extra == "$*"$$//p' > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --no-compile -r $(@D)/requirements.txt ml_dtypes pytest
	touch $@
