import json
import os
import sys
from pathlib import Path

import pytest

from tests.servers import ROOT

CASES = json.loads((ROOT / "tests/fixtures/expected.json").read_text())["cases"]


@pytest.fixture
def env(tiny_model):
    """Variables that serve the tiny checkpoint, with this interpreter's tools on the path."""
    return {
        "LING_MODEL": tiny_model,
        "LING_SERVED_MODEL_NAME": "tiny",
        "LING_DEVICE": "cpu",
        "LING_DTYPE": "float32",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }


@pytest.fixture
def held_index(tiny_model, tmp_path):
    """The index of a copy of the tiny checkpoint. It is a pipe, so loading waits until it is written."""
    index = tmp_path / "model.safetensors.index.json"
    for file in tiny_model.iterdir():
        if file.name != index.name:
            (tmp_path / file.name).symlink_to(file)
    os.mkfifo(index)
    return index


def assert_reference_answers(server, api_key="none", longest=100):
    """The server continues the reference prompts, in one batch, as the official model code does."""
    cases = [case for case in CASES if len(case["prompt_ids"]) <= longest]
    reply = server.client(api_key).completions.create(
        model="tiny",
        prompt=[case["prompt_ids"] for case in cases],
        max_tokens=24,
        temperature=0,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )
    assert [choice.token_ids for choice in reply.choices] == [case["greedy_ids"] for case in cases] != []


def begin_stream(server, tokens, api_key="none"):
    """A stream of `tokens` tokens, of which the first chunk has been read."""
    stream = server.client(api_key).completions.create(
        model="tiny",
        prompt="Hello",
        max_tokens=tokens,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    next(stream)
    return stream


def listening_addresses(processes):
    return {found.laddr.ip for process in processes for found in process.net_connections() if found.status == "LISTEN"}
