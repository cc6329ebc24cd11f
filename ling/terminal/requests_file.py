"""Runs a JSON Lines file of requests, many at a time, and writes a result for each in order."""

import asyncio
import json
import math
import sys
from collections import deque
from collections.abc import Iterable

from tqdm import tqdm

from ling.client import CHAT, COMPLETIONS, Client, Json, ServerError
from ling.terminal.answer import printable
from ling.terminal.connection import with_system

_HELD_RESULTS = 4096  # that may wait in memory behind one slow request
_BUSY_TRIES, _BUSY_SECONDS = 300, 1


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a number that JSON allows. Write null for the default.")
    return value


def parse_line(line: str) -> Json:
    """A line as an object. A string is a user's message, and a list is the messages."""
    try:
        line.encode()
        text = line.strip().lstrip("\ufeff")  # files that were joined have marks in the middle
        request = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except UnicodeEncodeError:
        raise ValueError("The line is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"Not JSON ({error.msg}: column {error.colno}). Write one whole request a line.") from None
    except RecursionError:
        raise ValueError("The JSON is nested too deeply.") from None
    if isinstance(request, str):
        request = [{"role": "user", "content": request}]
    return request if isinstance(request, dict) else {"messages": request}


def to_request(given: Json, defaults: Json, system: str | None) -> tuple[str, Json]:
    """The route and body for a line, which may also be in the shape of OpenAI's batch files."""
    body = given.get("body", given)
    if not isinstance(body, dict) or ("messages" in body) == ("prompt" in body):
        raise ValueError('A request needs either "messages" or "prompt".')
    body = defaults | {name: value for name, value in body.items() if value is not None} | {"stream": False}
    body.pop("stream_options", None)
    if isinstance(messages := body.get("messages"), list) and messages:
        has_own = isinstance(messages[0], dict) and messages[0].get("role") in ("system", "developer")
        body["messages"] = with_system(None if has_own else system, messages)
    return COMPLETIONS if "prompt" in body else CHAT, body


async def _post_when_free(client: Client, path: str, body: Json) -> Json:
    for _ in range(_BUSY_TRIES):
        try:
            return await client.post(path, body)
        except ServerError as error:
            if error.status != 429:
                raise
        await asyncio.sleep(_BUSY_SECONDS)
    return await client.post(path, body)


async def run_requests(client: Client, lines: Iterable[str], defaults: Json, system: str | None, at_once: int) -> None:
    places, pending = asyncio.Semaphore(at_once), deque[asyncio.Task[Json]]()
    total = failed = 0

    async def answer(number: int, line: str) -> Json:
        result: Json = {"line": number}
        try:
            given = parse_line(line)
            result |= {name: given[name] for name in ("custom_id", "id") if name in given}
            return result | {"response": await _post_when_free(client, *to_request(given, defaults, system))}
        except (ServerError, ValueError) as error:
            return result | {"error": error.error if isinstance(error, ServerError) else {"message": str(error)}}
        finally:
            progress.update()
            places.release()

    def write(result: Json) -> None:
        nonlocal failed
        with tqdm.external_write_mode():
            print(json.dumps(result), flush=True)
            if "error" in result:
                failed += 1
                print(printable(f"line {result['line']}: {result['error'].get('message')}"), file=sys.stderr)

    with tqdm(unit=" requests", disable=None, leave=False) as progress:
        try:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    await places.acquire()
                    pending.append(asyncio.create_task(answer(number, line)))
                    total += 1
                while pending and (pending[0].done() or len(pending) > _HELD_RESULTS):
                    write(await pending.popleft())
            while pending:
                write(await pending.popleft())
        finally:
            for task in pending:
                task.cancel()
    if failed or not total:
        raise ValueError(f"{failed} of {total} requests failed." if total else "The file holds no requests.")
