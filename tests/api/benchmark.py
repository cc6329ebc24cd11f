"""How much the HTTP side can carry: `python -m tests.api.benchmark [MODEL_FOLDER]`.

The server runs in a process of its own, over an engine that makes random tokens on a timer. Without a folder, the
vocabulary is a made-up one of Ling's size.
"""

import asyncio
import gc
import json
import multiprocessing
import random
import statistics
import sys
import sysconfig
import tempfile
import threading
import time
from pathlib import Path

import psutil
import uvloop

from ling.engine.request import Update
from ling.engine.stats import Stats
from ling.text.tokenizer import load_tokenizer
from tests.api.scripted import HI, Served

LAUNCH_SECONDS = 0.004
LOADS = [(1, 10), (64, 1), (256, 1), (256, 4)]  # streams, and tokens that each gets from a launch
LAUNCHES = 750


class TimedEngine:
    """A request's `top_k` says how many tokens a launch gives it."""

    model_name, max_model_len, state = "timed", 32768, "ready"

    def __init__(self, tokenizer, submitted, lateness):
        self.tokenizer, self._submitted, self._lateness = tokenizer, submitted, lateness
        self._left = {}
        threading.Thread(target=self._launch_for_ever, daemon=True).start()

    def submit(self, *requests):
        self._submitted.value = time.monotonic()
        self._left.update((request, request.params.max_tokens) for request in requests)

    def cancel(self, request):
        pass

    def stats(self):
        return Stats()

    def _launch_for_ever(self):
        pool = random.Random(0).choices(range(256, self.tokenizer.token_count - 400), k=2**16)
        due, launch = time.monotonic(), 0
        while True:
            due = max(due + LAUNCH_SECONDS, time.monotonic())
            time.sleep(max(due - time.monotonic(), 0))
            self._lateness[launch % LAUNCHES] = time.monotonic() - due
            launch += 1
            for row, (request, left) in enumerate(list(self._left.items())):
                start = (launch * 997 + row * 16) % 65000
                tokens = pool[start : start + min(request.params.top_k, left)]
                self._left[request] = left = left - len(tokens)
                if not left:
                    del self._left[request]
                request.listener(Update(tokens, finish_reason=None if left else "length"))


def serve(folder, connection, submitted, lateness):
    with Served(TimedEngine(load_tokenizer(folder, made_up_size=157_184), submitted, lateness)) as served:
        gc.freeze()  # these three as in `ling serve`
        gc.set_threshold(20_000)
        sys.setswitchinterval(1e-4)
        connection.send(served.address)
        connection.recv()


async def stream(address, path, **fields):
    """When the request was sent, and the whole response."""
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = json.dumps({"stream": True, "stream_options": options, "max_tokens": 1, "top_k": 1} | fields).encode()
    reader, writer = await asyncio.open_connection(*address)
    await asyncio.sleep(0.005)  # the server accepts meanwhile, as for a connection that is kept alive
    sent = time.monotonic()
    writer.write(b"POST %b HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (path, len(body), body))
    response = await reader.read()
    writer.close()
    assert b'"finish_reason":"length"' in response, response[-500:]
    return sent, response


async def measure(folder, address, server, submitted, lateness):
    print("streams  offered/s  tokens/s  chunks/s  server CPU  engine late: median, 99%")
    for streams, step in LOADS:
        cpu, start = sum(server.cpu_times()[:2]), time.monotonic()
        fields = {"messages": HI, "max_tokens": step * LAUNCHES, "top_k": step}
        replies = await asyncio.gather(*(stream(address, b"/v1/chat/completions", **fields) for _ in range(streams)))
        seconds, late = time.monotonic() - start, statistics.quantiles(lateness[:], n=100)
        chunks = sum(response.count(b"data: ") for _, response in replies)
        print(
            f"{streams:7} {streams * step / LAUNCH_SECONDS:10.0f} {streams * step * LAUNCHES / seconds:9.0f}"
            f" {chunks / seconds:9.0f} {(sum(server.cpu_times()[:2]) - cpu) / seconds:11.0%}"
            f"  {late[49] * 1000:.2f} ms, {late[98] * 1000:.2f} ms"
        )

    tokenizer = load_tokenizer(folder, made_up_size=157_184)
    ids = tokenizer.encode((Path(sysconfig.get_path("stdlib")) / "pydoc_data/topics.py").read_text()[:100_000])
    short, long = tokenizer.decode(ids[:128]), tokenizer.decode(ids[:8192])
    print("\nFrom the client's write to `submit`, median of 30")
    for name, path, fields in [
        ("128 token ids", b"/v1/completions", lambda n: {"prompt": ids[:128]}),
        ("128-token chat", b"/v1/chat/completions", lambda n: {"messages": [{"role": "user", "content": short}]}),
        ("8K token ids", b"/v1/completions", lambda n: {"prompt": ids[:8192]}),
        ("8K of text seen before", b"/v1/completions", lambda n: {"prompt": f"{long} {n}"}),
        ("8K of new text", b"/v1/completions", lambda n: {"prompt": long, "cache_salt": str(n)}),
    ]:
        times = []
        for n in range(30):
            sent, _ = await stream(address, path, **fields(n))
            times.append(submitted.value - sent)
        print(f"{name:24} {statistics.median(times) * 1000:.2f} ms")


def main(folder):
    submitted, lateness = multiprocessing.RawValue("d"), multiprocessing.RawArray("d", LAUNCHES)
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=serve, args=(folder, theirs, submitted, lateness), daemon=True)
    process.start()
    uvloop.run(measure(folder, ours.recv(), psutil.Process(process.pid), submitted, lateness))
    ours.send("done")
    process.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        main(sys.argv[1] if sys.argv[1:] else empty)
