#!/usr/bin/env bash
# One rank for each GPU of this machine, or RANKS of them:  launch/one-node.sh [FLAGS of `ling serve`]
set -euo pipefail
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "${RANKS:-gpu}" \
  -- "$(dirname "$0")/../chat_server.py" "$@"
