#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU machine. It installs nothing: $PYTHON (default python3)
# must have a GPU Paddle, cmake, setuptools and the extra `test`, as .venv has after `make`.
#
#   scripts/gpu_check.sh [build] [test] [sanitize] [bench [BENCHMARK OPTIONS]]
#
# With no stage named it runs all four. PYTEST_ARGS narrows the tests.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -z ${PYTHON:-} && -f .venv/ready ]]; then source .venv/bin/activate; fi
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
# The peers have no GPU tests, and collecting theirs can need a network.
read -ra pytest <<< "-m pytest -q -p no:cacheprovider --ignore tests/peers ${PYTEST_ARGS:-}"

# Paddle's pool would hide an overrun inside a larger allocation. With backtraces of the host, the
# tool deadlocks on threads: see docs/troubleshooting.md.
sanitize() {
  FLAGS_use_system_allocator=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
    --report-api-errors no --show-backtrace device --kernel-name kns=fused_rope \
    "$python" "${pytest[@]}" -m "gpu and not (huge or pooled)" "${@:2}"
}

# Else the tests would all be skipped, and pass.
"$python" -c 'import paddle; assert paddle.device.cuda.device_count(), "Paddle finds no GPU"'

(($#)) || set -- build test sanitize bench
while (($#)); do
  stage=$1 && shift
  case $stage in
    build) "$python" setup.py --quiet build_ext --inplace ;;
    test) "$python" "${pytest[@]}" -m "gpu or launch" ;;
    sanitize)
      for tool in memcheck racecheck; do
        sanitize $tool --ignore tests/robustness --ignore tests/packaging  # Those take too long.
        sanitize $tool tests/robustness/test_concurrency.py
      done ;;
    bench) exec "$python" -m benchmarks "$@" ;;
    *) echo "unknown stage: $stage" >&2 && exit 2 ;;
  esac
done
