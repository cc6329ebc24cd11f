"""The shape of replies and streams, on scripted tokens."""

import json

import openai
import pytest

from ling.api import generation
from ling.engine.errors import Unavailable
from ling.engine.request import SamplingParams, TokenScore, Update
from tests.api.scripted import HI, events
from tests.servers import wait_until

WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
}
both_ways = pytest.mark.parametrize("stream", [False, True])


def call_text(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def answer(served, stream, **fields):
    """The first choice, as the SDK puts it together."""
    if not stream:
        return served.chat(**fields).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in served.chat(stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_whole_replies_have_openai_s_envelope_with_and_without_v1(served, prefix):
    response = served.post(f"{prefix}/chat/completions", user="someone", store=False)
    chat = openai.types.chat.ChatCompletion.model_validate(response.json())
    assert chat.id == "chatcmpl-" + response.headers["x-request-id"]
    assert (chat.choices[0].message.content, chat.choices[0].finish_reason) == ("Hello.", "stop")
    assert chat.usage.prompt_tokens == len(served.engine.requests[0].prompt)
    assert chat.usage.prompt_tokens_details.cached_tokens == 0
    text = openai.types.Completion.model_validate(served.post(f"{prefix}/completions").json())
    assert (text.choices[0].text, text.choices[0].logprobs) == ("Hello.", None)
    assert served.http.get(f"{prefix}/models").json()["data"][0]["max_model_len"] == 4096
    assert served.http.get(f"{prefix}/health").status_code == 200


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_usage_comes_in_its_own_last_chunk_and_only_if_asked(served, path):
    response = served.post(path, stream=True, n=2, stream_options={"include_usage": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, last = events(response.text)
    assert last["choices"] == [] and last["usage"] == served.post(path, n=2).json()["usage"]
    assert {chunk["id"] for chunk in chunks} == {last["id"]}
    for index in (0, 1):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert [choice["finish_reason"] for choice in own] == [None] * (len(own) - 1) + ["stop"]
        if "chat" in path:
            assert [choice["delta"].get("role") for choice in own] == ["assistant"] + [None] * (len(own) - 1)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in events(served.post(path, stream=True).text))


def test_continuous_usage_counts_the_tokens_sent_so_far(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = events(served.post(stream=True, stream_options=options, return_token_ids=True).text)
    assert chunks[0]["prompt_token_ids"] == served.engine.requests[0].prompt
    sent = 0
    for chunk in chunks:
        sent += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == sent
    assert last["usage"]["completion_tokens"] == sent == len(served.engine.tokenizer.encode("Hello.")) + 1


@both_ways
def test_a_stop_string_across_tokens_is_never_sent(served, engine, stream):
    engine.reply = " Wednesday, Thursday, and so on"
    choice = answer(served, stream, stop="day, Thu")
    assert (choice.message.content, choice.finish_reason) == (" Wednes", "stop")
    assert engine.cancelled == engine.requests


@both_ways
def test_the_start_of_a_stop_string_is_sent_when_the_reply_ends(served, engine, stream):
    engine.reply = "Monday,"
    assert answer(served, stream, stop=["day, Thu", "", "a1", "b2", "c3"]).message.content == "Monday,"


def test_a_character_of_several_tokens_is_sent_whole(served, engine):
    engine.reply = "a\N{SNOWMAN}\N{SLIGHTLY SMILING FACE}"
    assert len(engine.tokenizer.encode("\N{SNOWMAN}")) == 3
    assert "".join(chunk.choices[0].delta.content for chunk in served.chat(stream=True)) == engine.reply


def test_content_parts_give_the_prompt_of_a_string(served, engine):
    served.chat()
    served.chat([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}])
    assert engine.requests[0].prompt == engine.requests[1].prompt


def test_null_is_the_default_of_every_optional_field(served, engine):
    fields = served.http.get("/openapi.json").json()["components"]["schemas"]["ChatRequest"]["properties"]
    assert served.post(**dict.fromkeys(fields) | {"messages": HI}).status_code == 200
    assert [request.params for request in engine.requests] == [SamplingParams(stop=[], stop_token_ids=[])]


def test_the_checkpoint_s_sampling_defaults_yield_to_the_request(served, engine, monkeypatch):
    monkeypatch.setattr(engine.tokenizer, "sampling_defaults", {"temperature": 0.7, "top_k": 20, "top_p": 0.8})
    served.post(temperature=0, top_k=-1)
    params = engine.requests[0].params
    assert (params.temperature, params.top_k, params.top_p) == (0, -1, 0.8)


def test_a_developer_message_reaches_the_model(served, engine):
    served.chat([{"role": "developer", "content": "Be brief."}, *HI])
    assert "<role>SYSTEM</role>Be brief." in engine.last_prompt


def test_a_control_token_counts_in_a_raw_prompt_and_nowhere_else(served, engine):
    end = "<|role_end|>"
    end_id = engine.tokenizer.control_tokens[end]
    halves = [{"type": "text", "text": f"a{end}b"}, {"type": "text", "text": end}]
    tool = {"type": "function", "function": {"name": "f", "description": end, "parameters": {end: [end]}}}
    served.chat([{"role": "user", "content": halves}], tools=[tool])
    assert engine.requests[-1].prompt.count(end_id) == 2  # the template's own, after the tools and the message
    assert engine.last_prompt.count(end) == 7
    served.post("/v1/completions", prompt=f"a{end}")
    assert engine.requests[-1].prompt[-1] == end_id


def test_choices_are_numbered_by_prompt_then_sample(served, engine):
    reply = served.post("/v1/completions", prompt=[[5, 6], [7]], n=2, seed=2**63 - 1, return_token_ids=True).json()
    assert [(c["index"], c["prompt_token_ids"]) for c in reply["choices"]] == [
        (0, [5, 6]),
        (1, [5, 6]),
        (2, [7]),
        (3, [7]),
    ]
    assert reply["usage"]["prompt_tokens"] == 3
    seeds = [request.params.seed for request in engine.requests]
    assert seeds[:2] == seeds[2:] and seeds[0] != seeds[1] and all(-(2**63) <= seed < 2**63 for seed in seeds)
    assert {request.params.max_tokens for request in engine.requests} == {16}


@both_ways
def test_tool_calls_leave_the_content(served, engine, stream):
    engine.reply = f"Let me look.\n{call_text('Paris')}\n{call_text('}</tool_call>')}"
    choice = answer(served, stream, tools=[WEATHER])
    calls = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
    assert [(call.function.name, json.loads(call.function.arguments)["city"]) for call in calls] == [
        ("weather", "Paris"),
        ("weather", "}</tool_call>"),
    ]
    assert calls[0].id and calls[0].id != calls[1].id


def test_a_streamed_call_has_its_index_always_and_its_name_once(served, engine):
    engine.reply = None
    with served.chat(tools=[WEATHER], stream=True) as stream:
        pieces = []
        for token in engine.tokenizer.encode(call_text("Paris")):
            engine.requests[0].listener(Update([token]))
            pieces += next(stream).choices[0].delta.tool_calls or []
    first, *rest = pieces
    assert (first.index, first.type, first.function.name) == (0, "function", "weather") and first.id
    assert len(rest) > 3 and {(piece.index, piece.id, piece.function.name) for piece in rest} == {(0, None, None)}
    assert "".join(piece.function.arguments for piece in pieces) == '{"city": "Paris"}'


@both_ways
def test_a_long_reply_is_joined_in_order(served, engine, stream, monkeypatch):
    monkeypatch.setattr(generation, "_LOOSE_DELTAS", 2)
    monkeypatch.setattr(generation, "INLINE_LOGPROBS", 0)
    city = "".join(map(str, range(40)))
    engine.reply = city + call_text(city)
    choice = answer(served, stream, tools=[WEATHER], logprobs=True)
    assert (choice.message.content, choice.message.tool_calls[0].function.arguments) == (city, f'{{"city": "{city}"}}')
    assert "".join(entry.token for entry in choice.logprobs.content) == engine.reply + "<|role_end|>"


@both_ways
def test_without_parallel_calls_the_first_ends_the_reply(served, engine, stream):
    engine.reply = call_text("Paris") + call_text("Rome")
    choice = answer(served, stream, tools=[WEATHER], parallel_tool_calls=False)
    assert (choice.message.content or None, len(choice.message.tool_calls), choice.finish_reason) == (
        None,
        1,
        "tool_calls",
    )


def test_tool_choice_none_neither_offers_nor_parses_calls(served, engine):
    engine.reply = call_text("Paris")
    choice = served.chat(tools=[WEATHER], tool_choice="none").choices[0]
    assert (choice.message.content, choice.message.tool_calls) == (engine.reply, None)
    assert "weather" not in engine.last_prompt


def test_a_call_cut_short_by_the_cap_says_length(served, engine):
    engine.reply = call_text("Paris")
    cap = len(engine.tokenizer.encode(engine.reply)) - 5
    assert served.chat(tools=[WEATHER], max_tokens=cap).choices[0].finish_reason == "length"


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_calls_and_results_in_the_history_reach_the_prompt(served, engine, content):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Paris"}'}}
    result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "19 C"}]}
    served.chat([*HI, {"role": "assistant", "tool_calls": [call], **content}, result], tools=[WEATHER])
    assert f"<role>ASSISTANT</role>{call_text('Paris')}<|role_end|>" in engine.last_prompt
    assert "<tool_response>\n19 C\n</tool_response>" in engine.last_prompt


