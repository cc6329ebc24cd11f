"""The 8-bit KV cache."""

import struct

import pytest
import torch

from ling.model.config import Shard
from ling.model.kv_cache import allocate_kv_cache, decode_kv, encode_kv
from ling.model.memory import kv_block_bytes
from ling.model.sequence import Reader
from tests.model.support import load_decoder, small_config


def test_an_entry_is_codes_then_scales():
    entry = encode_kv(torch.tensor([[-254.0, 5, 7, 100], [0, 0, 0, 0]]))
    assert entry.numpy().tobytes() == struct.pack("<8b2f8x", -127, 2, 4, 50, 0, 0, 0, 0, 2, 0)


def test_values_come_back_within_half_a_step():
    values = (
        torch.randn(80, 2, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-20, 20, 80)[:, None, None]
    )
    error = (decode_kv(encode_kv(values), torch.float32) - values).abs()
    assert (error <= 0.5001 * values.abs().amax(-1, keepdim=True) / 127).all()


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_the_arithmetic_is_what_is_allocated(dtype):
    config = small_config("ling-mini")
    shard = Shard.of(config, 2)
    assert allocate_kv_cache(config, shard, 5, "meta", dtype).nbytes == 5 * kv_block_bytes(
        config, shard, dtype.itemsize
    )


def test_attention_reads_new_positions_as_stored():
    decoder, ids = load_decoder(None, config=small_config("smollm2", num_hidden_layers=1)), list(range(40))
    plain, whole, stepped = Reader(decoder, 40), Reader(decoder, 40, torch.int8), Reader(decoder, 40, torch.int8)
    exact, rounded = plain.read(ids), whole.read(ids)
    assert whole.cache.equal(encode_kv(plain.cache))
    cost = (rounded - exact).norm()
    assert 0 < cost < 0.001 * exact.norm()
    assert (torch.cat([stepped.read(part) for part in (ids[:17], ids[17:18], ids[18:])]) - rounded).norm() < 0.1 * cost
