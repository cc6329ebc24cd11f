"""Write one answer to standard output, or answer a JSON Lines file of requests in order.

Text that is piped in comes before the prompt. A running server answers, unless --model is given without --url.

examples:
  ling run "Why is the sky blue?"
  git diff | ling run "Write a commit message for this."
  ling run --batch requests.jsonl --model inclusionAI/Ling-mini-2.0 > results.jsonl
"""

import argparse
import asyncio
import io
import json
import os
import sys

from ling.client import CHAT
from ling.settings import number
from ling.terminal.answer import Answer, printable
from ling.terminal.connection import add_connection_flags, connect, request_fields, with_system
from ling.terminal.requests_file import run_requests

_MOST_CHARACTERS = 2**23  # the server's limit on a body


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", help="the question; the name of a .jsonl file is taken as --batch")
    parser.add_argument("--batch", metavar="FILE", help="a request on each line, or - for standard input")
    parser.add_argument(
        "--concurrency", type=number(int, 1, 1000), default=64, metavar="N", help="requests at once (default: 64)"
    )
    parser.add_argument("--json", action="store_true", help="print the server's whole reply instead of its text")
    add_connection_flags(parser)


def _open_text(name: str, errors: str) -> io.TextIOWrapper:
    try:
        file = open(0 if name == "-" else os.path.expanduser(name), "rb", closefd=name != "-")  # noqa: SIM115
    except OSError as error:
        raise ValueError(f"Cannot read {name}: {error.strerror}.") from None
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)  # type: ignore[attr-defined]


def _read_prompt(words: list[str]) -> str:
    piped = ""
    if sys.stdin and not sys.stdin.isatty():
        try:
            with _open_text("-", "strict") as file:
                piped = file.read(_MOST_CHARACTERS + 1)
        except UnicodeError:
            raise ValueError("Standard input is not UTF-8 text.") from None
    if len(piped) > _MOST_CHARACTERS:
        raise ValueError(f"Standard input is longer than {_MOST_CHARACTERS:,} characters.")
    parts = [part for part in (piped.rstrip(), " ".join(word for word in words if word != "-")) if part.strip()]
    if not parts:
        raise ValueError('There is no prompt. Try: ling run "Why is the sky blue?"')
    return "\n\n".join(parts)


async def _answer_one(args: argparse.Namespace, prompt: str) -> None:
    def show(piece: str) -> None:
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)

    async with connect(args) as client:
        model = await client.model(args.url and args.model)
        messages = with_system(args.system, [{"role": "user", "content": prompt}])
        body, answer = {"model": model["id"], "messages": messages, **request_fields(args)}, Answer()
        if args.json:
            return print(json.dumps(await client.post(CHAT, body), indent=2))
        try:
            await answer.read(client, CHAT, body, show, think=lambda thought: None)
        finally:
            if answer.text and not answer.text.endswith("\n"):
                show("\n")
        if answer.finish_reason == "length":
            print(f"The answer was cut short at {answer.tokens:,} tokens.", file=sys.stderr)


async def _answer_file(args: argparse.Namespace, name: str) -> None:
    with _open_text(name, "surrogateescape") as lines:
        async with connect(args) as client:
            defaults = {"model": (await client.model(args.url and args.model))["id"], **request_fields(args)}
            await run_requests(client, lines, defaults, args.system, args.concurrency)


def run(args: argparse.Namespace) -> None:
    if args.batch and args.prompt:
        raise ValueError("Give a prompt or --batch, not both.")
    words = " ".join(args.prompt)
    if words.lower().endswith((".jsonl", ".ndjson")) and (os.path.exists(words) or " " not in words):
        args.batch = words
    asyncio.run(_answer_file(args, args.batch) if args.batch else _answer_one(args, _read_prompt(args.prompt)))
