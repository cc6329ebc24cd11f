import asyncio
import io
import os
import sys

import httpx
import pexpect
from rich.console import Console

from ling.client import Client
from ling.terminal import markdown
from ling.terminal.conversation import Conversation
from tests.servers import PATIENCE, ROOT, wait_until

DOCUMENT = (
    "# Title\n\nA `Vec<T>`, a <b>tag</b> and \x1b[2J**bold**.\n\n1. one\n\n2. two\n\n```py\na = 1\n\nb = 2\n```\n\nEnd"
)


def test_a_session_in_a_terminal(tiny_server):
    words = ["-m", "ling", "chat", "--url", tiny_server.url, "--temperature", "0"]
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with pexpect.spawn(sys.executable, words, cwd=ROOT, env=env, encoding="utf-8", timeout=PATIENCE) as chat:

        def say(keys, reply):
            chat.expect(">>>")
            chat.send(keys + "\r")
            chat.expect(reply)

        def running():
            return 'running{model_name="tiny"} 1' in httpx.get(f"{tiny_server.url}/metrics", verify=False).text

        say("/help", "/system")
        say("/temp hot", "not a number from 0 to 2")
        say("/nothing", "no command /nothing")
        say("/tokens 5", "max_tokens: 5")
        say("/system one\x1b\rtwo", "system: one\\S*\r\n\\S*two")
        say("Hello", r"5 tokens, [\d,.]+ tok/s, first token [\d,]+ ms, \d+ cached. Cut short")
        say("/tokens 40000", "max_tokens: 40000")
        say("Again", "maximum context length.*/clear")
        say("/more", "(\x1b\\[2K.*){3}")  # the answer has been redrawn
        chat.sendintr()
        chat.expect("Cut short; /more")
        wait_until(lambda: not running(), "the request is cancelled")
        say("/clear", "cleared")
        say("/more", "no unfinished answer")
        say("/exit", pexpect.EOF)
    assert chat.exitstatus == 0


def test_more_continues_the_very_same_answer(tiny_server):
    async def answer(max_tokens, more):
        async with Client(tiny_server.url, None) as client:
            chat = Conversation(client, await client.model(), {"temperature": 0, "max_tokens": max_tokens})
            await chat._ask("Hello")
            for _ in range(more):
                await chat._command("more", None)
            return chat._unfinished

    assert asyncio.run(answer(4, more=2)) == asyncio.run(answer(12, more=0)) != []


def test_markdown_is_the_same_however_it_is_cut_and_holds_no_escape():
    def drawn(pieces):
        console = Console(file=io.StringIO(), width=60)
        stream = markdown.MarkdownStream(console)
        for piece in pieces:
            stream._next_frame = 0
            stream.add(piece)
        stream.close()
        return [line.strip() for line in console.file.getvalue().splitlines() if line.strip()]

    lines = ["Title", "A Vec<T>, a <b>tag</b> and [2Jbold.", "1 one", "2 two", "a = 1", "b = 2", "End"]
    assert drawn([DOCUMENT]) == drawn(DOCUMENT) == lines
