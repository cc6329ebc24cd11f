"""A model's shape and switches, read from `config.json` as plain data, and one rank's share of it."""

import json
import math
from collections.abc import Container
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, Literal

Quantize = Literal["int4", "int8"]
Format = Literal["int4", "int8", "fp8"]  # of a quantised matrix; None stands for a plain one

LING, GRANITE, LLAMA = "BailingMoeV2ForCausalLM", "GraniteMoeForCausalLM", "LlamaForCausalLM"
TILE_ROWS, TILE_COLUMNS = 16, 64  # the block in which kernels read a matrix
GATE_RUN = 8  # rows of gate, then as many of up
LING_LONGEST_CONTEXT = 131072
_MOST_YARN = 64  # for other models, whose makers state no limit
INDEX = "model.safetensors.index.json"
CONVERSION_RECORD = "ling-conversion.json"  # the first file that `ling convert` writes


class ModelError(ValueError):
    """A model that cannot be served as asked. The message names the cause and the remedy."""


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_positions: int
    attention_factor: float  # multiplies cos and sin
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


def yarn_attention_factor(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


@dataclass(frozen=True)
class Llama3Rope:
    """Pairs that turn fewer than `slow_turns` times in the original context are slowed by `factor`."""

    factor: float
    original_positions: int
    slow_turns: float
    fast_turns: float  # from here up they are left alone


@dataclass(frozen=True)
class Formats:
    """How each stack of `Weights` is held."""

    qkv: Format | None = None
    output: Format | None = None
    dense: Format | None = None
    shared: Format | None = None
    experts: Format | None = None
    head: Format | None = None

    @classmethod
    def of(cls, layers: Format | None, head: Format | None = None) -> "Formats":
        return cls(layers, layers, layers, layers, layers, head)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    layers: int
    dense_layers: int  # the leading layers that have no experts
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    yarn: Yarn | None = None
    llama3_rope: Llama3Rope | None = None
    qk_norm: bool = False
    norm_eps: float
    score_scale: float
    embedding_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0  # a multiplier
    dense_width: int = 0
    expert_width: int = 0
    shared_width: int = 0
    experts: int = 0
    experts_per_token: int = 0
    expert_groups: int = 1
    kept_groups: int = 1
    router: Literal["sigmoid", "softmax"] = "softmax"
    router_bias: bool = False
    routed_scale: float = 1.0
    vocab_size: int
    max_positions: int
    stop_tokens: tuple[int, ...]
    tied_head: bool
    stored_dtype: str = "bfloat16"  # of the checkpoint's unquantised tensors
    stored_formats: Formats = Formats()

    @property
    def stored_quantize(self) -> Format | None:
        """The name of a quantised checkpoint's precision: that of its experts, if they are quantised."""
        return next(filter(None, (self.stored_formats.experts, *astuple(self.stored_formats))), None)

    @property
    def moe_layers(self) -> int:
        return self.layers - self.dense_layers

    def with_yarn(self, factor: float | None) -> "ModelConfig":
        """Stretched to `factor` times the context that it was trained for. None changes nothing."""
        if factor is None:
            return self
        if self.llama3_rope:
            raise ModelError("This model already stretches its RoPE in another way. Leave --yarn out.")
        original = self.yarn.original_positions if self.yarn else self.max_positions
        most = LING_LONGEST_CONTEXT / original if self.architecture == LING else _MOST_YARN
        if not 1 <= factor <= most:
            raise ModelError(
                f"--yarn must be from 1 to {most:g} for this model, which stretches its {original:,} positions "
                f"to {int(most * original):,} at most."
            )
        yarn = Yarn(factor, original, yarn_attention_factor(factor))
        return replace(self, yarn=yarn, max_positions=int(factor * original))

    @classmethod
    def from_folder(cls, folder: str | Path) -> "ModelConfig":
        path = Path(folder) / "config.json"
        generation = path.with_name("generation_config.json")
        if not path.exists() and path.with_name(CONVERSION_RECORD).exists():
            raise ModelError(
                f"{folder} holds an unfinished conversion. Run the same `ling convert` again to finish it."
            )
        raw = read_json(path)
        indexed = raw.get("quantization_config") and path.with_name(INDEX).exists()
        names = read_index(path.parent) if indexed else ()
        try:
            return cls.from_dict(raw, read_json(generation) if generation.exists() else {}, names)
        except ModelError as error:
            raise ModelError(f"{path}: {error}") from None

    @classmethod
    def from_dict(
        cls, raw: dict[str, Any], generation: dict[str, Any] | None = None, tensor_names: Container[str] = ()
    ) -> "ModelConfig":
        from ling.model.families import parse_config

        return parse_config(raw, generation or {}, tensor_names)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ModelError(f"Cannot read {path} ({error.strerror}). Name a model's folder or its hub id.") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object. Download it again.")
    return value


def read_index(folder: Path) -> dict[str, Any]:
    """The file of each tensor."""
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict):
        raise ModelError(f"{folder / INDEX} has no weight_map. Download it again.")
    return places


