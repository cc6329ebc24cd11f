#!/usr/bin/env bash
# Installs this checkout into .venv, unless that is up to date:  launch/install.sh [EXTRA]
set -euo pipefail
cd "$(dirname "$0")/.."
stamp=.venv/installed${1:+-$1}
[[ $stamp -nt setup.py ]] && exit

python3 -m venv .venv
if ! nvidia-smi -L >/dev/null 2>&1; then
  # The versions that are tested without a GPU. A CPU build of torch brings no Triton of its own.
  .venv/bin/pip install torch==2.13.0
  .venv/bin/pip show --quiet triton 2>/dev/null || .venv/bin/pip install triton==3.6.0
fi
.venv/bin/pip install --editable ".${1:+[$1]}"
touch "$stamp"
