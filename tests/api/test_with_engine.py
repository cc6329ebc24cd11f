"""The contract through a real server on the tiny checkpoint."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.scripted import HI, events
from tests.servers import PATIENCE, Server, wait_until

STORY = (
    "The quick brown fox jumps over the lazy dog while rain falls on the old stone bridge and children run home. " * 3
)
ADMIN = {"authorization": "Bearer admin-key"}


@pytest.fixture(scope="module")
def http(tiny_model, tmp_path_factory):
    flags = ["--dtype", "float32", "--device", "cpu", "--max-batch-size", "3", "--max-queue", "1"]
    flags += ["--admin-key", "admin-key", "--profile-dir", str(tmp_path_factory.mktemp("profiles"))]
    with (
        Server("--model", str(tiny_model), *flags) as server,
        httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False) as client,
    ):
        yield client


def ask(http, path="/v1/completions", **fields):
    body = {"prompt": STORY, "messages": HI, "max_tokens": 8, "temperature": 0, "return_token_ids": True} | fields
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return events(response.text) if fields.get("stream") else response.json()


def chat(http, **fields):
    return ask(http, "/v1/chat/completions", **fields)


def tokens_of(reply):
    return [tuple(choice["token_ids"]) for choice in reply["choices"]]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    totals = {}
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def test_max_completion_tokens_wins(http):
    reply = chat(http, max_tokens=5, max_completion_tokens=2, ignore_eos=True)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (2, "length")
    assert chat(http, max_tokens=0)["choices"][0]["message"]["content"] == ""


def test_samples_differ_and_a_seed_repeats_them(http):
    seeded = tokens_of(chat(http, n=3, temperature=1.5, seed=7))
    assert len(set(seeded)) == 3
    assert tokens_of(chat(http, n=3, temperature=1.5, seed=7)) == seeded
    assert tokens_of(chat(http, temperature=1.5, seed=7)) == seeded[:1]
    assert len(set(tokens_of(chat(http, n=3, temperature=1.5)))) == 3


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_stream_joins_to_the_whole_reply(http, path):
    def text(choice):
        return choice["text"] if "text" in choice else choice.get("delta", choice.get("message"))["content"]

    fields = {"temperature": 1, "seed": 3, "max_tokens": 40, "echo": True, "ignore_eos": True}
    (whole,) = ask(http, path, **fields)["choices"]
    pieces = [chunk["choices"][0] for chunk in ask(http, path, stream=True, **fields)]
    assert "".join(map(text, pieces)) == text(whole)
    assert [token for piece in pieces for token in piece["token_ids"]] == whole["token_ids"]


def test_stop_tokens_and_min_tokens(http):
    (tokens,) = tokens_of(ask(http))
    (stopped,) = ask(http, stop_token_ids=[tokens[2]])["choices"]
    assert (stopped["token_ids"], stopped["finish_reason"]) == (list(tokens[: tokens.index(tokens[2]) + 1]), "stop")
    assert len(tokens_of(ask(http, stop_token_ids=[tokens[0]], min_tokens=4))[0]) >= 4


def test_echo_scores_every_prompt_token_after_the_first_also_when_cached(http):
    generated = ask(http, logprobs=1)["choices"][0]
    prompt = generated["prompt_token_ids"] + generated["token_ids"]
    for _ in range(2):
        scores = ask(http, prompt=[prompt], echo=True, logprobs=1, max_tokens=1)["choices"][0]["logprobs"]
        assert {len(column) for column in scores.values()} == {len(prompt) + 1}
        values, best = scores["token_logprobs"], scores["top_logprobs"]
        assert values[0] is None and best[0] is None and all(value < 0 for value in values[1:])
        assert values[-9:-1] == pytest.approx(generated["logprobs"]["token_logprobs"], abs=1e-3)
        assert values[-9:-1] == [max(top.values()) for top in best[-9:-1]]  # how lm-eval tells a greedy token


def test_offsets_point_into_the_echoed_text(http):
    (choice,) = ask(http, echo=True, logprobs=0, max_tokens=0)["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == STORY == "".join(scores["tokens"])
    assert all(STORY.startswith(*pair) for pair in zip(scores["tokens"], scores["text_offset"], strict=True))


def test_chat_logprobs_are_the_model_s_own_whatever_the_sampling(http):
    plain, bent = (
        chat(http, logprobs=True, top_logprobs=20, max_tokens=1, **fields)["choices"][0]["logprobs"]["content"][0]
        for fields in ({}, {"temperature": 2, "top_k": 3, "logit_bias": {"70": 100}})
    )
    assert len(plain["top_logprobs"]) == 20 and plain["top_logprobs"][0]["logprob"] == plain["logprob"]
    assert bent["token"] == "g" and bent["logprob"] < plain["logprob"]
    assert bent["top_logprobs"][0]["logprob"] == pytest.approx(plain["logprob"], abs=1e-3)


def test_neighbours_with_penalties_and_bias_answer_as_they_would_alone(http):
    settings = [{}, {"logit_bias": {"70": 100}}, {"repetition_penalty": 2, "frequency_penalty": 2}]

    def answer(fields):
        return tokens_of(ask(http, max_tokens=24, ignore_eos=True, **fields))[0]

    alone = list(map(answer, settings))
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(answer, settings)) == alone
    assert alone[1] == (70,) * 24 and len(set(alone)) == 3


def test_a_repeated_prompt_is_cached_but_not_under_another_salt(http):
    first, second, salted = ask(http, cache_salt="a"), ask(http, cache_salt="a"), ask(http, cache_salt="b")
    assert (cached(first), cached(salted)) == (0, 0) and cached(second) > 32
    assert first["choices"] == second["choices"] == salted["choices"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [640]}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"logit_bias": {"640": 1}}, "logit_bias"),
        ({"stop_token_ids": [640]}, "stop_token_ids"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"max_tokens": 32768}, "max_tokens"),
    ],
)
def test_the_engine_s_refusals_are_400s_before_the_stream(http, fields, param):
    response = http.post("/v1/completions", json={"prompt": "Hi", "stream": True} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert ask(http, max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("fields", [{}, {"ignore_eos": True, "min_tokens": 90}, {"temperature": 2, "n": 3, "seed": 1}])
def test_random_weights_are_held_to_a_schema(http, fields):
    schema = {
        "$defs": {"digit": {"type": "integer", "minimum": 1, "maximum": 9}},
        "type": "object",
        "properties": {"size": {"$ref": "#/$defs/digit"}, "kind": {"enum": ["cat", "\N{SNOWMAN}"]}},
        "required": ["size", "kind"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
    for choice in chat(http, response_format=wanted, max_tokens=100, **fields)["choices"]:
        pet = json.loads(choice["message"]["content"])
        assert choice["finish_reason"] == "stop" and 1 <= pet["size"] <= 9 and pet["kind"] in ("cat", "\N{SNOWMAN}")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "ring"}}])
def test_random_weights_are_forced_to_call(http, choice):
    functions = [{"name": "ring", "parameters": {"type": "object", "properties": {}}}, {"name": "knock"}]
    tools = [{"type": "function", "function": function} for function in functions]
    (reply,) = chat(http, tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=100)["choices"]
    (call,) = reply["message"]["tool_calls"]
    assert call["function"]["name"] in (("ring", "knock") if choice == "required" else ("ring",))
    assert (call["function"]["arguments"], reply["message"]["content"]) == ("{}", None)


def test_a_full_server_says_429_and_hanging_up_frees_running_and_queued_places(http):
    endless = {"prompt": "Hi", "max_tokens": 30000, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=endless | {"n": 3}):
        with http.stream("POST", "/v1/completions", json=endless):
            wait_until(lambda: metrics(http)["ling:num_requests_waiting"] == 1, "one request waits")
            assert http.post("/v1/completions", json=endless).status_code == 429
        wait_until(lambda: metrics(http)["ling:num_requests_waiting"] == 0, "the queue is empty")
        assert metrics(http)["ling:num_requests_running"] == 3
    wait_until(lambda: metrics(http)["ling:kv_cache_usage_perc"] == 0, "the cache is free")


def test_metrics_count_a_request(http):
    ask(http)
    before = metrics(http)
    reply = ask(http, ignore_eos=True)
    change = {name.removeprefix("ling:"): value - before[name] for name, value in metrics(http).items()}
    expected = {
        "prompt_tokens_total": reply["usage"]["prompt_tokens"],
        "prefix_cache_queries_total": reply["usage"]["prompt_tokens"],
        "prefix_cache_hits_total": cached(reply),
        "generation_tokens_total": 8,
        "num_preemptions_total": 0,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
        "request_queue_time_seconds_count": 1,
    }
    assert {name: change[name] for name in expected} == expected
    assert 0 <= change["inter_token_latency_seconds_count"] <= 7 and before["ling:inter_token_latency_seconds_count"]


def admin(http, path, **body):
    response = http.post(f"/admin/{path}", headers=ADMIN, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_the_cache_can_be_reset_and_switched_off(http):
    ask(http)
    assert admin(http, "cache/disable")["prefix_cache_enabled"] is False
    assert cached(ask(http)) == 0
    admin(http, "cache/enable")
    assert cached(ask(http)) > 0
    assert admin(http, "cache/reset")["blocks_cached"] == 0
    assert cached(ask(http)) == 0


def test_a_pinned_conversation_is_found_by_its_first_request(http):
    system = [{"role": "system", "content": f"{uuid.uuid4()} {STORY}"}]
    pinned = admin(http, "cache/pin", messages=system)["pinned_tokens"]
    assert http.get("/admin/cache", headers=ADMIN).json()["pinned_prompts"] == 1
    assert cached(chat(http, messages=system + HI)) >= pinned - 16 > 0
    assert [admin(http, "cache/unpin", messages=system)["unpinned"] for _ in range(2)] == [True, False]


def test_a_profile_is_written(http):
    assert http.post("/admin/profile/stop", headers=ADMIN).status_code == 400
    admin(http, "profile/start")
    ask(http, max_tokens=1)
    assert Path(admin(http, "profile/stop")["trace"]).stat().st_size > 1000
