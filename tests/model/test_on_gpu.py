"""The loader and the PyTorch decoder give on a GPU what they give on the CPU."""

import numpy as np
import pytest
import torch

from ling.batch import Admission
from ling.model.config import ModelConfig, Shard
from ling.model.convert import convert
from ling.model.decoder import Decoder
from ling.model.loader import load_weights
from ling.model.sampler import SlotState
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
