#!/usr/bin/env bash
# sanitize.sh [PYTEST OPTIONS]: the CPU kernels and the ops under AddressSanitizer and UBSan.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/build/sanitize
CMAKE_ARGS=-DFUSED_ROPE_SANITIZE=ON python setup.py --quiet \
  build --build-base "$folder" --build-lib "$folder/lib"

paddle=$(python cmake/find_paddle.py)
export PYTHONPATH=$folder/lib
export LD_LIBRARY_PATH=${paddle%%;*}/libs  # The sanitizer's dlopen loses Paddle's own search path.
export ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0  # Python and Paddle have both.
export FLAGS_use_system_allocator=1                          # A pool would hide overruns.
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  python -m pytest --capture=sys -m "not (gpu or launch or download or unsanitized)" "$@"
