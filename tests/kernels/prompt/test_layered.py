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
from ling.model.config import Formats, ModelError, Shard
from ling.model.decoder import Decoder
from ling.model.gpu_ops import GpuOps
from ling.model.kv_cache import allocate_kv_cache, decode_kv
from ling.model.loader import empty_weights, load_weights
from ling.model.tokens import Tokens
from tests.simulator import simulated_gpu

from .common import AMPERE, HOPPER, REAL_GPU, block_tables, in_store, make_batch, on_hopper, relative_errors, shape

ROWS = 3
LARGE = [("ling-mini", None), ("ling-flash", "int4"), ("granite", "int8")]


class Pair:
    """The path and its reference, with a cache each."""

    def __init__(self, device, config, quantize, positions, prompt_tokens, cache_dtype=torch.bfloat16):
        shard = Shard.of(config, tiled=True)
        weights = load_weights(None, config, shard, device, torch.bfloat16, quantize, random=True)
        weights.embedding.div_(128 * config.embedding_scale)  # or it would drown what the layers add
        self.tables = block_tables(ROWS, positions)
        self.expected_cache = allocate_kv_cache(config, shard, self.tables.size + 1, device, cache_dtype)
        self.cache = torch.empty_like(self.expected_cache)
        self.cache.view(torch.int8).fill_(-1)  # not a number: what was never written must never be used
        self.tolerance = 0.02 if cache_dtype == torch.int8 else 0.01  # a small change may move a code by one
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
        assert errors.median() < 1.5 * self.tolerance and errors.max() < 0.4
        assert relative_errors(logits, self.reference.logits(self.path.hidden[tokens.last])).max() < 0.01
        cache, expected_cache = decode_kv(self.cache), decode_kv(self.expected_cache)
        written = expected_cache.any(-1)
        assert torch.equal(~cache.isnan().any(-1), written)
        assert relative_errors(cache[written], expected_cache[written]).median() < self.tolerance
        return logits


@pytest.mark.parametrize(
    ("gpu", "name", "quantize", "cache_dtype"),
    [
        (HOPPER.values[0], "ling-mini", "int4", torch.bfloat16),
        (HOPPER.values[0], "granite", None, torch.bfloat16),
        (AMPERE.values[0], "smollm2", "int8", torch.bfloat16),
        (HOPPER.values[0], "ling-mini", "fp8", torch.int8),
        *[({}, *case, torch.bfloat16) for case in LARGE if REAL_GPU],
    ],
    indirect=["gpu"],
)
def test_prompts_in_chunks_and_then_decoding(gpu, name, quantize, cache_dtype):
    config, scale = shape(name), 40 if REAL_GPU else 1
    pair = Pair(gpu, config, quantize, positions=48 * scale, prompt_tokens=32 * scale, cache_dtype=cache_dtype)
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


def test_experts_in_a_store_give_the_same_logits_and_decoding_counts_their_uses(gpu):
    config = shape("ling-mini", dense_layers=0, stored_formats=Formats(experts="int4"))
    pair = Pair(gpu, config, None, positions=16, prompt_tokens=32)
    shard, weights = pair.reference.shard, pair.reference.weights
    experts, store = in_store(weights.experts, gpu)
    weights = replace(weights, experts=experts, expert_store=store)
    path = LayeredPath(config, shard, weights, pair.cache.clone(), Mesh(), pair.last_token, ROWS, 16, 32)
    if REAL_GPU:
        path.warm_up()
    prompt = make_batch([[3, 1, 4, 1, 5], [9, 2], [6]], [0, 0, 0], pair.tables)
    assert torch.equal(pair.check(prompt), path.logits(prompt)) and not store.uses.any()
    step = make_batch([[8], [9], [10]], [5, 2, 1], pair.tables, decoding=True)
    expected = pair.check(step)
    for steps in (1, 2):
        assert torch.equal(path.logits(step), expected)
        assert store.uses.max() == steps and store.uses.sum() == steps * pair.path.expert_reads()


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


def _one_of_two_ranks(rank, store):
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

    def path(mesh):
        shard = Shard.of(config, mesh.tp, mesh.ep, mesh.tp_rank, pp=mesh.pp, stage=mesh.stage, tiled=True)
        return LayeredPath(config, shard, *parts(shard), mesh, torch.zeros(2, dtype=torch.int32), 2, 16, 32)

    with simulated_gpu(bounds=True):
        assert relative_errors(path(Mesh(rank, 2, 2, group=dist.group.WORLD)).logits(batch), expected).max() < 0.02
        stage, alone = path(Mesh(rank, pp=2, pipeline=dist.group.WORLD)), path(Mesh())
        stage.warm_up()
        for each in (batch, make_batch([[6], [5]], [5, 2], batch.block_tables, decoding=True)):
            if rank == 0:
                stage.run(each)
            else:
                assert torch.equal(stage.logits(each), alone.logits(each))
    dist.destroy_process_group()


@pytest.mark.skipif(REAL_GPU, reason="runs on the simulator")
def test_two_ranks_side_by_side_or_as_stages_give_the_whole_models_logits(tmp_path):
    torch.multiprocessing.spawn(_one_of_two_ranks, (tmp_path / "store",), nprocs=2)
