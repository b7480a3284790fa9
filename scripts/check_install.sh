#!/usr/bin/env bash
# check_install.sh PYTHON FOLDER SOURCE [REQUIREMENT...]
# Makes a clean environment in FOLDER, with the requirements, installs SOURCE there as a user would,
# and runs the self-check from outside the checkout.
set -euo pipefail
python=$1 venv=$(realpath -m "$2") source=$3
shift 3
unset PYTHONPATH

paddles() { "$venv/bin/python" -m pip freeze | { grep -i '^paddlepaddle' || true; }; }

"$python" -m venv --clear "$venv"
(($# == 0)) || "$venv/bin/python" -m pip install --quiet --no-compile "$@"
before=$(paddles)
"$venv/bin/python" -m pip install --quiet --no-compile "$source"
if [[ -n $before && $(paddles) != "$before" ]]; then
  echo "The install changed Paddle from $before to $(paddles)" >&2
  exit 1
fi
cd /
"$venv/bin/python" -m fused_rope_paddle
