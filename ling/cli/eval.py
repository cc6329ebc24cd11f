"""Measure a model's perplexity on a text, and what a lower precision costs on it.

With --quantize or --kv-cache the model is compared with itself without them. --baseline compares it with another
precision or another checkpoint instead. One model is in memory at a time.

examples:
  ling eval --model inclusionAI/Ling-mini-2.0 --quantize int4 notes.txt
  ling eval --model Ling-mini-int4 --baseline inclusionAI/Ling-mini-2.0 notes.txt
"""

import argparse
import codecs
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ling.settings import Settings, SettingsError, add_flags, from_args, number

if TYPE_CHECKING:
    from ling.engine.loading import Model
    from ling.model.evaluate import Predictions

_PRECISIONS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}
_FLAGS = ("model", "quantize", "dtype", "device", "kv_cache", "yarn")
_BYTES_PER_TOKEN = 64  # read from the file for each token wanted: far more than any text needs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a text file in UTF-8, or - for standard input")
    add_flags(parser, _FLAGS)
    parser.add_argument(
        "--baseline", metavar="WHAT", help=f"{', '.join(_PRECISIONS)}, a hub id or folder, or none for no comparison"
    )
    count = number(int, 1, 2**24)
    parser.add_argument("--window", type=count, default=512, metavar="N", help="tokens read together (default: 512)")
    parser.add_argument(
        "--max-tokens", type=count, default=16384, metavar="N", help="most tokens to predict (default: 16384)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    text = _read_text(args.file, (args.max_tokens + 1) * _BYTES_PER_TOKEN)

    from ling.engine.loading import Model
    from ling.engine.ranks import lone_mesh
    from ling.model.evaluate import compare, cut_windows, perplexity

    flags = from_args(args)
    settings = Settings(**{name: getattr(flags, name) for name in _FLAGS}, max_batch_size=1)
    model = Model(settings, lone_mesh(settings))
    try:
        baselines = [(each, Model(each, lone_mesh(each))) for each in _baseline(settings, args.baseline)]
    except ValueError as error:
        choices = f"{', '.join(_PRECISIONS)}, a checkpoint, or none"
        raise SettingsError(f"The baseline cannot run; --baseline may be {choices}. {error}") from None
    runs = [(settings, model), *baselines]
    if model.config.stored_quantize and settings.kv_cache == "auto" and len(runs) > 1 and runs[1][1].name == model.name:
        raise SettingsError(
            f"{model.name} is already {model.config.stored_quantize}. Give --baseline the original checkpoint."
        )
    tokens = model.tokenizer.encode(text)
    if len(tokens) < 2:
        raise SettingsError(f"{args.file} has fewer than two tokens, so there is nothing to predict.")
    for _, other in runs:
        if args.window > other.config.max_positions:
            raise SettingsError(f"--window is {args.window}, but the model's context is {other.config.max_positions}.")
        if other.config.vocab_size != model.config.vocab_size or other.tokenizer.encode(text) != tokens:
            raise SettingsError(f"{other.name} has another vocabulary than {model.name}, so they cannot be compared.")
    windows = cut_windows(tokens[: args.max_tokens + 1], args.window)
    results = [_predict(*each, windows) for each in runs]

    report: dict[str, Any] = {"model": model.name, "precision": _precision(*runs[0])}
    report |= {
        "tokens": len(results[0].targets),
        "window": args.window,
        "whole_text": len(tokens) <= args.max_tokens + 1,
    }
    if len(results) == 1:
        report["perplexity"] = perplexity(results[0])
    else:
        report |= {"baseline": runs[1][1].name, "baseline_precision": _precision(*runs[1])} | asdict(compare(*results))
    if not all(math.isfinite(value) for value in report.values() if isinstance(value, float)):
        raise SettingsError("The model's logits are not finite, so its weights are damaged. Download them again.")
    print(json.dumps(report, indent=2) if args.json else _describe(report))


def _read_text(file: str, most_bytes: int) -> str:
    try:
        with sys.stdin.buffer if file == "-" else open(file, "rb") as stream:
            data = stream.read(most_bytes)
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < most_bytes)
    except OSError as error:
        raise SettingsError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{file} is not UTF-8 text (see byte {error.start}). Convert it, as with iconv.") from None
    return text.replace("\r\n", "\n")


def _baseline(settings: Settings, baseline: str | None) -> list[Settings]:
    plain = replace(settings, quantize=None, kv_cache="auto")
    if baseline is None:
        return [] if plain == settings else [plain]
    word = baseline.lower().replace("bf16", "bfloat16").replace("fp32", "float32")
    if word == "none":
        return []
    return [replace(plain, **_PRECISIONS.get(word, {"model": baseline}))]


def _precision(settings: Settings, model: "Model") -> str:
    weights = settings.quantize or model.config.stored_quantize or str(model.dtype).removeprefix("torch.")
    return weights if settings.kv_cache == "auto" else f"{weights} with an {settings.kv_cache} KV cache"


def _predict(settings: Settings, model: "Model", windows: Sequence[Sequence[int]]) -> "Predictions":
    import torch

    from ling.engine.ranks import lone_mesh
    from ling.model.decoder import Decoder
    from ling.model.evaluate import predict
    from ling.model.hub import find_model
    from ling.model.loader import load_weights

    config, shard, device = model.config, model.shard, lone_mesh(settings).device
    weights = load_weights(find_model(model.name), config, shard, device, model.dtype, settings.quantize)
    decoder = Decoder(config, shard, weights, max_positions=len(windows[0]))
    return predict(decoder, windows, _precision(settings, model), torch.int8 if settings.kv_cache == "int8" else None)


def _describe(report: dict[str, Any]) -> str:
    part = "" if report["whole_text"] else " (the text's start; --max-tokens takes more)"
    lines = {
        "Model": f"{report['model']} in {report['precision']}",
        "Tokens": f"{report['tokens']:,} in windows of {report['window']:,}{part}",
        "Perplexity": f"{report['perplexity']:.4f}",
    }
    if "baseline" in report:
        lines |= {
            "Baseline": f"{report['baseline']} in {report['baseline_precision']}",
            "Its perplexity": f"{report['baseline_perplexity']:.4f}",
            "KL divergence": "mean {mean_kl:.4f} +/- {mean_kl_error:.4f}, median {median_kl:.4f}, "
            "99th percentile {p99_kl:.4f} nats".format(**report),
            "Same top token": f"{report['top_token_agreement']:.1%}",
        }
    return "\n".join(f"{label:<16}{text}" for label, text in lines.items())
