# PYTHON makes the virtual environment. If it has a Paddle, that one is used.
PYTHON ?= python3
VENV := .venv
EXTRAS := test,onnx,lint
MAKEFLAGS += --no-print-directory
IN_VENV := . $(VENV)/bin/activate &&
PIP := $(IN_VENV) pip install --quiet
SOURCES = $(shell find custom_ops spmd_rules benchmarks examples tests/kernels -name '*.h' -o -name '*.cc' -o -name '*.cu*')
SDIST := $(CURDIR)/build/fused_rope_paddle.tar.gz
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 8
# Extras of pyproject.toml. Each has an environment, and its tests are tests/peers/test_<peer>*.py.
PEERS := paddleformers paddlenlp paddlex transformers
# Of these only single classes are tested, which need none of their many dependencies.
BARE_paddlenlp := ppdiffusers==0.29.0 paddlespeech==1.5.0
MORE_TESTS_transformers := tests/peers/test_diffusers*.py
# Older CPU builds of Paddle 3. Each has a target, such as test-paddle-3.2.2, which needs nvcc.
PADDLES := 3.0.0 3.1.1 3.2.2

.PHONY: build test test-slow test-peers $(PEERS:%=test-%) test-install test-paddles test-paddle-2.6 \
	$(PADDLES:%=test-paddle-%) test-two-gpus demo generate finetune bench lint format check-layout \
	check-sass sanitize clean FORCE

build: $(VENV)/ready
	$(IN_VENV) python setup.py --quiet build_ext --inplace

test: build
	$(IN_VENV) python -m pytest -m "not slow" $(PYTEST_ARGS)

test-slow: build
	$(IN_VENV) python -m pytest -m slow $(PYTEST_ARGS)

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
	@$(IN_VENV) if command -v actionlint > /dev/null; then actionlint .github/workflows/*.yml; \
		else echo "The workflow was not checked: actionlint is not installed."; fi

format: $(VENV)/ready
	$(IN_VENV) ruff check --fix-only --quiet
	$(IN_VENV) ruff format --quiet
	@$(IN_VENV) clang-format -i $(SOURCES)

# The sdist, installed into a clean environment that has no Paddle.
test-install: $(SDIST)
	scripts/check_install.sh "$(PYTHON)" build/clean $(SDIST)

test-paddles: test test-slow $(PADDLES:%=test-paddle-%) test-paddle-2.6

# Installs the sdist beside the Paddle $(1), then tests what was installed. Before Paddle 3.3, fleet
# reads a field that protobuf 7 has dropped.
define test_beside
CMAKE_ARGS="-DFUSED_ROPE_WERROR=ON $$CMAKE_ARGS" CUDAARCHS=$${CUDAARCHS:-90} \
	scripts/check_install.sh "$(PYTHON)" $(@:test-%=build/%) "$(SDIST)[test]" $(1) \
	"setuptools>=77" "protobuf<7"
$(@:test-%=build/%)/bin/python -m pytest -m "not download" $(PYTEST_ARGS)
endef

$(PADDLES:%=test-paddle-%): test-paddle-%: $(SDIST)
	$(call test_beside,paddlepaddle==$*)
	$(IN_VENV) python scripts/check_layout.py --python build/paddle-$*/bin/python

# A GPU build. It needs nvcc, and no GPU.
test-paddle-2.6: $(SDIST)
	$(call test_beside,paddlepaddle-gpu==2.6.2)

# Paddle 3 on a GPU, and NCCL. Without the first line, the tests would be skipped or use gloo.
test-two-gpus: build
	@$(IN_VENV) python -c 'import sys; from fused_rope_paddle import _build_info as b; import paddle; \
		b.HAS_CUDA and b.HAS_SHARDING_RULES and paddle.device.cuda.device_count() > 1 or sys.exit( \
		"This needs two GPUs, and paddlepaddle-gpu 3.1 or later. If $(VENV) was made without " \
		"that Paddle, delete it, and run this again with a PYTHON that has it.")'
	$(IN_VENV) python -m fused_rope_paddle
	$(IN_VENV) python -m pytest -m "gpu or launch"

# Whether the glue would suit a GPU wheel of the Paddle in $(VENV), which may be a CPU build.
check-layout: $(VENV)/ready
	$(IN_VENV) python scripts/check_layout.py

check-sass: $(VENV)/ready
	$(IN_VENV) python scripts/check_sass.py $(subst ;, ,$(CUDAARCHS))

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
	$(if $(BARE_$*),$(@D)/bin/python -m pip install --quiet --no-compile --no-deps $(BARE_$*))
	touch $@
