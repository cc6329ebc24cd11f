"""Chat in the terminal, with a running server or with a model that is loaded here.

examples:
  ling chat
  ling chat --url http://gpu-node:8000 --api-key KEY
  ling chat --model inclusionAI/Ling-mini-2.0 --quantize int4
"""

import argparse
import asyncio
import sys

from ling.terminal.connection import add_connection_flags, connect, request_fields
from ling.terminal.conversation import Conversation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection_flags(parser)


async def _chat(args: argparse.Namespace) -> None:
    settings = request_fields(args) | ({"system": args.system} if args.system else {})
    async with connect(args) as client:
        await Conversation(client, await client.model(args.url and args.model), settings).run()


def run(args: argparse.Namespace) -> None:
    if not sys.stdin.isatty():
        raise ValueError("It needs a terminal. For a pipe or a file, use `ling run`.")
    asyncio.run(_chat(args))
