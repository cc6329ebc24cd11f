#!/usr/bin/env bash
# One model split over the GPUs of several nodes; the first serves HTTP. From the environment in which ling is installed:
#   LING_API_KEY=... sbatch slurm/multi-node.sbatch --model inclusionAI/Ling-1T --quantize int4
#SBATCH --job-name=ling
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=08:00:00
#SBATCH --signal=TERM@120
set -euo pipefail
: "${LING_API_KEY:?export it before sbatch, as the whole cluster can reach this server}"
export LING_HOST=${LING_HOST:-0.0.0.0} LING_PORT=${LING_PORT:-8000}
export LING_DRAIN_TIMEOUT=${LING_DRAIN_TIMEOUT:-100} # ends before the 120 s above do
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-${TMPDIR:-/tmp}/ling-triton-$UID} # on each node's own disk

echo "ling will serve at http://$SLURMD_NODENAME:$LING_PORT/v1"
exec srun --kill-on-bad-exit=1 --gpu-bind=none --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m ling serve "$@"
