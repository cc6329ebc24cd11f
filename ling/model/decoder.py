"""The one decoder: its layer loop, over operations that PyTorch or the GPU kernels supply."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ling.mesh import Mesh
from ling.model.config import ModelConfig, Shard
from ling.model.matrix import Matrix
from ling.model.rope import rope_table
from ling.model.tokens import Tokens
from ling.model.torch_ops import TorchOps
from ling.model.weights import Mlp, Weights

# What a block adds to the residual stream. Only `sum_ranks` and `add_norm` read it, so it may be an unfinished sum.
Branch = Any


class Ops(Protocol):
    """Activations `x` are [tokens, features], in the model's dtype. `TorchOps` defines each result."""

    def embed(self, ids: Tensor, embedding: Tensor) -> Tensor:
        """The residual stream's start, times `embedding_scale`."""

    def add_norm(self, residual: Tensor, branch: Branch | None, weight: Tensor) -> Tensor:
        """Add `branch_scale` times `branch` to `residual`, in place, and return its RMS norm."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def attend(self, qkv: Tensor, qk_norm: Tensor | None, rope: Tensor, cache: Tensor, tokens: Tokens) -> Tensor:
        """Norm and turn Q and K, write K and V to one layer's `cache`, and attend causally to each row's context."""

    def mlp(self, x: Tensor, mlp: Mlp) -> Branch: ...

    def moe(self, x: Tensor, router: Tensor, bias: Tensor | None, experts: Mlp, shared: Mlp | None) -> Branch:
        """Route, then this rank's part of the chosen experts and of the shared one."""

    def sum_ranks(self, branch: Branch, mesh: Mesh) -> Branch:
        """Called only when there are several ranks."""

    def head(self, x: Tensor, matrix: Matrix) -> Tensor:
        """float32 logits of this rank's rows, times `logit_scale`."""


@dataclass(frozen=True)
class Layer:
    """Views of one layer's weights."""

    attention_norm: Tensor
    qkv: Matrix
    qk_norm: Tensor | None
    output: Matrix
    mlp_norm: Tensor
    mlp: Mlp | None  # a dense layer's, or the shared expert
    router: Tensor | None
    router_bias: Tensor | None
    experts: Mlp | None

    @classmethod
    def of(cls, weights: Weights, index: int, dense_layers: int) -> "Layer":
        """`index` and `dense_layers` count the layers that `weights` holds."""

        def moe_part(stack: Any) -> Any:
            return None if stack is None or index < dense_layers else stack[index - dense_layers]

        return cls(
            attention_norm=weights.attention_norm[index],
            qkv=weights.qkv[index],
            qk_norm=None if weights.qk_norm is None else weights.qk_norm[index],
            output=weights.output[index],
            mlp_norm=weights.mlp_norm[index],
            mlp=weights.dense[index] if weights.dense and index < dense_layers else moe_part(weights.shared),
            router=moe_part(weights.router),
            router_bias=moe_part(weights.router_bias),
            experts=moe_part(weights.experts),
        )


class Decoder:
    """Nothing here reads a device value on the host, so a pass can be captured in a CUDA graph if its `Ops` can."""

    def __init__(
        self,
        config: ModelConfig,
        shard: Shard,
        weights: Weights,
        mesh: Mesh | None = None,
        ops: Ops | None = None,
        max_positions: int | None = None,
    ) -> None:
        self.config, self.shard, self.weights = config, shard, weights
        self.mesh = mesh or Mesh()
        self.ops: Ops = ops or TorchOps(config, shard)
        self.rope = rope_table(config, max_positions or config.max_positions, weights.embedding.device)
        self.layers = [Layer.of(weights, index, len(shard.dense_layers)) for index in range(len(shard.layers))]

    @torch.no_grad()
    def forward(self, tokens: Tokens, cache: Tensor) -> Tensor:
        """Final hidden states [tokens, hidden], after the last norm. Writes the tokens' K and V to `cache`."""
        residual = self.ops.embed(tokens.ids, self.weights.embedding)
        branch = self.run_layers(residual, tokens, cache)
        return self.ops.add_norm(residual, branch, self.weights.final_norm)

    def run_layers(self, residual: Tensor, tokens: Tokens, cache: Tensor, layers: range | None = None) -> Branch:
        """Run `layers` of the model, by default all that this rank holds, updating `residual` in place.

        The last block's branch is returned, summed over the ranks, for `add_norm` to add.
        """
        ops, branch = self.ops, None
        for number in self.shard.layers if layers is None else layers:
            index = self.shard.layers.index(number)
            layer = self.layers[index]
            x = ops.add_norm(residual, branch, layer.attention_norm)
            x = ops.attend(ops.linear(x, layer.qkv), layer.qk_norm, self.rope, cache[index], tokens)
            x = ops.add_norm(residual, self._summed(ops.linear(x, layer.output)), layer.mlp_norm)
            if layer.router is not None and layer.experts is not None:
                branch = self._summed(ops.moe(x, layer.router, layer.router_bias, layer.experts, layer.mlp))
            else:
                assert layer.mlp is not None
                branch = self._summed(ops.mlp(x, layer.mlp))
        return branch

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [tokens, vocab_size], the same on every rank."""
        return self.mesh.all_gather(self.ops.head(hidden, self.weights.head))[:, : self.config.vocab_size]

    def _summed(self, branch: Branch) -> Branch:
        return self.ops.sum_ranks(branch, self.mesh) if self.mesh.tp > 1 else branch
