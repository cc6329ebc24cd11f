"""The `openai` package against a real server on a trained model."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.servers import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Paris", "Oslo"]


class Country(BaseModel):
    name: Literal["France", "Norway"]


class Capital(BaseModel):
    city: Literal["Paris", "Oslo"]
    country: Country


@pytest.fixture(scope="module")
def client():
    with Server("--model", MODEL) as server:
        yield server.client()


def user(text):
    return [{"role": "user", "content": text}]


def test_a_streamed_answer_is_sensible(client):
    assert [model.id for model in client.models.list()] == [MODEL]
    question = user("What is the capital of France?")
    with client.chat.completions.stream(
        model=MODEL, messages=question, temperature=0, max_tokens=30, stop="."
    ) as stream:
        assert "Paris" in stream.get_final_completion().choices[0].message.content


def test_parse_gets_json_from_a_prompt_that_invites_prose(client):
    story = user("Tell me a long story about Paris, the capital of France.")
    reply = client.chat.completions.parse(model=MODEL, messages=story, response_format=Capital, temperature=0)
    assert reply.choices[0].message.parsed == Capital(city="Paris", country=Country(name="France"))
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(model=MODEL, messages=story, response_format=Capital, max_completion_tokens=2)


def test_a_forced_tool_round_trip(client):
    options = {"model": MODEL, "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0}
    messages = user("What is the temperature in Oslo?")
    forced = {"type": "function", "function": {"name": "Weather"}}
    with client.chat.completions.stream(messages=messages, tool_choice=forced, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("Weather", {"city": "Oslo"})

    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Oslo."}]
    answer = client.chat.completions.create(messages=messages, tool_choice="none", max_tokens=25, **options)
    assert "17" in answer.choices[0].message.content
