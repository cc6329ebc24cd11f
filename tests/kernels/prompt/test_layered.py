"""Whole passes against the PyTorch decoder."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ling.batch import CARRY
from ling.engine.gpu.layered import LayeredPath
from ling.kernels.offline import compiling_for
from ling.mesh import Mesh
from ling.model.config import ModelError, Shard
from ling.model.decoder import Decoder
from ling.model.gpu_ops import GpuOps
from ling.model.kv_cache import allocate_kv_cache
from ling.model.loader import empty_weights, load_weights
from ling.model.tokens import Tokens
from tests.simulator import simulated_gpu

from .common import AMPERE, HOPPER, REAL_GPU, block_tables, make_batch, on_hopper, relative_errors, shape

ROWS = 3


class Pair:
    """The path and its reference, with a cache each."""

    def __init__(self, device, config, quantize, positions, prompt_tokens):
        shard = Shard.of(config, tiled=True)
        weights = load_weights(None, config, shard, device, torch.bfloat16, quantize, random=True)
        weights.embedding.div_(128 * config.embedding_scale)  # or it would drown what the layers add
        self.tables = block_tables(ROWS, positions)
        self.expected_cache = allocate_kv_cache(config, shard, self.tables.size + 1, device, torch.bfloat16)
        self.cache = torch.full_like(self.expected_cache, torch.nan)  # what was never written must never be used
        self.last_token = torch.tensor([5, 6, 7], dtype=torch.int32, device=device)
        mesh = Mesh(device=self.cache.device)
        self.path = LayeredPath(
            config, shard, weights, self.cache, mesh, self.last_token, ROWS, positions, prompt_tokens
        )
        self.reference = Decoder(config, shard, weights, max_positions=positions)

    def check(self, batch):
        tokens = Tokens.from_batch(batch, self.cache.device, self.last_token)
        hidden = self.reference.forward(tokens, self.expected_cache)
        logits = self.path.logits(replace(batch, scored=batch.tokens))
        # Rounding can tip a token's choice of experts, so a few may differ by more.
        errors = relative_errors(self.path.hidden, hidden)
        assert errors.median() < 0.015 and errors.max() < 0.4
        assert relative_errors(logits, self.reference.logits(self.path.hidden[tokens.last])).max() < 0.01
        written = self.expected_cache.any(-1)
        assert torch.equal(~self.cache.isnan().any(-1), written)
        assert relative_errors(self.cache[written], self.expected_cache[written]).median() < 0.01
        return logits


@pytest.mark.parametrize(
    ("gpu", "name", "quantize"),
    [
        (HOPPER.values[0], "ling-mini", "int4"),
        (HOPPER.values[0], "granite", None),
        (AMPERE.values[0], "smollm2", "int8"),
        *([({}, "ling-mini", None), ({}, "ling-flash", "int4"), ({}, "granite", "int8")] if REAL_GPU else []),
    ],
    indirect=["gpu"],
)
def test_prompts_in_chunks_and_then_decoding(gpu, name, quantize):
    config, scale = shape(name), 40 if REAL_GPU else 1
    pair = Pair(gpu, config, quantize, positions=48 * scale, prompt_tokens=32 * scale)
    if REAL_GPU:
        pair.path.warm_up()
    draw, positions = np.random.default_rng(0), np.zeros(ROWS, int)
    for lengths in ([19 * scale, 1, 7], [2, 21 * scale, 9]):
        rows = [draw.integers(config.vocab_size, size=length) for length in lengths]
        batch = make_batch(rows, positions, pair.tables)
        assert torch.equal(pair.check(batch), pair.path.logits(batch))  # unscored, the last layer does less
        positions += lengths
    batch = make_batch([[CARRY], [11], [CARRY]], positions, pair.tables, decoding=True, slots=[2, 0, 1])
    first = pair.check(batch).clone()
    assert torch.equal(pair.path.logits(batch), first)
    if config.experts:
        assert (
            config.experts_per_token <= pair.path.expert_reads() / config.moe_layers <= ROWS * config.experts_per_token
        )


@on_hopper
def test_later_steps_read_the_last_token_and_spare_rows_past_their_budget(gpu):
    pair = Pair(gpu, shape("granite"), None, positions=16, prompt_tokens=32)
    pair.check(make_batch([[1] * 14, [2] * 15, [3]], [0, 0, 0], pair.tables))
    batch = make_batch([[8], [9], [10]], [14, 15, 1], pair.tables, decoding=True, budgets=[2, 1, 2])
    pair.check(batch)
    before = pair.cache.clone()
    stepped = pair.path.logits(batch, step=1).clone()
    after = pair.cache.clone()
    pair.cache.copy_(before)
    expected = pair.check(make_batch([[5], [7]], [15, 2], pair.tables[[0, 2]], decoding=True))
    assert torch.equal(stepped[[0, 2]], expected)
    assert torch.equal(after.nan_to_num(), pair.cache.nan_to_num())


def test_heads_that_the_kernels_cannot_take_are_refused():
    config = shape("smollm2", head_dim=96)
    with pytest.raises(ModelError, match="64 or 128 wide"):
        GpuOps(config, Shard.of(config), torch.zeros(1, dtype=torch.int32))


def test_no_batch_needs_a_kernel_that_warming_up_left_out():
    config, rows, tokens = shape("ling-mini", layers=5), 70, 600
    shard, draw = Shard.of(config, tiled=True), np.random.default_rng(0)
    cache = allocate_kv_cache(config, shard, 2, "meta", torch.bfloat16)
    last_token = torch.zeros(rows, dtype=torch.int32, device="meta")
    with compiling_for(90) as launches:
        weights = empty_weights(config, shard, "int4")
        path = LayeredPath(config, shard, weights, cache, Mesh(), last_token, rows, 4096, tokens)
        path.warm_up()
        warmed = {launch.ptx for launch in launches}
        for count in (1, 2, 16, 17, 33, 64, 65, 70):
            tables, positions = block_tables(count, 4096), draw.integers(3000, size=count)
            path.logits(make_batch([[CARRY]] * count, positions, tables, decoding=True))
            lengths = draw.integers(1, tokens // count + 1, size=count)
            path.logits(make_batch([[0] * length for length in lengths], positions, tables))
            path.logits_of(path.hidden[1:] if len(path.hidden) > 1 else path.hidden)
        with pytest.raises(ValueError, match="at most 600 tokens"):
            path.logits(make_batch([[0] * 601], [0], tables[:1]))
    assert {launch.ptx for launch in launches} == warmed


def _one_of_two_ranks(rank, store, ep):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    widths = dict(hidden=128, heads=2, kv_heads=1, dense_width=128, expert_width=64, shared_width=128, experts=16)
    config = shape("ling-mini", vocab_size=203, **widths)
    batch = make_batch([[3, 1, 4, 1, 5], [9, 2]], [0, 0], block_tables(2, 16))

    def parts(shard):
        weights = load_weights(None, config, shard, "cpu", torch.bfloat16, random=True)
        weights.embedding.div_(128)
        return weights, allocate_kv_cache(config, shard, 3, "cpu", torch.bfloat16)

    weights, cache = parts(Shard.of(config))
    whole, tokens = Decoder(config, Shard.of(config), weights, max_positions=16), Tokens.from_batch(batch, "cpu")
    expected = whole.logits(whole.forward(tokens, cache)[tokens.last])
    shard, mesh = Shard.of(config, 2, ep, rank, tiled=True), Mesh(rank, 2, ep, group=dist.group.WORLD)
    with simulated_gpu(bounds=True):
        path = LayeredPath(config, shard, *parts(shard), mesh, torch.zeros(2, dtype=torch.int32), 2, 16, 32)
        assert relative_errors(path.logits(batch), expected).max() < 0.02
    dist.destroy_process_group()


@pytest.mark.skipif(REAL_GPU, reason="runs on the simulator")
def test_two_ranks_give_the_whole_models_logits(tmp_path):
    torch.multiprocessing.spawn(_one_of_two_ranks, (tmp_path / "store", 2), nprocs=2)
