"""The loader and the PyTorch decoder give on a GPU what they give on the CPU."""

import time

import numpy as np
import pytest
import torch

from ling.batch import Admission
from ling.model.config import ModelConfig, Shard
from ling.model.convert import convert
from ling.model.decoder import Decoder
from ling.model.kv_cache import encode_kv
from ling.model.loader import load_weights
from ling.model.sampler import SlotState
from tests.fixtures import published
from tests.model.support import assert_same, load_decoder
from tests.model.test_decoder import EXPECTED, check_greedy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def load(folder, dtype, quantize=None):
    config = ModelConfig.from_folder(folder)
    shard = Shard.of(config)
    return Decoder(config, shard, load_weights(folder, config, shard, "cuda", dtype, quantize), max_positions=1024)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_loading_gives_the_cpus_bits(tiny_model, quantize):
    expected = load_decoder(tiny_model, torch.bfloat16, quantize).weights
    assert_same(load(tiny_model, torch.bfloat16, quantize).weights.to("cpu"), expected)


def test_converting_gives_the_cpus_bits(tiny_model, tmp_path):
    convert(tiny_model, tmp_path, "int4", "cuda")
    expected = load_decoder(tiny_model, torch.bfloat16, "int4").weights
    assert_same(load(tmp_path, torch.bfloat16).weights.to("cpu"), expected)


def test_float32_matches_the_official_code(tiny_model):
    check_greedy(load(tiny_model, torch.float32), EXPECTED["cases"][3])


def test_admission_does_not_wait_for_the_device():
    state, tokens = SlotState(1, 4, "cuda"), np.array([1, 1, 3], np.int32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        state.admit(Admission(0, tokens, tokens, tokens[2:], tokens[2:], np.array([0.5], np.float32)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (state.marks.tolist(), state.bias.tolist()) == ([[0, 9, 0, 7]], [[0, 0, 0, 0.5]])


def test_fp8_loads_to_the_cpus_bits(tiny_model, tmp_path):
    published.write(tiny_model, tmp_path / "fp8", "fp8")
    expected = load_decoder(tmp_path / "fp8", torch.bfloat16).weights
    assert_same(load(tmp_path / "fp8", torch.bfloat16).weights.to("cpu"), expected)


def test_the_8_bit_cache_gets_the_cpus_bits():
    keys_values = torch.randn(500, 4, 2, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert encode_kv(keys_values.cuda()).cpu().equal(encode_kv(keys_values))


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_experts_load_into_pinned_memory_and_move_without_a_wait(tiny_model, quantize):
    config = ModelConfig.from_folder(tiny_model)
    weights = load_weights(tiny_model, config, Shard.of(config), "cuda", torch.bfloat16, quantize, expert_memory=2**20)
    assert_same(weights.experts, load_decoder(tiny_model, torch.bfloat16, quantize).weights.experts)
    store, expert = weights.expert_store, weights.experts.gate_up.data[2, 31]
    assert expert.is_pinned() and store.addresses[2, 31, 0] == expert.data_ptr()
    store.uses[2, 31] = 100
    torch.cuda.set_sync_debug_mode("error")
    try:
        deadline = time.monotonic() + 60
        while not store.reads and time.monotonic() < deadline:
            store.rebalance()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert weights.expert_hits == (0, 100) and store.addresses[2, 31, 0] != expert.data_ptr()
