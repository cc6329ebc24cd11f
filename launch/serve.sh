#!/usr/bin/env bash
# Installs and serves, with or without a GPU:  launch/serve.sh [FLAGS of `ling serve`]
set -euo pipefail
root=$(dirname "$0")/..
"$root/launch/install.sh"
exec "$root/.venv/bin/ling" serve "$@"
