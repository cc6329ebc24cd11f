"""The decoder's operations on a GPU. `TorchOps` defines each result; none here waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ling.kernels.card import card
from ling.kernels.prompt import attention, gemm, residual, rope, routing, tiles
from ling.kernels.prompt.attention_work import AttentionTile
from ling.kernels.prompt.residual import Parts
from ling.mesh import Mesh
from ling.model.config import ModelConfig, ModelError, Shard
from ling.model.matrix import Matrix
from ling.model.weights import Mlp

_HEAD_DIMS = (64, 128)
_MOST_GROUP_HEADS = 16  # the rows of one tensor-core tile


@dataclass(frozen=True)
class GpuTokens:
    """What `Tokens` is to `TorchOps`. The tensors are int32, and may end in padding, so that a graph can reuse them."""

    seats: Tensor  # [1 + tokens] how many go to experts, then each one's place among those, or -1
    last_seats: Tensor  # the same for the model's last layer, where only the tokens whose logits are wanted matter
    ids: Tensor  # [tokens]; -1 - slot stands for that slot's last token
    positions: Tensor  # [tokens]
    places: Tensor  # [tokens] 16 * block + offset in the cache; -1 for padding
    work: Tensor  # [pieces, fields], from `attention_work.cut`; zeros for padding
    tables: Tensor  # the rows' block tables, one after another
    tile: AttentionTile  # what `work` was cut for


def _packed(matrix: Matrix) -> gemm.Packed:
    outputs, inputs = matrix.shape[-2:]
    return gemm.Packed(matrix.data, matrix.scales, matrix.bits, outputs, inputs, matrix.floating)


def _form(mlp: Mlp) -> list[tuple]:
    return [(matrix.shape[-2:], matrix.bits, matrix.floating) for matrix in (mlp.gate_up, mlp.down)]


class GpuOps:
    """Call `begin` before each pass. `addresses` is an `ExpertStore`'s table, if the experts are in one."""

    def __init__(self, config: ModelConfig, shard: Shard, last_token: Tensor, addresses: Tensor | None = None) -> None:
        if config.head_dim not in _HEAD_DIMS or len(shard.heads) > _MOST_GROUP_HEADS * len(shard.kv_heads):
            raise ModelError(
                f"On a GPU, heads must be 64 or 128 wide, with at most {_MOST_GROUP_HEADS} to a KV head. This model "
                f"has {config.heads} heads of {config.head_dim} and {config.kv_heads} KV heads. Use --device cpu."
            )
        self.config, self.shard, self.last_token = config, shard, last_token
        self.card, self._addresses = card(last_token.device), addresses
        # Tokens that each MoE layer sent to each of this rank's experts, and last to the shared one.
        self.counts = last_token.new_zeros(len(shard.moe_layers), len(shard.experts) + 1)
        self._arrivals = {
            tile: last_token.new_zeros(2 * self.pieces_wanted(tile), len(shard.kv_heads))
            for tile in (tiles.attention_tile(self.card, decoding) for decoding in (False, True))
        }

    def pieces_wanted(self, tile: AttentionTile) -> int:
        """How many pieces of attention fill the card."""
        return max(1, tile.programs * self.card.programs // len(self.shard.kv_heads))

    def begin(self, tokens: GpuTokens, restored: Sequence[torch.cuda.Event] = ()) -> None:
        self.counts.zero_()
        self._tokens, self._moe_layers_done, self._restored = tokens, 0, iter(restored)

    def embed(self, ids: Tensor, embedding: Tensor) -> Tensor:
        return residual.embed(self.card, ids, self.last_token, embedding, self.config.embedding_scale)

    def add_norm(self, stream: Tensor, branch: Parts | None, weight: Tensor, out: Tensor | None = None) -> Tensor:
        out = torch.empty_like(stream, dtype=weight.dtype) if out is None else out
        return residual.add_norm(self.card, stream, branch, self.config.branch_scale, weight, self.config.norm_eps, out)

    def linear(self, x: Tensor, matrix: Matrix) -> Any:
        """Returns `Parts`, which `attend` and `add_norm` take."""
        if matrix.scales is None and len(x) > tiles.CUBLAS_TOKENS:
            return Parts((x @ matrix.data.T)[:, None])
        packed = _packed(matrix)
        tile = tiles.dense_tile(self.card, len(x), packed.outputs, packed.inputs, packed.bits)
        out = x.new_empty(len(x), tile.splits, packed.outputs, dtype=x.dtype if tile.splits == 1 else torch.float32)
        return Parts(gemm.dense(self.card, tile, x, packed, out))

    def attend(self, qkv: Any, qk_norm: Tensor | None, turns: Tensor, cache: Tensor, tokens: Any) -> Tensor:
        """`qkv` is what `linear` returned, and `tokens` a `GpuTokens`."""
        c, arrivals = self.config, self._arrivals[tokens.tile]
        if event := next(self._restored, None):
            event.wait()
        queries = rope.turn(self.card, qkv.values, qk_norm, c.norm_eps, turns, tokens.positions, tokens.places, cache)
        out = attention.attend(
            self.card, tokens.tile, queries, cache, tokens.work, tokens.tables, arrivals, c.score_scale
        )
        return out.flatten(1)

    def mlp(self, x: Tensor, mlp: Mlp) -> Parts:
        packed = _packed(mlp.gate_up)
        tile = replace(tiles.dense_tile(self.card, len(x), packed.outputs, packed.inputs, packed.bits), splits=1)
        inner = gemm.dense(self.card, tile, x, packed, x.new_empty(len(x), packed.outputs // 2), swiglu=True)
        return self.linear(inner, mlp.down)

    def moe(self, x: Tensor, router: Tensor, bias: Tensor | None, experts: Mlp, shared: Mlp | None) -> Parts:
        # A shared expert of the routed ones' shape and format rides in their launches.
        riding = shared if shared and _form(shared) == _form(experts) else None
        routes = self.route(x, router, bias, riding is not None)
        inner = self._grouped(x, experts.gate_up, riding.gate_up if riding else None, routes, first=True)
        outer = self._grouped(inner, experts.down, riding.down if riding else None, routes, first=False)
        routed = Parts(outer, routes.weights)
        if shared is None or riding:
            return routed
        return Parts(residual.summed(self.card, routed, self.mlp(x, shared).values)[:, None])

    def route(self, x: Tensor, router: Tensor, bias: Tensor | None, shared: bool) -> routing.Routes:
        c, held = self.config, self.shard.experts
        tile = tiles.router_tile(self.card, len(x), c.experts, c.hidden)
        logits = x.new_empty(len(x), tile.splits, c.experts, dtype=torch.float32)
        gemm.dense(self.card, tile, x, gemm.Packed(router, None, 16, c.experts, c.hidden), logits)
        sigmoid = c.router == "sigmoid"
        rule = routing.Rule(
            c.experts, c.experts_per_token, c.expert_groups, c.kept_groups, sigmoid, c.routed_scale, len(held), shared
        )
        index, self._moe_layers_done = self._moe_layers_done, self._moe_layers_done + 1
        seats = self._tokens.last_seats if self.shard.moe_layers[index] == c.layers - 1 else self._tokens.seats
        return routing.route(self.card, rule, logits, bias, held.start, seats, self.counts[index])

    def sum_ranks(self, branch: Parts, mesh: Mesh) -> Parts:
        values = branch.values
        done = branch.weights is None and values.shape[1] == 1 and values.dtype == torch.float32
        return Parts(mesh.all_reduce(values if done else residual.summed(self.card, branch)[:, None]))

    def head(self, x: Tensor, matrix: Matrix) -> Tensor:
        packed = _packed(matrix)
        tile = tiles.head_tile(self.card, len(x), packed.outputs, packed.inputs, packed.bits)
        logits = x.new_empty(len(x), packed.outputs, dtype=torch.float32)
        return gemm.dense(self.card, tile, x, packed, logits, scale=self.config.logit_scale)

    def _grouped(self, x: Tensor, routed: Matrix, shared: Matrix | None, routes: routing.Routes, first: bool) -> Tensor:
        packed = _packed(routed)
        tokens_each = len(x) * self.config.experts_per_token / self.config.experts
        choose, addresses = tiles.expert_tile, None
        if self._addresses is not None:
            choose, addresses = tiles.distant_expert_tile, self._addresses[self._moe_layers_done - 1]
        tile = choose(self.card, tokens_each, packed.outputs, packed.inputs, packed.bits, first)
        return gemm.grouped(self.card, tile, x, packed, _packed(shared) if shared else None, routes, first, addresses)
