import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import transformers

from ling.batch import CARRY, PAD, SAMPLING, Batch
from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.hub import find_model
from ling.model.kv_cache import allocate_kv_cache
from ling.model.loader import load_weights
from ling.model.sampler import score_prompt
from ling.model.sequence import Reader
from ling.model.tokens import Tokens
from tests.fixtures import write_random
from tests.model.support import FIXTURES, config_folder, load_decoder, raw_config, small_config

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
IDS = torch.randint(300, (40,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def decoder(tiny_model):
    return load_decoder(tiny_model)


def logits_of(decoder, ids):
    return decoder.logits(Reader(decoder, len(ids)).read(ids))


def check_greedy(decoder, case):
    reader, ids = Reader(decoder, len(case["prompt_ids"]) + 24), case["prompt_ids"]
    for token, top_ids, top_logprobs in zip(case["greedy_ids"], case["top5_ids"], case["top5_logprobs"], strict=True):
        logprobs = decoder.logits(reader.read(ids)[-1:])[0].log_softmax(-1)
        assert logprobs.argmax() == token
        assert logprobs[top_ids].tolist() == pytest.approx(top_logprobs, abs=1e-4)
        ids = [token]


@pytest.mark.parametrize("case", EXPECTED["cases"], ids=lambda case: case["name"])
def test_float32_matches_the_official_code(decoder, case):
    check_greedy(decoder, case)


def test_yarn_matches_the_official_code(tiny_model):
    raw = json.loads((tiny_model / "config.json").read_text()) | {"rope_scaling": EXPECTED["yarn"]["rope_scaling"]}
    (case,) = EXPECTED["yarn"]["cases"]
    check_greedy(load_decoder(tiny_model, config=ModelConfig.from_dict(raw)), case)


@pytest.mark.parametrize(("dtype", "quantize", "median"), [(torch.bfloat16, None, 0.06), (torch.float32, "int8", 0.1)])
def test_lower_precisions_stay_close(tiny_model, dtype, quantize, median):
    """A mistake in RoPE, norms or routing gives a median of 0.39 or more; the official code in bf16 gives 0.05."""
    decoder, errors = load_decoder(tiny_model, dtype, quantize), []
    for case in EXPECTED["cases"]:
        logprobs = logits_of(decoder, case["prompt_ids"] + case["greedy_ids"][:-1])[-24:].log_softmax(-1)
        errors.append(logprobs.gather(1, torch.tensor(case["top5_ids"])) - torch.tensor(case["top5_logprobs"]))
    assert torch.cat(errors).abs().median() < median


def check_against_transformers(folder, ids):
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([ids]))
    decoder = load_decoder(folder)
    reader = Reader(decoder, len(ids))
    found = decoder.logits(torch.cat([reader.read(part) for part in (ids[:19], ids[19:20], ids[20:])]))
    torch.testing.assert_close(found.log_softmax(-1), expected.logits[0].log_softmax(-1), rtol=0, atol=3e-4)


def test_smollm2_agrees_with_transformers():
    check_against_transformers(find_model("HuggingFaceTB/SmolLM2-135M-Instruct"), IDS)


@pytest.mark.skipif("not os.environ.get('LING_TEST_GRANITE')", reason="downloads 2.7 GB; set LING_TEST_GRANITE=1")
def test_granite_agrees_with_transformers():
    check_against_transformers(find_model("ibm-granite/granite-3.1-1b-a400m-instruct"), IDS)


STRETCH = {"factor": 8.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("shape", "model_type", "rope"),
    [
        ("granite", "granitemoe", None),
        ("smollm2", "llama", STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
        ("smollm2", "llama", STRETCH | {"rope_type": "yarn", "beta_fast": 16.0, "truncate": False}),
    ],
)
def test_small_models_agree_with_transformers(tmp_path, shape, model_type, rope):
    raw = raw_config(shape, small=True, model_type=model_type, initializer_range=0.2, rope_scaling=rope)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**raw)).save_pretrained(tmp_path)
    check_against_transformers(tmp_path, IDS)


def batch_of(rows, positions, tables, scored=None):
    width, count = max(map(len, rows)), len(rows)

    def padded(rows):
        return np.array([[PAD] * (width - len(row)) + row for row in rows], np.int32)

    arrays = [np.array(v, np.int32) for v in (list(map(len, rows)), positions, tables, range(count), [1] * count)]
    sampling = np.zeros(count, SAMPLING)
    sampling["top_logprobs"] = 3
    return Batch(False, padded(rows), *arrays, sampling, scored=scored and padded(scored))


