"""Describe a model from its config.json alone: no weights are downloaded or read.

example:
  ling info --model inclusionAI/Ling-mini-2.0
"""

import argparse
import json
from dataclasses import asdict
from typing import Any

from ling.batch import BLOCK_TOKENS
from ling.model.config import ModelConfig, Shard
from ling.model.hub import read_config
from ling.model.memory import kv_block_bytes, parameter_count, weight_bytes
from ling.model.schemes import precisions
from ling.settings import CPU_MODEL, GPU_MODEL, add_flags, from_args


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ["model"])
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    name = from_args(args).model or _default_model()
    config = read_config(name)
    shard = Shard.of(config, tiled=bool(config.stored_quantize))
    report = {
        "model": name,
        "architecture": config.architecture,
        "parameters": parameter_count(config),
        "active_parameters": parameter_count(config, active=True),
        "weight_bytes": {name: weight_bytes(config, shard, 2, scheme) for name, scheme in precisions(config).items()},
        "kv_bytes_per_token": kv_block_bytes(config, shard, 2) // BLOCK_TOKENS,
        "config": asdict(config),
    }
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        for label, text in _lines(config, report).items():
            print(f"{label:<14}{text}")


def _default_model() -> str:
    import torch

    return GPU_MODEL if torch.cuda.is_available() else CPU_MODEL


def _lines(c: ModelConfig, report: dict[str, Any]) -> dict[str, str]:
    lines = {
        "Model": report["model"],
        "Architecture": c.architecture,
        "Parameters": f"{report['parameters']:,}",
        "Active": f"{report['active_parameters']:,} for each token, with the embedding and the head",
        "Weights": ", ".join(f"{size / 1e9:,.2f} GB in {name}" for name, size in report["weight_bytes"].items()),
        "KV cache": f"{report['kv_bytes_per_token']:,} bytes a token in bfloat16",
        "Layers": f"{c.layers} of hidden size {c.hidden}"
        + (f"; {c.dense_layers} dense, of width {c.dense_width}" if c.dense_layers else ""),
        "Attention": f"{c.heads} heads and {c.kv_heads} KV heads of size {c.head_dim}",
    }
    if c.experts:
        shared = f"; a shared one of width {c.shared_width}" if c.shared_width else ""
        lines["Experts"] = f"{c.experts_per_token} of {c.experts} for each token, of width {c.expert_width}{shared}"
    yarn = f" (YaRN, {c.yarn.factor:g} x {c.yarn.original_positions:,})" if c.yarn else ""
    return lines | {"Context": f"{c.max_positions:,} tokens{yarn}", "Vocabulary": f"{c.vocab_size:,}"}
