#!/usr/bin/env bash
# Run on every node with the same flags; node 0 serves HTTP:
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/multi-node.sh [FLAGS of `ling serve`]
# Each node starts one rank for each of its GPUs, or RANKS of them.
set -euo pipefail
exec torchrun --nnodes "${NODES:?set it to the number of nodes}" \
  --node-rank "${NODE_RANK:?set it to the number of this node, from 0}" \
  --master-addr "${MASTER_ADDR:?set it to the address of node 0}" --master-port "${MASTER_PORT:-29500}" \
  --nproc-per-node "${RANKS:-gpu}" -- "$(dirname "$0")/../chat_server.py" "$@"
