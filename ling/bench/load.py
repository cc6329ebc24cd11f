"""The loads. A coroutine is one run, and a generator a series of them. The server has never seen their prompts."""

import asyncio
import random
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from itertools import cycle
from statistics import fmean, median
from time import perf_counter

import numpy as np

from ling.batch import BLOCK_TOKENS
from ling.bench.trace import Trace, Unmeasurable, all_decoding, decode_rate
from ling.client import CHAT, COMPLETIONS, Client, Json, ServerError, streamed

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.05}
MIXED_PROMPTS, MIXED_ANSWERS = (50, 4000), (32, 256)
_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["name", "count"],
    "additionalProperties": False,
}
_METRIC = re.compile(r"^ling:(\w+).* (\S+)$", re.MULTILINE)
_GAUGE_SECONDS = 0.1

Figures = dict[str, float]


class Load:
    def __init__(self, client: Client, model: Json, vocabulary: int) -> None:
        self._client, self._model = client, model
        self._vocabulary = vocabulary
        self._random = np.random.default_rng()  # unseeded, or a second benchmark would find its prompts cached

    def _prompt(self, length: int) -> list[int]:
        return self._random.integers(0, self._vocabulary, length).tolist()

    def _body(self, prompt: list[int], tokens: int, sampling: Json = GREEDY) -> bytes:
        if len(prompt) + tokens > (context := self._model.get("max_model_len") or 2**63):
            raise Unmeasurable(f"the server's context is {context:,} tokens")
        request = {"model": self._model["id"], "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        return streamed(request | sampling)

    async def _connect(self, count: int) -> None:
        await asyncio.gather(*(self._client.text("/v1/models") for _ in range(count)))

    async def _stream(
        self, body: bytes, trace: Trace | None = None, delay: float = 0, path: str = COMPLETIONS
    ) -> Trace:
        await asyncio.sleep(delay)
        trace, count = trace or Trace(), 0
        trace.sent = perf_counter()
        async with aclosing(self._client.events(path, body)) as events:
            async for event in events:
                usage = event.get("usage") or {}
                trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                total = usage.get("completion_tokens", count + 1)  # without running usage, a chunk is a token
                if event["choices"] and total > count:
                    trace.times.append(perf_counter())
                    trace.counts.append(count := total)
        if not count:
            raise Unmeasurable("the server sent no tokens")
        return trace

    async def _metrics(self) -> Figures:
        with suppress(ServerError):  # a proxy may keep /metrics to itself
            if self._model.get("owned_by") == "ling":
                return {name: float(value) for name, value in _METRIC.findall(await self._client.text("/metrics"))}
        return {}

    async def _watch_experts(self, traces: list[Trace], readings: list[tuple[float, float]]) -> None:
        while True:
            await asyncio.sleep(_GAUGE_SECONDS)
            decoding = all(len(trace.times) > 1 for trace in traces)
            if decoding and (experts := (await self._metrics()).get("distinct_experts_per_layer")):
                readings.append((perf_counter(), experts))

    async def warm_up(self) -> None:
        await self._stream(self._body(self._prompt(16), 4))

    async def decode(self, rows: int, prompt: int, tokens: int, sampling: Json = GREEDY) -> Figures:
        bodies = [self._body(self._prompt(prompt), tokens, sampling) for _ in range(rows)]
        return await self._decode(bodies, [Trace() for _ in bodies])

    async def _decode(self, bodies: list[bytes], traces: list[Trace]) -> Figures:
        readings: list[tuple[float, float]] = []
        await self._connect(len(bodies) + 1)
        watcher = asyncio.create_task(self._watch_experts(traces, readings))
        try:
            await asyncio.gather(*map(self._stream, bodies, traces))
        finally:
            watcher.cancel()
        experts = [value for time, value in readings if time <= all_decoding(traces)[1]]
        return {"value": decode_rate(traces)} | ({"experts": fmean(experts)} if experts else {})

    async def long(self, context: int, tokens: int) -> AsyncIterator[Figures]:
        """The prompt is read once, which gives the first token's time. Later runs find it cached."""
        prompt = context - tokens // 2
        if context <= (most := self._model.get("max_model_len") or 0):
            prompt = min(prompt, most - tokens)
        body, trace = self._body(self._prompt(prompt := max(1, prompt)), tokens), Trace()
        figures = await self._decode([body], [trace])
        yield figures | {"prompt_tokens": prompt, "first_token_ms": 1000 * trace.first_token_seconds}
        while True:
            yield await self._decode([body], [Trace()])

    async def constrained(self, tokens: int) -> Figures:
        """The schema asks for more records than there are tokens for, so even random weights never finish."""
        schema = {"type": "array", "items": _RECORD, "minItems": tokens // 4 + 1}
        held = {"response_format": {"type": "json_schema", "json_schema": {"name": "stock", "schema": schema}}}
        messages = [{"role": "user", "content": f"List what shop {self._random.integers(10**9)} stocks, as JSON."}]
        request = {"model": self._model["id"], "messages": messages, "max_tokens": tokens, "ignore_eos": True} | GREEDY
        try:
            free, bound = [await self._stream(streamed(body), path=CHAT) for body in (request, request | held)]
        except ServerError as error:
            if error.status == 400:
                raise Unmeasurable(str(error)) from None
            raise
        return {"value": decode_rate([bound]), "free": decode_rate([free])}

    async def restored(self, prefix: int, new: int) -> AsyncIterator[Figures]:
        """Prompts take turns in a cache that is too small for them, so each evicts another as it comes back."""
        metrics = await self._metrics()
        if metrics.get("host_cache_tokens", 0) < 4 * prefix:
            raise Unmeasurable(f"it needs a ling server whose --host-cache holds {4 * prefix:,} tokens")
        prompts = [self._prompt(prefix) for _ in range(int(metrics["kv_cache_tokens"]) // prefix + 2)]
        computed = median([(await self._stream(self._body(prompt, 1))).first_token_seconds for prompt in prompts])
        for prompt in cycle(prompts):
            before = (await self._metrics())["host_cache_hits_total"]
            trace = await self._stream(self._body(prompt + self._prompt(new), 1))
            if (await self._metrics())["host_cache_hits_total"] - before <= prefix - BLOCK_TOKENS:
                raise Unmeasurable("the prefix did not come from the host tier")
            yield {"value": 1000 * trace.first_token_seconds, "computed_ms": 1000 * computed}

    async def first_token(self, length: int) -> Figures:
        return {"value": 1000 * (await self._stream(self._body(self._prompt(length), 1))).first_token_seconds}

    async def prompt_rate(self, length: int) -> Figures:
        return {"value": 1000 * length / (await self.first_token(length))["value"]}

    async def cached(self, prefix: int, new: int) -> Figures:
        prompt = self._prompt(prefix + new)
        longer = self._body(prompt, 1)
        await self._stream(self._body(prompt[:prefix], 1))
        trace = await self._stream(longer)
        return {"value": 1000 * trace.first_token_seconds, "cached_tokens": trace.cached_tokens}

    async def pause(self, length: int) -> Figures:
        long, endless, running = self._body(self._prompt(length), 1), self._body(self._prompt(1), length), Trace()
        await self._connect(2)
        stream = asyncio.create_task(self._stream(endless, running))

        async def wait_for_chunks(count: int) -> None:
            while len(running.times) < count:
                if stream.done():
                    stream.result()
                    raise Unmeasurable("the stream ended before the prompt was read")
                await asyncio.sleep(0.002)

        try:
            await wait_for_chunks(8)
            reading = await self._stream(long)
            await wait_for_chunks(len(running.times) + 1)
        finally:
            stream.cancel()
        await asyncio.wait([stream])
        return {"value": 1000 * running.longest_pause(reading.sent, reading.times[0])}

    async def mixed(self, requests: int, rate: float) -> Figures:
        """Poisson arrivals. Their times and lengths are the same in every run."""
        plan, now, jobs = random.Random(0), 0.0, []
        for _ in range(requests):
            jobs.append((now, plan.randint(*MIXED_PROMPTS), plan.randint(*MIXED_ANSWERS)))
            now += plan.expovariate(rate)
        bodies = [(at, self._body(self._prompt(prompt), tokens)) for at, prompt, tokens in jobs]
        await self._connect(min(requests, 64))
        traces = await asyncio.gather(*(self._stream(body, delay=at) for at, body in bodies))
        seconds = max(trace.times[-1] for trace in traces) - traces[0].sent
        figures = {
            "value": sum(trace.counts[-1] for trace in traces) / seconds,
            "prompt_tokens_per_second": sum(prompt for _, prompt, _ in jobs) / seconds,
        }
        for name, waits in {
            "first_token": [trace.first_token_seconds for trace in traces],
            "between_tokens": [gap for trace in traces for gap in trace.token_gaps()] or [0.0],
        }.items():
            figures[f"{name}_median_ms"], figures[f"{name}_p99_ms"] = (1000 * np.percentile(waits, [50, 99])).tolist()
        return figures
