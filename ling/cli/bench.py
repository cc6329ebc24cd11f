"""Measure an OpenAI-compatible server through HTTP, beside the limits of the hardware.

Every request has its own random prompt. Decoding is timed only while all rows decode.

examples:
  ling bench
  ling bench --lines decode --rows 1,2,4,32 --runs 3
  ling bench --lines long --long-context 32768,131072
  ling bench --url http://127.0.0.1:8001 --model inclusionAI/Ling-mini-2.0 --json
"""

import argparse
import gc
import json
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import uvloop

from ling.bench.limits import Limits
from ling.bench.load import Load
from ling.bench.table import HEADING, KINDS, Sizes, describe, list_lines, measure
from ling.client import Client, Json, add_server_flags
from ling.model.config import ModelError
from ling.model.hub import read_config
from ling.settings import number

_SAFE_VOCABULARY = 30_000  # below the size of any common tokenizer


def _kind(text: str) -> str:
    if text not in KINDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(KINDS)}")
    return text


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(parse(part.strip()) for part in text.split(","))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = number(int, 1, 2**20)
    add_server_flags(parser)
    parser.add_argument("--served-model-name", metavar="NAME", help="(default: the server's first model)")
    parser.add_argument("--lines", type=_list_of(_kind), default=KINDS, help=f"some of {','.join(KINDS)}")
    parser.add_argument("--runs", type=count, default=5, metavar="N", help="to take the median of (default: 5)")
    parser.add_argument("--json", action="store_true", help="print one JSON object; the table goes to standard error")
    sizes = parser.add_argument_group("sizes")
    for name, parse, text in (
        ("rows", _list_of(number(int, 1, 4096)), "row counts of the decode lines"),
        ("prompt", count, "prompt tokens of a decoding row"),
        ("tokens", number(int, 2), "tokens that a decoding row writes"),
        ("long_context", _list_of(count), "mean contexts of the long lines"),
        ("prompts", _list_of(count), "lengths of the prompt lines; the longest also serves cached, restored and pause"),
        ("requests", number(int, 1, 10_000), "of the mixed load"),
        ("rate", number(float, 0.001), "requests a second in the mixed load"),
    ):
        default = getattr(Sizes, name)
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        flag = "--" + name.replace("_", "-")
        sizes.add_argument(flag, type=parse, default=default, metavar="N", help=f"{text} (default: {shown})")
    limits = parser.add_argument_group("limits (by default for the server's model on one H100)")
    limits.add_argument("--model", metavar="ID", help="hub id or folder whose config.json the server runs")
    limits.add_argument("--bandwidth", type=number(float, 1), default=3210, metavar="GB/S", help="(default: 3210)")
    limits.add_argument("--tflops", type=number(float, 0.001), default=798, metavar="N", help="(default: 798)")
    limits.add_argument("--quantize", choices=("int8", "int4"), help="(default: what a ling server reports)")


def _limits(args: argparse.Namespace, model: Json) -> Limits | None:
    source = args.model or (model.get("owned_by") == "ling" and (model.get("root") or model["id"]))
    if not source:
        return None
    try:
        config = read_config(source)
    except ModelError:
        if args.model:
            raise
        return None  # the server calls it by another name, or its folder is on another machine
    quantize = args.quantize or model.get("quantize") or config.stored_quantize
    return Limits(config, quantize, args.bandwidth * 1e9, args.tflops * 1e12, model.get("kv_cache") == "int8")


async def _bench(args: argparse.Namespace) -> Json:
    def show(text: str) -> None:
        print(text, file=sys.stderr if args.json else sys.stdout, flush=True)

    async with Client(args.url, args.api_key) as client:
        model = await client.model(args.served_model_name)
        limits = _limits(args, model)
        # The last ids are special tokens and padding.
        load = Load(client, model, limits.config.vocab_size * 9 // 10 if limits else _SAFE_VOCABULARY)
        show(f"{model['id']} at {client.url}, median of {args.runs}")
        if limits:
            card = f"{args.bandwidth:,g} GB/s and {args.tflops:g} TFLOP/s"
            show(f"Limits are for {limits.quantize or 'bfloat16'} weights at {card}. Experts are distinct, a layer.")
        else:
            show("Give --model to see the limits.")
        show(f"\n{HEADING}")
        await load.warm_up()
        gc.freeze()  # a full collection would look like a pause of the server
        results = []
        for line in list_lines(load, Sizes(**{size.name: getattr(args, size.name) for size in fields(Sizes)})):
            if line.kind in args.lines:
                results.append(await measure(line, args.runs, limits))
                show(describe(results[-1]))
    return {"version": 1, "model": model["id"], "quantize": limits and limits.quantize, "lines": results}


def run(args: argparse.Namespace) -> None:
    report = uvloop.run(_bench(args))
    if args.json:
        print(json.dumps(report, indent=2))
    if all("skipped" in line for line in report["lines"]):
        raise RuntimeError("No line could be measured.")
