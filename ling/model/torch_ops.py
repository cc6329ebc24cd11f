"""The decoder's operations in plain PyTorch: the definition of right, on any device, and the CPU's serving path.

The residual stream, norms, RoPE, routing and the sum over experts are float32 whatever the model's dtype.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ling.batch import BLOCK_TOKENS
from ling.mesh import Mesh
from ling.model.config import GATE_RUN, ModelConfig, Shard
from ling.model.kv_cache import decode_kv, encode_kv
from ling.model.matrix import Matrix
from ling.model.rope import rotate
from ling.model.tokens import Tokens
from ling.model.weights import Mlp


class TorchOps:
    def __init__(self, config: ModelConfig, shard: Shard) -> None:
        self.config, self.shard = config, shard

    def embed(self, ids: Tensor, embedding: Tensor) -> Tensor:
        return embedding[ids].float() * self.config.embedding_scale

    def add_norm(self, residual: Tensor, branch: Tensor | None, weight: Tensor) -> Tensor:
        if branch is not None:
            residual.add_(branch, alpha=self.config.branch_scale)
        return self._norm(residual, weight).to(weight.dtype)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.multiply(x)

    def attend(self, qkv: Tensor, qk_norm: Tensor | None, rope: Tensor, cache: Tensor, tokens: Tokens) -> Tensor:
        queries, keys_values = self.split_qkv(qkv, qk_norm, rope[tokens.positions])
        if cache.dtype == torch.int8:
            keys_values = encode_kv(keys_values)
        starts, results = tokens.starts.tolist(), []
        kv_heads = torch.arange(cache.shape[1], device=cache.device)[:, None]
        for row, context in enumerate(tokens.contexts.tolist()):
            own = slice(starts[row], starts[row + 1])
            if own.start == own.stop:
                continue
            table, positions = tokens.block_tables[row, : math.ceil(context / BLOCK_TOKENS)], tokens.positions[own]
            cache[table[positions // BLOCK_TOKENS], :, positions % BLOCK_TOKENS] = keys_values[own]
            runs = cache.flatten(0, 1).index_select(0, (table * len(kv_heads) + kv_heads).flatten())  # whole copies
            entries = runs.view(len(kv_heads), -1, *cache.shape[3:])[:, :context]
            keys, values = decode_kv(entries, qkv.dtype).unbind(2)
            results.append(self._attention(queries[own], keys, values))
        return torch.cat(results).flatten(1)

    def split_qkv(self, qkv: Tensor, qk_norm: Tensor | None, turns: Tensor) -> tuple[Tensor, Tensor]:
        """Queries [tokens, heads, head_dim] and the cache's new entries [tokens, kv_heads, 2, head_dim]."""
        heads, kv_heads = len(self.shard.heads), len(self.shard.kv_heads)
        qk, values = qkv.unflatten(1, (-1, self.config.head_dim)).split((heads + kv_heads, kv_heads), 1)
        if qk_norm is not None:
            qk = self._norm(qk.float(), torch.cat((qk_norm[0].expand(heads, -1), qk_norm[1].expand(kv_heads, -1))))
        queries, keys = rotate(qk.float(), turns).to(qkv.dtype).split((heads, kv_heads), 1)
        return queries, torch.stack((keys, values), 2)

    def mlp(self, x: Tensor, mlp: Mlp) -> Tensor:
        gate, up = self.linear(x, mlp.gate_up).view(len(x), -1, 2, GATE_RUN).unbind(2)
        return self.linear((F.silu(gate) * up).flatten(1), mlp.down)

    def moe(self, x: Tensor, router: Tensor, bias: Tensor | None, experts: Mlp, shared: Mlp | None) -> Tensor:
        routed = self.experts(x, *self.route(x, router, bias), experts)
        return routed if shared is None else routed.add_(self.mlp(x, shared))

    def route(self, x: Tensor, router: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's experts, int32 [tokens, experts_per_token], best first, and their float32 weights."""
        c = self.config
        logits = F.linear(x.float(), router.float())
        if c.router == "softmax":
            best = logits.topk(c.experts_per_token)
            return best.indices.int(), best.values.softmax(-1) * c.routed_scale
        scores = logits.sigmoid()
        ranks = scores if bias is None else scores + bias  # the bias only chooses; it does not weigh
        if c.kept_groups < c.expert_groups:
            groups = ranks.view(len(x), c.expert_groups, -1)
            kept = groups.topk(2).values.sum(-1).topk(c.kept_groups).indices
            dropped = torch.ones(groups.shape[:2], dtype=torch.bool, device=x.device).scatter_(1, kept, False)
            ranks = groups.masked_fill(dropped[..., None], -math.inf).flatten(1)
        chosen = ranks.topk(c.experts_per_token).indices
        weights = scores.gather(1, chosen)
        if c.experts_per_token > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen.int(), weights * c.routed_scale

    def experts(self, x: Tensor, chosen: Tensor, weights: Tensor, experts: Mlp) -> Tensor:
        """The float32 weighted sum over the chosen experts that this rank holds, in the order of their ids."""
        total = torch.zeros_like(x, dtype=torch.float32)
        ids, order = chosen.flatten().sort(stable=True)
        used, counts = (values.tolist() for values in ids.unique_consecutive(return_counts=True))
        token_runs, weight_runs = (order // chosen.shape[1]).split(counts), weights.view(-1, 1)[order].split(counts)
        for expert, rows, weight in zip(used, token_runs, weight_runs, strict=True):
            if expert not in self.shard.experts:
                continue
            mlp = experts[expert - self.shard.experts.start]
            if len(rows) == len(x):
                total += self.mlp(x, mlp) * weight
            else:
                total.index_add_(0, rows, self.mlp(x[rows], mlp) * weight)
        return total

    def sum_ranks(self, branch: Tensor, mesh: Mesh) -> Tensor:
        return mesh.all_reduce(branch.float())

    def head(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.is_cuda:  # where widening is cheap, logits are never rounded to bf16
            x = x.float()
        return matrix.multiply(x).float() * self.config.logit_scale

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * x.square().mean(-1, keepdim=True).add_(self.config.norm_eps).rsqrt_() * weight

    def _attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`queries` [n, heads, head_dim] are those of the last n positions of `keys` [kv_heads, context, head_dim]."""
        count, (kv_heads, context, head_dim), scale = len(queries), keys.shape, self.config.score_scale
        if count == 1:  # the heads that share a KV head go through it together
            grouped = queries.reshape(1, kv_heads, -1, head_dim)
            return F.scaled_dot_product_attention(grouped, keys[None], values[None], scale=scale).reshape(queries.shape)
        keys, values = (part.repeat_interleave(queries.shape[1] // kv_heads, 0)[None] for part in (keys, values))
        mask = None
        if count < context:
            mask = torch.ones(count, context, dtype=torch.bool, device=keys.device).tril_(context - count)
        result = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, mask, is_causal=mask is None, scale=scale
        )
        return result[0].transpose(0, 1)
