#!/usr/bin/env bash
# Installs this checkout into .venv, unless that is up to date:  launch/install.sh [EXTRA]
set -euo pipefail
export PIP_DISABLE_PIP_VERSION_CHECK=1
cd "$(dirname "$0")/.."
stamp=.venv/installed${1:+-$1}
[[ $stamp -nt setup.py ]] && exit

echo "Installing ling into $PWD/.venv; this takes a few minutes, once." >&2
python3 -m venv .venv
if ! nvidia-smi -L >/dev/null 2>&1; then
  # The versions that are tested without a GPU. A CPU build of torch brings no Triton of its own.
  .venv/bin/pip install --quiet torch==2.13.0
  .venv/bin/pip show --quiet triton 2>/dev/null || .venv/bin/pip install --quiet triton==3.6.0
fi
.venv/bin/pip install --quiet --editable ".${1:+[$1]}"
touch "$stamp"