@both_ways
def test_thinking_goes_to_reasoning_content(served, engine, stream):
    engine.reply = f"<think>\nIt may rain.\n</think>\n\nTake a coat.\n{call_text('Oslo')}"
    message = answer(served, stream, tools=[WEATHER]).message
    assert (message.reasoning_content, message.content, len(message.tool_calls)) == ("It may rain.", "Take a coat.", 1)


def test_parts_of_a_character_keep_distinct_names_and_their_bytes(served, engine):
    engine.reply = None
    tokens = engine.tokenizer.encode("\N{SNOWMAN}")
    scores = [TokenScore(-1.0, [(token, -1.0), (tokens[n - 1], float("-inf"))]) for n, token in enumerate(tokens)]
    with served.chat(stream=True, logprobs=True, top_logprobs=2) as stream:
        engine.requests[0].listener(Update(tokens, scores, finish_reason="length"))
        content = next(stream).choices[0].logprobs.content
    assert bytes(byte for entry in content for byte in entry.bytes).decode() == "\N{SNOWMAN}"
    assert [(top.token, top.logprob) for top in content[0].top_logprobs] == [
        ("bytes:\\xe2", -1),
        ("bytes:\\x83", -9999),
    ]


def test_a_waiting_stream_gets_comments_and_no_role_before_its_first_token(served, engine, monkeypatch):
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.02)
    engine.reply = None
    with served.http.stream("POST", "/v1/chat/completions", json={"messages": HI, "stream": True}) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        engine.requests[0].listener(Update(engine.tokenizer.encode("ok"), finish_reason="length"))
        assert '"role":"assistant","content":"ok"' in next(line for line in lines if line.startswith("data"))


def test_a_failure_after_the_200_is_an_error_event_and_frees_the_other_choices(served, engine):
    engine.reply = None
    with served.chat(stream=True, n=2) as stream, pytest.raises(openai.APIError, match="rank 1 was lost"):
        engine.requests[0].listener(Update([], error=Unavailable("rank 1 was lost")))
        list(stream)
    wait_until(lambda: engine.requests[1] in engine.cancelled, "the request is cancelled")


def test_tokenize_and_detokenize_agree_with_generation(served, engine):
    served.chat()
    counted = served.http.post("/tokenize", json={"messages": HI}).json()
    assert counted == {"tokens": engine.requests[0].prompt, "count": len(counted["tokens"]), "max_model_len": 4096}
    text = "caf\xe9 <|role_end|>" * 1000  # longer than the context
    tokens = served.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"]
    assert served.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    info = served.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["bos_token"], info["pad_token"]) == ("<|role_end|>", None, None)
    assert "ASSISTANT" in info["chat_template"]
