"""What a rank takes of a GPU beyond its weights and its KV cache."""

from ling.engine import budget
from ling.engine.gpu import layered
from ling.kernels.decode.host import LOGIT_ROWS
from ling.model.config import ModelConfig, Shard

CONTEXT_BYTES = 768 * 2**20  # CUDA's context, the libraries' code and the megakernel's mailboxes


def scratch_bytes(config: ModelConfig, shard: Shard, max_batch_size: int) -> int:
    sampling = budget.slot_bytes(config, max_batch_size) + (2 * max_batch_size + LOGIT_ROWS) * config.vocab_size * 4
    return CONTEXT_BYTES + sampling + layered.scratch_bytes(config, shard, max_batch_size)
