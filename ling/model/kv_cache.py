"""The paged KV cache's storage."""

import torch
from torch import Tensor

from ling.batch import BLOCK_TOKENS
from ling.model.config import ModelConfig, Shard


def allocate_kv_cache(
    config: ModelConfig, shard: Shard, blocks: int, device: torch.device | str, dtype: torch.dtype
) -> Tensor:
    """Zeros [layers, blocks, kv_heads, BLOCK_TOKENS, 2 (K, V), head_dim]. K is stored after its norm and RoPE."""
    shape = (len(shard.layers), blocks, len(shard.kv_heads), BLOCK_TOKENS, 2, config.head_dim)
    return torch.zeros(shape, dtype=dtype, device=device)
