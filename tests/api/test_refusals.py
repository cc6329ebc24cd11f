"""Bad input, load and clients that misbehave, on a scripted engine."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ling.api import limits, metrics
from ling.api.schemas import ChatRequest, CompletionRequest
from ling.engine.errors import QueueFull, QueueTimeout
from ling.engine.request import Update
from ling.text.grammar import GrammarCompiler
from ling.text.tokenizer import Tokenizer
from tests.api.scripted import HI, ScriptedEngine, Served, events
from tests.servers import PATIENCE, wait_until


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    (error,) = response.json().values()
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("seed", 2**63),
        ("seed", 2**64),
        ("top_k", 0.01),
        ("top_k", -2),
        ("temperature", float("nan")),
        ("temperature", 2.1),
        ("repetition_penalty", float("inf")),
        ("repetition_penalty", 0),
        ("top_p", 0),
        ("min_p", 1.5),
        ("presence_penalty", -3),
        ("max_tokens", -1),
        ("max_completion_tokens", "many"),
        ("n", 0),
        ("n", limits.SAMPLES + 1),
        ("stop", ["a"] * (limits.STOP_STRINGS + 1)),
        ("stop", "a" * (limits.STOP_STRING_CHARACTERS + 1)),
        ("stop", [1]),
        ("logit_bias", {"hello": 1}),
        ("logit_bias", {"1": 101}),
        ("logit_bias", dict.fromkeys(range(limits.LISTED_TOKENS + 1), 1)),
        ("top_logprobs", 21),
        ("top_logprobs", 2),
        ("messages", []),
        ("messages", HI * (limits.MESSAGES + 1)),
        ("messages", [{"role": "narrator", "content": "Hi"}]),
        ("messages", [{"role": "user"}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]),
        ("tools", [{"type": "function", "function": {"name": 'a"b'}}]),
        ("tools", [{"type": "function", "function": {"name": "f", "strict": True, "parameters": {"$ref": "#/no"}}}]),
        ("tool_choice", "required"),
        ("tool_choice", "any"),
        ("tool_choice", {"type": "function", "function": {"name": "absent"}}),
        ("response_format", {"type": "json_schema"}),
        ("response_format", schema_format({"type": "colour"})),
        ("response_format", schema_format({"type": "integer", "minimum": 2, "maximum": 1})),
        ("response_format", schema_format({"type": "array", "uniqueItems": True})),
        ("response_format", schema_format(nested(limits.SCHEMA_DEPTH))),
        ("response_format", schema_format({"enum": list(range(limits.SCHEMA_VALUES))})),
        ("prompt", [1, "a"]),
        ("prompt", [-1]),
        ("prompt", [2**31]),
        ("prompt", [2**40]),
        ("prompt", [1.5]),
        ("prompt", ["a"] * (limits.CHOICES + 1)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_gets_a_400_that_names_it(served, engine, field, value):
    path = "/v1/completions" if field == "prompt" else "/v1/chat/completions"
    body = json.dumps({"messages": HI, "stream": True, field: value})
    assert error_of(served.http.post(path, content=body), 400)["param"] == field
    assert engine.requests == []


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b"[" * 100_000])
def test_a_body_that_is_no_json_object_gets_a_400(served, body):
    assert "JSON" in error_of(served.http.post("/v1/completions", content=body), 400)["message"]


def test_a_body_of_countless_lists_is_refused_before_it_is_parsed(served):
    assert "brackets" in error_of(served.post(metadata=[[]] * limits.BODY_BRACKETS), 400)["message"]


def test_the_longest_chain_of_references_does_not_overflow_the_stack(served):
    length = limits.SCHEMA_VALUES // 3 - 2
    chain = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)} | {str(length): {}}
    assert served.post(response_format=schema_format({"$ref": "#/$defs/0", "$defs": chain})).status_code == 200


def test_a_whole_reply_with_too_many_logprobs_is_refused_and_its_stream_is_not(served, engine, monkeypatch):
    monkeypatch.setattr(limits, "WHOLE_REPLY_LOGPROBS", 50)
    assert error_of(served.post(logprobs=True, top_logprobs=20), 400)["param"] == "logprobs"
    assert events(served.post(logprobs=True, top_logprobs=20, stream=True).text)[-1]["choices"]


def test_values_at_the_limits_pass(served):
    stop = [str(n).ljust(limits.STOP_STRING_CHARACTERS, "x") for n in range(limits.STOP_STRINGS)]
    reply = served.post(n=limits.SAMPLES, stop=stop, seed=-(2**63), top_k=2**70, max_tokens=1)
    assert len(reply.json()["choices"]) == limits.SAMPLES
    assert served.post(response_format=schema_format(nested(limits.SCHEMA_DEPTH - 1))).status_code == 200


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("json_schema"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "function", "name", "schema", "1"]), inner)
    ),
    max_leaves=8,
)
field_names = st.sampled_from(sorted(ChatRequest.model_fields | CompletionRequest.model_fields))


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["/chat/completions", "/completions", "/tokenize"]), field_names, json_values)
def test_no_value_of_any_field_causes_a_5xx(served, path, field, value):
    response = served.http.post(path, content=json.dumps({"messages": HI, "prompt": "Hi", field: value}))
    assert response.status_code in (200, 400, 404)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ["word " * 5000, "x" * 4_000_000, "a b " * 1_000_000], ids=len)
def test_a_prompt_past_the_context_gets_the_400_that_clients_match(served, stream, text):
    error = error_of(served.post(messages=[{"role": "user", "content": text}], stream=stream), 400)
    assert error["code"] == "context_length_exceeded" and error["code"] in error["message"]
    assert "This model's maximum context length is 4096" in error["message"]


def test_a_huge_body_is_refused_with_or_without_its_length(served):
    piece = b" " * 2**20
    error_of(served.http.post("/v1/completions", content=piece * 9), 413)
    error_of(served.http.post("/v1/completions", content=(piece for _ in range(9))), 413)


def test_unknown_models_routes_and_methods(served):
    assert error_of(served.post(model="gpt-4"), 404)["code"] == "model_not_found"
    assert served.client.models.retrieve("scripted").id == "scripted"
    error_of(served.http.get("/v1/models/other"), 404)
    error_of(served.http.post("/v1/embeddings"), 404)
    error_of(served.http.get("/v1/chat/completions"), 405)


@pytest.mark.parametrize("state", ["starting", "draining", "broken"])
def test_an_engine_that_is_not_ready_gives_503(served, engine, state):
    engine.state = state
    assert state in error_of(served.http.get("/health"), 503)["message"]
    error_of(served.post(stream=True), 503)
    assert served.http.get("/metrics").status_code == 200


def test_a_full_queue_and_a_long_wait_give_429(served, engine):
    engine.refusal = QueueFull("full")
    response = served.post(stream=True)
    assert error_of(response, 429)["code"] == "queue_full" and int(response.headers["retry-after"]) > 0
    engine.refusal = engine.reply = None
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(served.post)
        wait_until(lambda: engine.requests, "the request is submitted")
        engine.requests[0].listener(Update([], error=QueueTimeout("too long")))
        assert error_of(waiting.result(), 429)["code"] == "queue_timeout"


def test_a_fault_of_the_server_is_a_500_in_openai_s_shape(served, engine):
    engine.refusal = ZeroDivisionError("internal detail")
    assert "internal detail" not in error_of(served.post(), 500)["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("started", [False, True])
def test_hanging_up_cancels_every_choice(served, engine, stream, started):
    engine.reply = None
    with served.send_raw(stream=stream, n=2):
        wait_until(lambda: engine.requests, "the request is submitted")
        if started:
            engine.requests[0].listener(Update([70]))
    wait_until(lambda: engine.cancelled == engine.requests, "the request is cancelled")


def test_a_stalled_reader_holds_up_no_one_and_is_dropped(served, engine):
    engine.reply = None
    with served.send_raw(stream=True, return_token_ids=True):
        wait_until(lambda: engine.requests, "the request is submitted")
        stalled, engine.reply = engine.requests[0], "Hello."

        def feed():
            stalled.listener(Update([1500] * (limits.UNREAD_TOKENS // 8)))
            assert served.http.get("/health").status_code == 200
            return stalled in engine.cancelled

        wait_until(feed, "the reader is dropped")
        assert served.chat().choices[0].message.content == "Hello."


@pytest.mark.parametrize(
    ("owner", "method", "fields"),
    [
        (Tokenizer, "encode", {"messages": [{"role": "user", "content": " ab" * 1500}]}),
        (GrammarCompiler, "compile", {"response_format": {"type": "json_object"}}),
    ],
)
def test_streams_go_on_while_a_long_prompt_or_a_grammar_is_prepared(served, engine, monkeypatch, owner, method, fields):
    entered, release, original = threading.Event(), threading.Event(), getattr(owner, method)

    def held(*arguments, **options):
        if not entered.is_set():
            entered.set()
            assert release.wait(PATIENCE)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, held)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(served.post, **fields)
        assert entered.wait(PATIENCE)
        assert events(served.post(stream=True).text)[-1]["choices"][0]["finish_reason"] == "stop"
        assert served.http.get("/health").status_code == 200 and not slow.done()
        release.set()
        assert slow.result().status_code == 200


def test_the_log_has_request_ids_and_a_summary_but_no_prompt(tokenizer, caplog, monkeypatch):
    monkeypatch.setattr(metrics, "SUMMARY_SECONDS", 0.01)
    caplog.set_level(logging.DEBUG, "ling")
    secret = [{"role": "user", "content": "my secret"}]
    with Served(ScriptedEngine(tokenizer), api_key="right-key") as served:
        served.http.headers["authorization"] = "Bearer right-key"
        replies = [served.post(messages=secret), served.post(messages=[{"role": "my secret"}])]
        served.http.headers["authorization"] = "Bearer wrong-key"
        replies.append(served.post(messages=secret))
        wait_until(lambda: "0 running, 0 waiting" in caplog.text, "a summary is logged")
    assert all(reply.headers["x-request-id"] in caplog.text for reply in replies)
    assert "secret" not in caplog.text and "-key" not in caplog.text