def test_ragged_rows_in_scattered_blocks_match_each_alone(decoder):
    first, second, tables = IDS[:35], IDS[35:], [[5, 2, 7], [3, 0, 0]]
    cache = allocate_kv_cache(decoder.config, decoder.shard, 8, "cpu", torch.float32)
    decoder.forward(Tokens.from_batch(batch_of([first[:13], second[:4]], [0, 0], tables), "cpu"), cache)
    last_token = torch.tensor([0, second[4]], dtype=torch.int32)
    tokens = Tokens.from_batch(batch_of([first[13:], [CARRY]], [13, 4], tables), "cpu", last_token)
    found = decoder.logits(decoder.forward(tokens, cache)[tokens.last])
    expected = torch.stack([logits_of(decoder, ids)[-1] for ids in (first, second)])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert not cache[:, [0, 1, 4, 6]].any()


def test_prompt_scores_lie_like_the_batch(decoder, monkeypatch):
    monkeypatch.setattr("ling.model.sampler.SCORED_LOGITS", 3 * decoder.config.vocab_size)
    batch = batch_of([IDS[:3], IDS[:9]], [0, 0], [[1], [2]], scored=[IDS[1:4], [*IDS[1:9], PAD]])
    cache = allocate_kv_cache(decoder.config, decoder.shard, 3, "cpu", torch.float32)
    hidden = decoder.forward(Tokens.from_batch(batch, "cpu"), cache)
    scores = score_prompt(batch, hidden, decoder.logits, decoder.config.vocab_size)
    logprobs = logits_of(decoder, IDS[:8]).log_softmax(-1)
    expected = logprobs[range(8), IDS[1:9]].tolist()
    np.testing.assert_allclose(scores.logprobs, [[0] * 6 + expected[:3], [*expected, 0]], atol=1e-4)
    assert scores.top_tokens[1, :8].tolist() == logprobs.topk(3).indices.tolist()


@dataclass
class ThreadMesh:
    """Ranks as threads, so that many splits run quickly. The engine's tests use real processes."""

    tp: int
    rank: int
    barrier: threading.Barrier
    parts: dict = field(repr=False)

    def all_gather(self, tensor, dim=-1):
        self.parts[self.rank] = tensor
        self.barrier.wait(120)
        joined = torch.cat([self.parts[rank] for rank in range(self.tp)], dim)
        self.barrier.wait(120)
        return joined

    def all_reduce(self, tensor):
        return self.all_gather(tensor[None], 0).sum(0)


@pytest.mark.parametrize(
    ("shape", "tp", "ep", "quantize", "random"),
    [
        ("tiny", 2, 1, None, False),
        ("tiny", 4, 2, None, False),
        ("tiny", 8, 8, None, False),
        ("tiny", 2, 1, "int4", False),
        ("tiny", 2, 2, "int8", False),
        ("ling-mini", 4, 2, "int4", True),
        ("granite", 2, 1, None, True),
        ("granite", 2, 2, "int4", False),
        ("smollm2", 2, 1, None, False),
    ],
)
def test_every_split_is_the_same_model(tiny_model, tmp_path, shape, tp, ep, quantize, random):
    folder = tiny_model if shape == "tiny" else config_folder(tmp_path, raw_config(shape, small=True))
    if shape != "tiny" and not random:
        write_random.write(folder, folder := tmp_path / "written", "cpu")
    config, barrier, parts = ModelConfig.from_folder(folder), threading.Barrier(tp), {}

    def run_rank(rank):
        shard = Shard.of(config, tp, ep, rank)
        weights = load_weights(folder, config, shard, "cpu", torch.float32, quantize, random)
        return logits_of(Decoder(config, shard, weights, ThreadMesh(tp, rank, barrier, parts), max_positions=64), IDS)

    expected = logits_of(load_decoder(None if random else folder, quantize=quantize, config=config), IDS)
    with ThreadPoolExecutor(tp) as pool:
        for found in pool.map(run_rank, range(tp)):
            assert (found - expected).abs().max() < 1e-5 * expected.abs().max()


def test_stages_of_layers_make_the_whole():
    config = small_config("ling-mini")
    whole = load_decoder(None, quantize="int4", config=config)
    tokens = Tokens.from_batch(batch_of([IDS[:9]], [0], [[1]]), "cpu")
    residual = whole.ops.embed(tokens.ids, whole.weights.embedding)
    for stage in range(2):
        shard = Shard.of(config, pp=2, stage=stage)
        weights = load_weights(None, config, shard, "cpu", torch.float32, "int4", random=True)
        cache = allocate_kv_cache(config, shard, 2, "cpu", torch.float32)
        branch = Decoder(config, shard, weights, max_positions=16).run_layers(residual, tokens, cache)
        hidden = whole.ops.add_norm(residual, branch, weights.final_norm)
    assert hidden.equal(Reader(whole, 9).read(IDS[:9]))
