"""The GPU runner's batches, on a GPU or on the simulator."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ling.batch import CARRY, SAMPLING, Admission, Batch, Transfers
from ling.engine.gpu.pace import Pace
from ling.engine.gpu.runner import GpuRunner
from ling.kernels import pages
from ling.mesh import Mesh
from ling.model.config import Shard
from ling.model.decoder import Decoder
from ling.model.expert_store import ExpertStore, pinned_like
from ling.model.kv_cache import allocate_kv_cache
from ling.model.loader import load_weights
from ling.settings import Settings
from tests.kernels.conftest import gpu  # noqa: F401
from tests.kernels.decode.rig import config_of, on_gpu, random_decoder
from tests.kernels.prompt.common import make_batch
from tests.simulator import simulated_gpu

POSITIONS = np.array([61, 5], np.int32)  # the first row's drafts cross into another span
TABLES = np.array([[3, 1, 4, 6, 8], [2, 0, 0, 0, 0]], np.int32)
STEPS = 5
pytestmark = pytest.mark.parametrize("gpu", [{"programs": 5}], indirect=True)


def stand_in_for_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Event", Mock)
    card = SimpleNamespace(memory_clock_rate=2_600_000, memory_bus_width=5120)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)


@pytest.fixture
def decoder(gpu, monkeypatch):  # noqa: F811
    if gpu == "cpu":
        stand_in_for_cuda(monkeypatch)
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


@on_gpu
def test_a_prompts_graph_waits_for_each_layer_from_the_host_tier(gpu, monkeypatch):  # noqa: F811
    decoder = random_decoder(config_of("ling-mini", layers=3), gpu, "int4")
    runner = GpuRunner(decoder, 66, Settings(max_batch_size=1, host_cache=2**26), decoder.config.vocab_size)
    runner.warm_up()
    runner.cache.normal_()
    batch = make_batch([[3, 1, 4]], [1024], np.arange(1, 66, dtype=np.int32)[None])
    batch.sampling[["top_p", "repetition_penalty", "top_logprobs"]] = (1, 1, 20)
    expected = runner.launch(batch)().scores.top_logprobs

    fetch, pairs = pages.fetch, np.array([[page + 1, page] for page in range(64)], np.int32)
    monkeypatch.setattr(pages, "fetch", lambda *arguments: (torch.cuda._sleep(50_000_000), fetch(*arguments)))
    runner.launch(replace(batch, transfers=Transfers(pairs, pairs[:0])))()
    for _ in range(2):
        runner.cache[:, 1:65] = torch.nan
        restored = runner.launch(replace(batch, transfers=Transfers(pairs[:0], pairs)))()
        assert np.array_equal(restored.scores.top_logprobs, expected)


def rank_runner(config, mesh):
    """With its part of the same weights and cache as any other."""
    shard = Shard.of(config, mesh.tp, mesh.ep, mesh.tp_rank, pp=mesh.pp, stage=mesh.stage, tiled=True)
    weights = load_weights(None, config, shard, "cpu", torch.bfloat16, random=True)
    weights.embedding.div_(64)  # or it would drown what the layers add
    runner = runner_of(Decoder(config, shard, weights, mesh), nccl_only=True)
    cache = allocate_kv_cache(config, Shard.of(config), 9, "cpu", torch.bfloat16)
    torch.manual_seed(0)
    runner.cache.copy_(cache.normal_()[list(shard.layers)][:, :, list(shard.kv_heads)])
    return runner


def _one_of_two_ranks(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    stand_in_for_cuda(pytest.MonkeyPatch())
    config, world = config_of("tiny", layers=2, dense_width=256, shared_width=128), dist.group.WORLD
    with simulated_gpu(programs=5):
        whole = rank_runner(config, Mesh())
        for mesh, budgets in ((Mesh(rank, 2, 2, group=world), [2, 1]), (Mesh(rank, pp=2, pipeline=world), [1, 1])):
            runner = rank_runner(config, mesh)
            assert "parts" in runner.path
            batch = batch_of([[7], [9]], budgets, stops=[0])
            got, want = runner.launch(batch)(), whole.launch(batch)()
            if mesh.stage == mesh.pp - 1:
                assert got.tokens.tolist() == want.tokens.tolist() and got.distinct_experts > 0
                assert np.abs(got.scores.top_logprobs - want.scores.top_logprobs)[got.tokens >= 0].max() < 0.02
    dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs on the simulator")
def test_ranks_without_peer_memory_and_stages_run_the_megakernels_parts(gpu, tmp_path):  # noqa: F811
    torch.multiprocessing.spawn(_one_of_two_ranks, (tmp_path / "store",), nprocs=2)


def test_a_few_streams_too_many_take_turns_in_the_megakernel(gpu, monkeypatch):  # noqa: F811
    """On an H100, the layered kernels pass the megakernel's best rate at 20 rows."""
    stand_in_for_cuda(monkeypatch)
    config = config_of("ling-mini")
    pace = Pace(config, Shard.of(config), Settings(quantize="int4"), torch.empty(1, 1, 1, 1))
    assert [pace.fastest_rows(streams, 16) for streams in (1, 16, 17, 19, 21, 64)] == [1, 16, 16, 16, 21, 64]
    assert pace.fastest_rows(17, 0) == 17
