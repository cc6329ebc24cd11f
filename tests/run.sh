#!/usr/bin/env bash
# Installs and runs the tests:  tests/run.sh [FLAGS of pytest]
set -euo pipefail
cd "$(dirname "$0")/.."
launch/install.sh test
exec .venv/bin/python -m pytest "$@"
