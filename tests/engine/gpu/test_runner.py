"""The GPU runner's batches, on a GPU or on the simulator."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ling.batch import CARRY, SAMPLING, Admission, Batch
from ling.engine.gpu.runner import GpuRunner
from ling.model.decoder import Decoder
from ling.model.expert_store import ExpertStore, pinned_like
from ling.settings import Settings
from tests.kernels.conftest import gpu  # noqa: F401
from tests.kernels.decode.rig import config_of, random_decoder

POSITIONS = np.array([61, 5], np.int32)  # the first row's drafts cross into another span
TABLES = np.array([[3, 1, 4, 6, 8], [2, 0, 0, 0, 0]], np.int32)
STEPS = 5
pytestmark = pytest.mark.parametrize("gpu", [{"programs": 5}], indirect=True)


@pytest.fixture
def decoder(gpu, monkeypatch):  # noqa: F811
    if gpu == "cpu":
        monkeypatch.setattr(torch.cuda, "Event", Mock)
        card = SimpleNamespace(memory_clock_rate=2_600_000, memory_bus_width=5120)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    return random_decoder(config_of("tiny", layers=2), gpu, "int4")


def runner_of(decoder, **settings):
    runner = GpuRunner(decoder, 9, Settings(max_batch_size=2, **settings), decoder.config.vocab_size)
    torch.manual_seed(0)
    runner.cache.normal_()
    return runner


def batch_of(rows, budgets=None, offsets=(0, 0), stops=None):
    """The first row samples with penalties; the second is greedy. With `stops`, both start anew."""
    lengths, none = np.array([len(row) for row in rows], np.int32), np.zeros(0, np.int32)
    tokens = np.array([[-1] * (lengths.max() - len(row)) + list(row) for row in rows], np.int32)
    sampling = np.zeros(2, SAMPLING)
    sampling[["top_p", "repetition_penalty", "top_logprobs"]] = (1, 1, 3)
    sampling[["temperature", "top_p", "presence_penalty", "seed_low"]][0] = (0.1, 0.9, 2, 7)
    admissions = [Admission(slot, none, none, np.array(stops, np.int32), none, none) for slot in (0, 1) if stops]
    slots, budgets = np.array([1, 0], np.int32), lengths if budgets is None else np.array(budgets, np.int32)
    return Batch(True, tokens, lengths, POSITIONS + np.int32(offsets), TABLES, slots, budgets, sampling, admissions)


def test_drafts_change_no_token_and_no_bit(decoder):
    plain = runner_of(decoder).launch(batch_of([[7], [9]], [STEPS] * 2, stops=[0]))()
    first, second = plain.tokens.tolist()
    runner = runner_of(decoder, speculate="ngram")

    # The first row's drafts are all right, and the second's second is wrong.
    verified = runner.launch(batch_of([[7, *first[:4]], [9, second[0], second[1] + 1]], stops=[0]))()
    assert verified.counts.tolist() == [5, 2]
    assert verified.tokens.tolist() == [first, [*second[:2], -1, -1, -1]]
    for got, want in zip(vars(verified.scores).values(), vars(plain.scores).values(), strict=True):
        assert np.array_equal(got[0], want[0]) and np.array_equal(got[1, :2], want[1, :2])
    after = runner.launch(batch_of([[CARRY], [CARRY]], [0, 3], offsets=(5, 2)))()
    assert np.array_equal(after.scores.logprobs[1], plain.scores.logprobs[1, 2:])

    stopped = runner.launch(batch_of([[7, *first[:4]], [9]], stops=[first[2]]))()
    assert stopped.tokens[0].tolist() == [*first[:3], -1, -1]


def test_experts_in_host_memory_change_no_bit(decoder):
    decoder = random_decoder(decoder.config, decoder.rope.device)  # in bf16, whose slots are laid out differently then
    batch = batch_of([[7], [9]], [2, 2], stops=[0])
    resident = runner_of(decoder).launch(batch)()
    device, experts = decoder.rope.device, decoder.weights.experts
    on_host = experts.map(lambda part: pinned_like(part).copy_(part) if part.is_cuda else part)
    store = ExpertStore(on_host, 10, device, round_seconds=1000)
    weights = replace(decoder.weights, experts=on_host, expert_store=store)
    offloaded = runner_of(Decoder(decoder.config, decoder.shard, weights)).launch(batch)()
    assert np.array_equal(offloaded.scores.top_logprobs, resident.scores.top_logprobs)
    assert 2 * 8 <= store.uses.sum() <= 2 * 16
