#!/usr/bin/env bash
# make_venv.sh PYTHON FOLDER: a virtual environment with PYTHON's Paddle, or else PyPI's CPU build.
set -euo pipefail
python=$1 venv=$2
find_paddle=$(dirname "$0")/../cmake/find_paddle.py

[[ -x $venv/bin/python ]] || "$python" -m venv "$venv"
[[ -z $("$venv/bin/python" "$find_paddle") ]] || exit 0

found=$("$python" "$find_paddle")
if [[ -n $found ]]; then
  # --system-site-packages would not see it if PYTHON is itself in a virtual environment.
  site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  dirname "${found%%;*}" > "$site/installed-paddle.pth"
else
  "$venv/bin/python" -m pip install --quiet "paddlepaddle>=3.3,<3.4"
fi
