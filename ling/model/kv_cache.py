"""The paged KV cache's storage."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ling.batch import BLOCK_TOKENS
from ling.model.config import ModelConfig, Shard
from ling.model.memory import KV_SCALE_BYTES


def allocate_kv_cache(
    config: ModelConfig, shard: Shard, blocks: int, device: torch.device | str, dtype: torch.dtype
) -> Tensor:
    """Zeros [layers, blocks, kv_heads, BLOCK_TOKENS, 2 (K, V), head_dim]. K is stored after its norm and RoPE.

    In int8 the last two dimensions are one entry of `encode_kv`.
    """
    entry = (2 * config.head_dim + KV_SCALE_BYTES,) if dtype == torch.int8 else (2, config.head_dim)
    return torch.zeros(len(shard.layers), blocks, len(shard.kv_heads), BLOCK_TOKENS, *entry, dtype=dtype, device=device)


def encode_kv(keys_values: Tensor) -> Tensor:
    """[..., 2, head_dim] as int8 [..., 2 * head_dim + 16]: K's codes, V's, their two float32 scales, and 8 zeros."""
    values = keys_values.float()
    largest = values.abs().amax(-1, keepdim=True)
    top = torch.full_like(largest, 127)  # with a plain number, PyTorch would multiply by a reciprocal
    codes = (values * (top / largest).nan_to_num_(posinf=0)).round_().to(torch.int8)
    scales = F.pad((largest / top).flatten(-2), (0, 2))
    return torch.cat((codes.flatten(-2), scales.view(torch.int8)), -1)


def decode_kv(entries: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """[..., 2, head_dim] in `dtype`, from the entries of a cache of any kind."""
    if entries.dtype != torch.int8:
        return entries.to(dtype)
    codes, scales = entries[..., :-KV_SCALE_BYTES], entries[..., -KV_SCALE_BYTES:].view(torch.float32)
    return (codes.unflatten(-1, (2, -1)) * scales[..., :2, None]).to(dtype)
