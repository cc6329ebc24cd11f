from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from ling.batch import BLOCK_TOKENS, PAD, SAMPLING, Batch
from ling.model.config import ModelConfig
from ling.model.expert_store import ExpertStore, pinned_like

SHAPES = Path(__file__).parents[2] / "fixtures" / "shapes"
REAL_GPU = torch.cuda.is_available()

# The simulator runs both the wgmma and the mma.sync code, and checks every address.
HOPPER = pytest.param({"capability": 90, "bounds": True}, id="sm90")
AMPERE = pytest.param({"capability": 86, "bounds": True}, id="sm86", marks=pytest.mark.skipif(REAL_GPU, reason="same"))
on_hopper = pytest.mark.parametrize("gpu", [HOPPER], indirect=True)
on_both = pytest.mark.parametrize("gpu", [HOPPER, AMPERE], indirect=True)

_NARROW = {
    "ling-mini": dict(hidden=256, heads=4, kv_heads=1, dense_width=128, expert_width=64, shared_width=64, experts=32),
    "ling-flash": dict(hidden=128, heads=8, kv_heads=1, dense_width=128, expert_width=64, shared_width=64, experts=32),
    "granite": dict(hidden=128, heads=2, kv_heads=1, expert_width=64, experts=16),
    "smollm2": dict(hidden=192, heads=3, kv_heads=1, dense_width=192),
}


def shape(name, **changes):
    """Two layers of a model: at its real width on a GPU, and narrowed for the simulator."""
    config = ModelConfig.from_folder(SHAPES / name)
    config = replace(config, layers=2, dense_layers=min(config.dense_layers, 2))
    if not REAL_GPU:
        config = replace(config, vocab_size=203, **_NARROW[name])
    return replace(config, **changes)


def in_store(experts, device):
    """A copy of `experts` in host memory, and a store that keeps a third of them on the device."""
    host = experts.map(lambda part: pinned_like(part).copy_(part) if REAL_GPU else part.clone())
    layers, each = host.down.shape[:2]
    return host, ExpertStore(host, layers * each // 3, device)


def relative_errors(actual, expected):
    """One for each row."""
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).nan_to_num(1e9)


def block_tables(rows, positions, seed=0):
    """Blocks from 1 on, dealt out at random."""
    blocks = -(-positions // BLOCK_TOKENS)
    return np.random.default_rng(seed).permutation(rows * blocks).reshape(rows, blocks).astype(np.int32) + 1


def make_batch(rows, positions, tables, decoding=False, slots=None, budgets=None):
    width = max(map(len, rows))

    def column(values):
        return np.array(values, np.int32)

    return Batch(
        decoding=decoding,
        tokens=column([[PAD] * (width - len(row)) + list(row) for row in rows]),
        lengths=column([len(row) for row in rows]),
        positions=column(positions),
        block_tables=tables,
        slots=column(range(len(rows)) if slots is None else slots),
        budgets=column(budgets or [1] * len(rows)),
        sampling=np.zeros(len(rows), SAMPLING),
    )
