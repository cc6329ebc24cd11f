"""Experts that do not all fit: the GPU's store, here on CPU tensors, and the CPU's reading from disk."""

import ctypes

import numpy as np
import pytest
import torch

from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.disk_experts import ExpertCache
from ling.model.expert_store import ExpertStore
from ling.model.loader import load_weights
from ling.model.memory import expert_bytes, weight_bytes
from ling.model.sequence import Reader
from tests.model.support import assert_same, load_decoder, small_config


def random_experts(quantize=None):
    """2 layers of 16."""
    return load_decoder(None, torch.bfloat16, quantize, small_config("ling-mini")).weights.experts


def on_device(store, experts):
    offsets = store.addresses[..., 0] - experts.gate_up.data.data_ptr()
    return (offsets < 0) | (offsets >= experts.gate_up.data.nbytes)


@pytest.mark.parametrize(("quantize", "slots"), [(None, 6), ("int4", 31), ("fp8", 1), ("int8", 0)])
def test_the_table_always_leads_to_each_experts_bytes_and_hits_are_exact(quantize, slots):
    experts, random = random_experts(quantize), np.random.default_rng(0)
    store, hits, reads = ExpertStore(experts, slots, "cpu", round_seconds=0), 0, 0
    for _ in range(8):
        uses = torch.from_numpy(random.geometric(0.2, (2, 16)) ** 3)
        store.uses += uses
        hits, reads = hits + int(uses[on_device(store, experts)].sum()), reads + int(uses.sum())
        store.rebalance()
        assert on_device(store, experts).sum() == slots and not (store.addresses % 16).any()
        for index in np.ndindex(2, 16):
            mlp = experts[index]
            parts = (mlp.gate_up.data, mlp.gate_up.scales, mlp.down.data, mlp.down.scales)
            for part, address in zip(parts, store.addresses[index].tolist(), strict=True):
                if part is not None:
                    assert ctypes.string_at(address, part.nbytes) == part.view(torch.uint8).numpy().tobytes()
    store.rebalance()
    assert (store.hits, store.reads) == (hits, reads)


def test_placement_follows_use_a_few_experts_at_a_time(monkeypatch):
    experts = random_experts()
    monkeypatch.setattr("ling.model.expert_store._ROUND_BYTES", 2 * experts[0, 0].nbytes)
    store = ExpertStore(experts, 8, "cpu", round_seconds=0)
    for favourites in (slice(12, 16), slice(5, 9)):
        for _ in range(40):
            before = on_device(store, experts)
            store.uses[:, favourites] += 20
            store.rebalance()
            assert (on_device(store, experts) & ~before).sum() <= 2
        assert on_device(store, experts)[:, favourites].all()


def test_even_use_moves_next_to_nothing():
    experts, random, moves = random_experts(), np.random.default_rng(0), 0
    store = ExpertStore(experts, 16, "cpu", round_seconds=0)
    for _ in range(200):
        before = on_device(store, experts)
        store.uses += torch.from_numpy(random.poisson(4, (2, 16)))
        store.rebalance()
        moves += (on_device(store, experts) & ~before).sum()
    assert moves < 0.002 * (store.reads - store.hits)  # a move costs as much as a miss


@pytest.mark.parametrize(
    ("dtype", "quantize", "slots"), [(torch.float32, None, 10), (torch.bfloat16, None, 0), (torch.bfloat16, "int8", 40)]
)
def test_experts_on_disk_give_exactly_the_resident_answers(tiny_model, dtype, quantize, slots):
    config = ModelConfig.from_folder(tiny_model)
    shard = Shard.of(config)
    each = expert_bytes(config, shard, dtype.itemsize, quantize)
    memory = slots * each + 1
    weights = load_weights(tiny_model, config, shard, "cpu", dtype, quantize, expert_memory=memory)
    decoders = Decoder(config, shard, weights, max_positions=16), load_decoder(tiny_model, dtype, quantize)
    readers = [Reader(decoder, 16) for decoder in decoders]
    for ids in (range(5), [7], [7], [7]):
        assert readers[0].read(ids).equal(readers[1].read(ids))
    hits, reads = weights.expert_hits
    assert reads > 72 and (hits > 0) == (slots > 0) and decoders[1].weights.expert_hits is None
    assert weights.experts.down.data.is_meta
    whole, planned = (weight_bytes(config, shard, dtype.itemsize, quantize, limit) for limit in (None, memory))
    assert whole - planned == decoders[1].weights.experts.nbytes - slots * each


@pytest.mark.parametrize("ep", [1, 2])
def test_a_rank_of_a_stage_reads_its_own_share_from_disk(tiny_model, ep):
    config = ModelConfig.from_folder(tiny_model)
    shard = Shard.of(config, 2, ep, 1, pp=2, stage=1)
    lazy, whole = (load_weights(tiny_model, config, shard, "cpu", torch.bfloat16, expert_memory=m) for m in (1, None))
    assert_same(lazy.experts[1][9], whole.experts[1, 9])


def test_the_cpu_keeps_the_most_used_and_no_more():
    read = []
    cache = ExpertCache(lambda number: read.append(number) or number, count=20, slots=3)
    for favourites in ([17, 18, 19], [4, 5, 6]):
        for step in range(600):
            wanted = [*favourites, step % 20]
            assert [cache.get(number) for number in wanted] == wanted
        read.clear()
        for number in [*favourites, *range(20)]:
            cache.get(number)
        assert read == sorted(set(range(20)) - set(favourites))
