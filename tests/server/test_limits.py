"""Drafts, the host tier and pin files, through HTTP."""

import json

import httpx
import pytest

from ling.cli.main import main
from tests.engine.test_scheduler import text
from tests.server.conftest import assert_reference_answers
from tests.servers import PATIENCE, Server, memory_for_cache

PINNED = text(100, 70)


def complete(server, prompt, **options):
    """The tokens, their log-probabilities, and how many of the prompt's were cached."""
    options = {"max_tokens": 4, "temperature": 0, "logprobs": 1} | options
    extra = {"ignore_eos": True, "return_token_ids": True}
    reply = server.client().completions.create(model="tiny", prompt=prompt, extra_body=extra, **options)
    choice = reply.choices[0]
    return choice.token_ids, choice.logprobs.token_logprobs, reply.usage.prompt_tokens_details.cached_tokens


def assert_same_answer(server, reference, prompt, **options):
    (tokens, logprobs, cached), expected = (complete(each, prompt, **options) for each in (server, reference))
    assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-3))
    return cached


def admin(server, route, **body):
    headers = {"Authorization": "Bearer admin"}
    reply = httpx.post(f"{server.url}/admin/cache/{route}", json=body, headers=headers, timeout=PATIENCE)
    return reply.raise_for_status().json()


def metric(server, name):
    lines = httpx.get(f"{server.url}/metrics", timeout=PATIENCE).text.splitlines()
    return float(next(line for line in lines if line.startswith(f"ling:{name}{{")).split()[-1])


@pytest.mark.parametrize("ranks", [1, 2])
def test_drafts_the_host_tier_and_pin_files_change_no_answer(ranks, env, tiny_model, tiny_server, tmp_path, capsys):
    flags = ["--tp", ranks, "--admin-key", "admin", "--pin-dir", tmp_path, "--max-batch-size", 4]
    flags += ["--memory-limit", f"{memory_for_cache(tiny_model, 320, 4, ranks) / 1024}KiB"]
    with Server(*flags, "--speculate", "ngram", "--host-cache", "16MiB", env=env) as server:
        assert_reference_answers(server)
        few = {"logit_bias": {"5": 100, "6": 97}, "max_tokens": 80}  # so that random weights repeat themselves
        for sampling in ({}, {"temperature": 1, "seed": 3, "frequency_penalty": 0.02}):
            assert_same_answer(server, tiny_server, [5, 6, 7], **few, **sampling)
        accepted = metric(server, "spec_decode_num_accepted_tokens_total")
        assert 20 < accepted < metric(server, "spec_decode_num_draft_tokens_total")

        for seed in range(3):
            complete(server, text(seed, 200))
        assert assert_same_answer(server, tiny_server, text(0, 200)) == metric(server, "host_cache_hits_total") == 192
        sizes = ["--prompts", "128", "--long-context", "320", "--tokens", "16", "--runs", "2"]
        assert main(["bench", "--url", server.url, "--json", "--lines", "long,restored", *sizes]) == 0
        long, restored = json.loads(capsys.readouterr().out)["lines"]
        assert long["prompt_tokens"] == 304 and long["first_token_ms"] > 0 and restored["computed_ms"] > 0

        for prompt in (PINNED, text(101, 20), text(102, 20)):
            admin(server, "pin", prompt=prompt)
        assert admin(server, "unpin", prompt=text(102, 20)) == {"unpinned": True}
        assert server.terminate() == 0
    files = sorted(tmp_path.glob(f"*.rank{ranks - 1}.pin"), key=lambda path: path.stat().st_size)
    assert len(files) == 2
    files[0].write_bytes(files[0].read_bytes()[:-1])

    with Server(*flags, env=env) as server:
        assert "it is damaged" in server.log
        assert assert_same_answer(server, tiny_server, PINNED) == 64
        assert assert_same_answer(server, tiny_server, text(101, 20)) == 0
        admin(server, "reset")
        assert server.terminate() == 0
    assert not files[1].exists()
