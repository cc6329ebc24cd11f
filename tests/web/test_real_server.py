"""The page in front of a real server process."""

import re

import pytest
from playwright.sync_api import expect

from tests.servers import Server
from tests.web.browser import Chat

CONTEXT = 512


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--served-model-name", "tiny", "--device", "cpu", "--dtype", "float32", "--max-model-len", CONTEXT)
    with Server("--model", tiny_model, *flags) as server:
        yield server


def test_a_chat_shows_what_the_api_answers_and_its_figures(context, server):
    chat = Chat(context.new_page(), server.url)
    expect(chat.page.locator("#model")).to_have_text("tiny")
    chat.set(system="Answer briefly. " * 20, temperature=0, length=40)
    turn = chat.ask("Hello")
    expect(turn.locator(".note")).to_contain_text("Cut off at the limit of 40 tokens")

    chat.ask("Hello", 2)
    messages = [{"role": "system", "content": "Answer briefly. " * 20}, {"role": "user", "content": "Hello"}]
    reply = server.client().chat.completions.create(model="tiny", messages=messages, temperature=0, max_tokens=40)
    saved = "import('./storage.js').then((storage) => storage.loadTurns(2))"
    assert chat.page.evaluate(saved)[0]["answer"] == reply.choices[0].message.content
    cached = reply.usage.prompt_tokens_details.cached_tokens
    assert cached > 0
    expect(chat.pane(2).locator(".cached")).to_have_text(f"{cached:,} / {reply.usage.prompt_tokens:,}")
    expect(chat.pane(2).locator(".first-token")).to_have_text(re.compile(r"^[\d.]+ m?s$"))
    expect(chat.page.locator("#peak")).to_have_text(re.compile(r"peak \d"))


def test_a_full_context_says_so(context, server):
    client = server.client()

    def tokens(words):
        body = {"messages": [{"role": "user", "content": "a " * words}]}
        return client.post(f"{server.url}/tokenize", body=body, cast_to=object)["count"]

    each = tokens(2) - tokens(1)
    chat = Chat(context.new_page(), server.url)
    chat.set(temperature=0, length=100)
    refused = chat.ask("a " * 2 * CONTEXT).locator(".note")
    expect(refused).to_contain_text("The context is full. Clear this chat or send less. This model's maximum context")

    # The refused prompt is not sent again, and a limit that no longer fits yields to the context.
    filled = chat.ask("a " * ((CONTEXT - 4 - tokens(1)) // each + 1)).locator(".note")
    expect(filled).to_have_text(f"The context is full at {CONTEXT} tokens. Clear this chat to go on.")
