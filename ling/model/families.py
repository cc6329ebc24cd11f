"""How each supported architecture spells its `config.json`."""

import math
from collections.abc import Container
from dataclasses import replace
from typing import Any

from ling.model.config import GRANITE, LING, LLAMA, Llama3Rope, ModelConfig, ModelError, Yarn, yarn_attention_factor
from ling.model.stored_formats import stored_formats

Raw = dict[str, Any]

# Switches that change the arithmetic, each with the one value that the decoder implements.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_bias": False,
    "use_qkv_bias": False,
    "norm_head": False,
    "score_function": "sigmoid",
}


def parse_config(raw: Raw, generation: Raw, tensor_names: Container[str]) -> ModelConfig:
    names = raw.get("architectures")
    architecture = names[0] if isinstance(names, list) and names else None
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        raise ModelError(f"the architecture {architecture} is not supported. Choose one of {', '.join(_FAMILIES)}.")
    for key, value in _FIXED.items():
        if raw.get(key) not in (None, value):
            raise ModelError(f"{key} = {raw[key]!r} is not supported. Choose a model with {key} = {value!r}.")
    hidden, heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
    head_dim = _count(raw, "head_dim", hidden // heads)
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ModelError(f"rope_scaling must be an object or null, not {rope!r}.")
    rope = raw | rope
    positions = _count(raw, "max_position_embeddings")
    scaling = _rope_scaling(rope, positions)
    yarn = scaling if isinstance(scaling, Yarn) else None
    fields: Raw = {
        "architecture": architecture,
        "layers": _count(raw, "num_hidden_layers"),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": _count(raw, "num_key_value_heads", heads),
        "head_dim": head_dim,
        "rotary_dim": head_dim,
        "rope_theta": _number(rope, "rope_theta", 600000.0 if architecture == LING else 10000.0),
        "yarn": yarn,
        "llama3_rope": None if yarn else scaling,
        "norm_eps": _number(raw, "rms_norm_eps", 1e-6),
        "score_scale": head_dim**-0.5,
        "vocab_size": _count(raw, "vocab_size"),
        "max_positions": max(positions, int(yarn.factor * yarn.original_positions)) if yarn else positions,
        "stop_tokens": _stop_tokens(raw, generation),
        "tied_head": bool(raw.get("tie_word_embeddings")),
        "stored_dtype": str(raw.get("dtype") or raw.get("torch_dtype") or "bfloat16"),
    }
    config = ModelConfig(**fields | _FAMILIES[architecture](rope, fields))
    _check_consistent(config)
    if described := raw.get("quantization_config"):
        return replace(config, stored_formats=stored_formats(described, config, tensor_names))
    return config


def _ling(raw: Raw, common: Raw) -> Raw:
    head_dim, layers = common["head_dim"], common["layers"]
    width = _count(raw, "moe_intermediate_size")
    dense_layers = min(_count(raw, "first_k_dense_replace", 0, least=0), layers)
    fraction = _number(raw, "partial_rotary_factor", _count(raw, "rotary_dim", head_dim // 2) / head_dim)
    return {
        "rotary_dim": round(head_dim * fraction),
        "qk_norm": bool(raw.get("use_qk_norm", True)),
        "dense_layers": dense_layers,
        "dense_width": _count(raw, "intermediate_size") if dense_layers else 0,
        "expert_width": width,
        "shared_width": _count(raw, "moe_shared_expert_intermediate_size", width)
        * _count(raw, "num_shared_experts", 0, least=0),
        "experts": _count(raw, "num_experts"),
        "experts_per_token": _count(raw, "num_experts_per_tok"),
        "expert_groups": _count(raw, "n_group", 8),
        "kept_groups": _count(raw, "topk_group", 4),
        "router": "sigmoid",
        "router_bias": True,
        "routed_scale": _number(raw, "routed_scaling_factor", 1.0),
    }


def _granite(raw: Raw, common: Raw) -> Raw:
    return {
        "dense_layers": 0,
        "expert_width": _count(raw, "intermediate_size"),
        "experts": _count(raw, "num_local_experts"),
        "experts_per_token": _count(raw, "num_experts_per_tok"),
        "score_scale": _number(raw, "attention_multiplier", 1.0),
        "embedding_scale": _number(raw, "embedding_multiplier", 1.0),
        "branch_scale": _number(raw, "residual_multiplier", 1.0),
        "logit_scale": 1 / _number(raw, "logits_scaling", 1.0),
    }


def _llama(raw: Raw, common: Raw) -> Raw:
    return {"dense_layers": common["layers"], "dense_width": _count(raw, "intermediate_size")}


_FAMILIES = {LING: _ling, GRANITE: _granite, LLAMA: _llama}


def _rope_scaling(rope: Raw, positions: int) -> Yarn | Llama3Rope | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind not in ("yarn", "llama3") or rope.get("mscale") or rope.get("mscale_all_dim"):
        named = "YaRN with mscale" if kind == "yarn" else repr(kind)
        raise ModelError(f"the RoPE scaling {named} is not supported. Choose a model with plain RoPE or YaRN.")
    factor, original = _number(rope, "factor"), _count(rope, "original_max_position_embeddings", positions)
    if kind == "llama3":
        return Llama3Rope(factor, original, _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor"))
    return Yarn(
        factor=factor,
        original_positions=original,
        attention_factor=_number(rope, "attention_factor", yarn_attention_factor(factor)),
        beta_fast=_number(rope, "beta_fast", 32.0),
        beta_slow=_number(rope, "beta_slow", 1.0),
        truncate=bool(rope.get("truncate", True)),
    )


def _stop_tokens(*sources: Raw) -> tuple[int, ...]:
    tokens = []
    for source in sources:
        value = source.get("eos_token_id")
        tokens += value if isinstance(value, list) else [] if value is None else [value]
    if any(type(token) is not int or token < 0 for token in tokens):
        raise ModelError(f"eos_token_id must hold token ids, not {tokens!r}.")
    return tuple(sorted(set(tokens)))


def _check_consistent(c: ModelConfig) -> None:
    if c.heads % c.kv_heads:
        raise ModelError(f"{c.kv_heads} KV heads do not divide {c.heads} heads. Restore the published file.")
    if c.rotary_dim % 2 or not 0 < c.rotary_dim <= c.head_dim:
        raise ModelError(f"RoPE cannot turn {c.rotary_dim} of {c.head_dim} dimensions. Restore the published file.")
    group_size, remainder = divmod(c.experts, c.expert_groups)
    if (
        remainder
        or c.kept_groups > c.expert_groups
        or c.experts_per_token > c.kept_groups * group_size
        or (c.kept_groups < c.expert_groups and group_size < 2)
    ):
        raise ModelError(
            f"{c.experts_per_token} of {c.experts} experts cannot be chosen from {c.kept_groups} of "
            f"{c.expert_groups} equal groups. Restore the published file."
        )


def _count(raw: Raw, key: str, default: int | None = None, least: int = 1) -> int:
    value = _value(raw, key, default)
    if type(value) not in (int, float) or not value >= least or value % 1:
        raise ModelError(f"{key} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _number(raw: Raw, key: str, default: float | None = None) -> float:
    value = _value(raw, key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ModelError(f"{key} must be a positive number, not {value!r}.")
    return float(value)


def _value(raw: Raw, key: str, default: float | None) -> Any:
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise ModelError(f"{key} is missing. Restore the published file.")
    return value
