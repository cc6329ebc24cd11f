"""Rotary position embedding, plain or stretched for a longer context."""

import math

import torch
from torch import Tensor

from ling.model.config import Llama3Rope, ModelConfig, Yarn


def rope_table(config: ModelConfig, positions: int, device: torch.device | str) -> Tensor:
    """float32 [positions, 2 (cos, sin), rotary_dim / 2], YaRN's factor included.

    Angles are float32 products, as in training, and are made on the CPU so that every device has the same table.
    """
    steps = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32)
    frequencies = 1 / config.rope_theta ** (steps / config.rotary_dim)
    if scaling := config.yarn or config.llama3_rope:
        stretched = _yarn_ramp(config, scaling) if isinstance(scaling, Yarn) else _llama3_ramp(frequencies, scaling)
        frequencies = frequencies / scaling.factor * stretched + frequencies * (1 - stretched)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    table = torch.stack((angles.cos(), angles.sin()), 1)
    return (table * config.yarn.attention_factor if config.yarn else table).to(device)


def _yarn_ramp(config: ModelConfig, yarn: Yarn) -> Tensor:
    """0 for the pairs that turn often within the original context, rising to 1 for the slow ones."""

    def pair_that_turns(times: float) -> float:
        wavelengths = yarn.original_positions / (2 * math.pi * times)
        return config.rotary_dim * math.log(wavelengths) / (2 * math.log(config.rope_theta))

    low, high = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, config.rotary_dim - 1)
    return ((torch.arange(config.rotary_dim // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)


def _llama3_ramp(frequencies: Tensor, rope: Llama3Rope) -> Tensor:
    turns = frequencies * (rope.original_positions / (2 * math.pi))
    return ((rope.fast_turns - turns) / max(rope.fast_turns - rope.slow_turns, 1e-3)).clamp(0, 1)


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turn `heads` [tokens, heads, head_dim] by their rows of the table, `turns`. Later dimensions pass through."""
    half = turns.shape[-1]
    cos, sin = turns[:, None].unbind(2)
    low, high, rest = heads.split((half, half, heads.shape[-1] - 2 * half), -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1)
