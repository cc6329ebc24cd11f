"""Mixed requests against a running ling server, a third of them cancelled at random moments.

    python -m tests.soak http://127.0.0.1:8000 --requests 10000 --pid SERVER_PID

Start the server with a --memory-limit that leaves less cache than the clients need, so that it has to preempt. The
report is JSON, and the exit status is 1 if a request failed, a block stayed in use or memory grew.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog", "rain", "falls", "on", "old", "stone"]
SCHEMA = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
MOST_GROWTH = 0.1  # of the memory after the first fifth of the requests
KINDS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.05},
    {"top_k": 5, "presence_penalty": 1, "logit_bias": {"5": 3}},
    {"n": 3},
    {"cache_salt": "other"},
    {"stop": ["e", "\n"], "ignore_eos": False},
    {"logprobs": 2, "echo": True},
    {"messages": None, "logprobs": True},
    {
        "messages": None,
        "ignore_eos": False,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    },
]


def make_request(rng, options):
    """Half of the prompts begin like others."""
    length = rng.randint(1, options.prompt_words)
    shared = random.Random(rng.randrange(4)).choices(WORDS, k=rng.choice([0, length * 3 // 4]))
    prompt = " ".join(shared + rng.choices(WORDS, k=length - len(shared)))
    body = {"max_tokens": rng.randint(1, options.max_tokens), "ignore_eos": True, **rng.choice(KINDS)}
    if rng.random() < 0.7:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if "messages" in body:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": prompt}]}
    return "/v1/completions", body | {"prompt": prompt}


async def complete(session, path, body):
    """What is wrong with the reply, or None."""
    async with session.post(path, json=body) as response:
        text = await response.text()
    if response.status != 200:
        return f"{response.status} {text[:200]}"
    events = (
        [line[6:] for line in text.split("\n") if line.startswith("data: ")] if "stream" in body else [text, "[DONE]"]
    )
    replies = [json.loads(event) for event in events[:-1]]
    if events[-1] != "[DONE]" or any("error" in reply for reply in replies):
        return f"the stream broke: {events[-2:]}"
    samples = body.get("n", 1)
    if sum(bool(choice["finish_reason"]) for reply in replies for choice in reply["choices"]) != samples:
        return "a choice did not finish exactly once"
    if body["ignore_eos"] and replies[-1]["usage"]["completion_tokens"] != samples * body["max_tokens"]:
        return "the number of tokens is wrong"
    return None


async def read_metrics(session):
    async with session.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {sample.name.removeprefix("ling:"): sample.value for family in families for sample in family.samples}


def memory_mib(pid):
    """Resident memory of a process and its descendants, and the memory in use on the GPUs."""
    server = psutil.Process(pid)
    used = {"host": sum(process.memory_info().rss for process in [server, *server.children(recursive=True)]) >> 20}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        used["gpu"] = sum(map(int, subprocess.check_output(query, text=True).split()))
    return used


async def soak(options):
    tally, problems, memory, began = Counter(), Counter(), [], time.monotonic()
    numbers = iter(range(options.requests))
    latency = 1.0  # a running mean, within which cancellations fall

    async def client(session):
        nonlocal latency
        for number in numbers:
            if options.pid and number and number % max(options.requests // 5, 1) == 0:
                memory.append(memory_mib(options.pid))
            rng, start = random.Random(f"{options.seed} {number}"), time.monotonic()
            path, body = make_request(rng, options)
            cancel = number % 3 == 0
            if cancel:  # long enough to be still running, mostly
                body["max_tokens"] = options.max_tokens
            try:
                problem = await asyncio.wait_for(
                    complete(session, path, body), rng.random() * latency if cancel else 600
                )
            except (TimeoutError, aiohttp.ClientError) as error:
                if cancel and isinstance(error, TimeoutError):
                    tally["cancelled"] += 1
                    continue
                problem = repr(error)
            if problem:
                problems[problem] += 1
            else:
                tally["completed"] += 1
                latency += (time.monotonic() - start - latency) / 10

    headers = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(options.url, headers=headers, connector=connector, timeout=timeout) as session:
        before = await read_metrics(session)
        await asyncio.gather(*(client(session) for _ in range(options.clients)))
        for _ in range(300):
            after = await read_metrics(session)
            left = {
                name: after[name] for name in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
            }
            if not any(left.values()):
                break
            await asyncio.sleep(0.1)
        else:
            problems[f"the server did not become empty: {left}"] += 1
    if options.pid:
        memory.append(memory_mib(options.pid))
        if any(memory[-1][kind] > (1 + MOST_GROWTH) * memory[0][kind] for kind in memory[0]):
            problems["memory grew"] += 1
    totals = ("generation_tokens", "prompt_tokens", "prefix_cache_hits", "num_preemptions")
    return {
        **tally,
        **{name: int(after[f"{name}_total"] - before[f"{name}_total"]) for name in totals},
        "seconds": round(time.monotonic() - began),
        "memory_mib_by_fifth": memory,
        "problems": dict(problems),
    }


def run(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="without /v1")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prompt-words", type=int, default=1000)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--pid", type=int, help="the server's first process, to watch its memory")
    parser.add_argument("--api-key", default=os.environ.get("LING_API_KEY"))
    parser.add_argument("--seed", type=int, default=0)
    return asyncio.run(soak(parser.parse_args(argv)))


if __name__ == "__main__":
    report = run(sys.argv[1:])
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["problems"]))