@dataclass(frozen=True)
class Shard:
    """What one rank holds. Each range indexes the whole model: `len` is the rank's size, `.start` its offset."""

    tp: int
    ep: int
    rank: int  # among the `tp` ranks of its pipeline stage
    layers: range
    dense_layers: range
    moe_layers: range
    heads: range
    kv_heads: range
    dense_width: range
    shared_width: range
    experts: range
    expert_width: range
    vocabulary: range
    head_rows: int  # `vocabulary` padded to a multiple of 16; the same on every rank

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        tp: int = 1,
        ep: int = 1,
        rank: int = 0,
        *,
        pp: int = 1,
        stage: int = 0,
        tiled: bool = False,
    ) -> "Shard":
        """`tiled` asks for matrices made of whole 16 x 64 blocks, as a GPU and quantisation need."""
        if problem := split_problem(config, tp, ep, tiled):
            working = ", ".join(f"--tp {t} --ep {e}" for t, e in possible_splits(config, tiled))
            remedy = f"These work: {working}." if working else "It runs only on the CPU, without --quantize."
            raise ModelError(f"This model cannot run as --tp {tp} --ep {ep}: {problem}. {remedy}")
        if not 1 <= pp <= config.layers:
            raise ModelError(f"This model has {config.layers} layers, so --pp must be from 1 to {config.layers}.")
        layers = range(config.layers * stage // pp, config.layers * (stage + 1) // pp)
        first_moe = min(max(config.dense_layers, layers.start), layers.stop)
        kv_parts, group_ranks = min(tp, config.kv_heads), tp // ep
        head_rows = math.ceil(config.vocab_size / (tp * TILE_ROWS)) * TILE_ROWS
        return cls(
            tp=tp,
            ep=ep,
            rank=rank,
            layers=layers,
            dense_layers=range(layers.start, first_moe),
            moe_layers=range(first_moe, layers.stop),
            heads=_part(config.heads, tp, rank),
            kv_heads=_part(config.kv_heads, kv_parts, rank * kv_parts // tp),
            dense_width=_part(config.dense_width, tp, rank),
            shared_width=_part(config.shared_width, tp, rank),
            experts=_part(config.experts, ep, rank // group_ranks),
            expert_width=_part(config.expert_width, group_ranks, rank % group_ranks),
            vocabulary=range(config.vocab_size)[rank * head_rows : (rank + 1) * head_rows],
            head_rows=head_rows,
        )


def _part(size: int, parts: int, index: int) -> range:
    return range(size // parts * index, size // parts * (index + 1))


def split_problem(config: ModelConfig, tp: int, ep: int, tiled: bool) -> str | None:
    """Why the model cannot be split so, or None if it can."""
    if tp < 1 or ep < 1 or tp % ep:
        return "--ep must divide --tp"
    if config.heads % tp:
        return f"its {config.heads} heads do not divide among {tp} ranks"
    if config.kv_heads % tp and tp % config.kv_heads:
        return f"its {config.kv_heads} KV heads can be neither divided nor replicated among {tp} ranks"
    if config.experts % ep:
        return f"its {config.experts} experts do not divide among {ep} groups"
    unit = TILE_COLUMNS if tiled else GATE_RUN
    widths = [
        ("dense width", config.dense_width, tp, unit),
        ("shared expert's width", config.shared_width, tp, unit),
        ("experts' width", config.expert_width, tp // ep, unit),
    ]
    if tiled:
        widths += [
            ("hidden size", config.hidden, 1, TILE_COLUMNS),
            ("head size", config.head_dim, 1, TILE_ROWS),
            ("attention width", config.heads * config.head_dim, tp, TILE_COLUMNS),
        ]
    for name, size, parts, multiple in widths:
        if size % (parts * multiple):
            return f"its {name} of {size} would be {size / parts:g} on a rank, which is not a multiple of {multiple}"
    return None


def possible_splits(config: ModelConfig, tiled: bool) -> list[tuple[int, int]]:
    """Every (tp, ep) that works."""
    return [
        (tp, ep)
        for tp in range(1, config.heads + 1)
        for ep in range(1, (tp if config.experts else 1) + 1)
        if split_problem(config, tp, ep, tiled) is None
    ]
