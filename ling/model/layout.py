"""Where a published checkpoint keeps each part of the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from ling.model.config import GRANITE, LING, Format, Formats, ModelConfig

if TYPE_CHECKING:  # reading a config needs no torch
    from torch import Tensor

# "inner" matrices read the residual stream; "outer" ones write to it.
Role = Literal["embedding", "head", "norm", "inner", "outer", "router", "bias"]
Stack = Literal["qkv", "output", "dense", "shared", "experts", "head"]  # the fields of `Formats`


@dataclass(frozen=True, slots=True)
class Stored:
    """One tensor of an unquantised checkpoint."""

    name: str
    shape: tuple[int, ...]
    role: Role
    norm: "Stored | None" = None  # whose output an inner matrix reads
    stack: Stack | None = None  # of a matrix that may be quantised

    def format(self, formats: Formats) -> Format | None:
        return getattr(formats, self.stack) if self.stack else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> "Span":
        return Span(self, range(self.size // self.shape[-1]))


@dataclass(frozen=True, slots=True)
class Span:
    """Rows of a tensor, counted through its leading dimensions. A vector is one row."""

    tensor: Stored
    rows: range

    def __getitem__(self, rows: range) -> "Span":
        return Span(self.tensor, self.rows[rows.start : rows.stop])


class Source(Protocol):
    def read(self, spans: Sequence[Span]) -> "tuple[Tensor, Tensor | None]":
        """The spans' rows, one after another, on the device: plain weights and None, or codes and scales."""


@dataclass(frozen=True, slots=True)
class MlpLayout:
    gate: Span
    up: Span
    down: Span


@dataclass(frozen=True)
class LayerLayout:
    attention_norm: Span
    qkv: tuple[Span, Span, Span]
    qk_norm: tuple[Span, ...]
    output: Span
    mlp_norm: Span
    mlp: MlpLayout | None  # a dense layer's, or the shared expert
    router: Span | None
    router_bias: Span | None
    experts: list[MlpLayout]


class Layout:
    def __init__(self, config: ModelConfig) -> None:
        self._config = c = config
        self.tensors: dict[str, Stored] = {}  # in the order of the forward pass
        self._latest_norm: Stored | None = None
        embedding = "word_embeddings" if c.architecture == LING else "embed_tokens"
        self.embedding = self._add(f"model.{embedding}.weight", "embedding", c.vocab_size, c.hidden)
        self.layers = [self._layer(index) for index in range(c.layers)]
        self.final_norm = self._add("model.norm.weight", "norm", c.hidden)
        self.head = (
            self.embedding if c.tied_head else self._add("lm_head.weight", "head", c.vocab_size, c.hidden, stack="head")
        )

    def _add(self, name: str, role: Role, *shape: int, stack: Stack | None = None) -> Span:
        self.tensors[name] = Stored(name, shape, role, self._latest_norm if role == "inner" else None, stack)
        if role == "norm":
            self._latest_norm = self.tensors[name]
        return self.tensors[name].whole

    def _layer(self, index: int) -> LayerLayout:
        c, prefix = self._config, f"model.layers.{index}"
        attention_norm = self._add(f"{prefix}.input_layernorm.weight", "norm", c.hidden)
        q_rows, kv_rows = c.heads * c.head_dim, c.kv_heads * c.head_dim
        if c.architecture == LING:
            fused = self._add(
                f"{prefix}.attention.query_key_value.weight", "inner", q_rows + 2 * kv_rows, c.hidden, stack="qkv"
            )
            q, k, v = (
                fused[range(start, start + rows)]
                for start, rows in ((0, q_rows), (q_rows, kv_rows), (q_rows + kv_rows, kv_rows))
            )
            output = self._add(f"{prefix}.attention.dense.weight", "outer", c.hidden, q_rows, stack="output")
        else:
            q, k, v = (
                self._add(f"{prefix}.self_attn.{name}_proj.weight", "inner", rows, c.hidden, stack="qkv")
                for name, rows in (("q", q_rows), ("k", kv_rows), ("v", kv_rows))
            )
            output = self._add(f"{prefix}.self_attn.o_proj.weight", "outer", c.hidden, q_rows, stack="output")
        qk_norm = tuple(
            self._add(f"{prefix}.attention.{name}_layernorm.weight", "norm", c.head_dim)
            for name in (("query", "key") if c.qk_norm else ())
        )
        mlp_norm = self._add(f"{prefix}.post_attention_layernorm.weight", "norm", c.hidden)
        mlp = router = bias = None
        experts = []
        if index < c.dense_layers:
            mlp = self._mlp(f"{prefix}.mlp", c.dense_width, "dense")
        elif c.architecture == GRANITE:
            router = self._add(f"{prefix}.block_sparse_moe.router.layer.weight", "router", c.experts, c.hidden)
            experts = self._stacked_experts(f"{prefix}.block_sparse_moe")
        else:
            router = self._add(f"{prefix}.mlp.gate.weight", "router", c.experts, c.hidden)
            bias = self._add(f"{prefix}.mlp.gate.expert_bias", "bias", c.experts)
            experts = [
                self._mlp(f"{prefix}.mlp.experts.{expert}", c.expert_width, "experts") for expert in range(c.experts)
            ]
            mlp = self._mlp(f"{prefix}.mlp.shared_experts", c.shared_width, "shared") if c.shared_width else None
        return LayerLayout(attention_norm, (q, k, v), qk_norm, output, mlp_norm, mlp, router, bias, experts)

    def _mlp(self, prefix: str, width: int, stack: Stack) -> MlpLayout:
        hidden = self._config.hidden
        return MlpLayout(
            self._add(f"{prefix}.gate_proj.weight", "inner", width, hidden, stack=stack),
            self._add(f"{prefix}.up_proj.weight", "inner", width, hidden, stack=stack),
            self._add(f"{prefix}.down_proj.weight", "outer", hidden, width, stack=stack),
        )

    def _stacked_experts(self, prefix: str) -> list[MlpLayout]:
        experts, width, hidden = self._config.experts, self._config.expert_width, self._config.hidden
        inner = self._add(f"{prefix}.input_linear.weight", "inner", experts, 2 * width, hidden, stack="experts")
        outer = self._add(f"{prefix}.output_linear.weight", "outer", experts, hidden, width, stack="experts")
        return [
            MlpLayout(
                inner[range(2 * e * width, (2 * e + 1) * width)],
                inner[range((2 * e + 1) * width, (2 * e + 2) * width)],
                outer[range(e * hidden, (e + 1) * hidden)],
            )
            for e in range(experts)
        ]
