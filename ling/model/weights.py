"""One rank's weights, held once, as both the PyTorch decoder and the kernels read them.

Each tensor is stacked over the layers that have it, so a kernel finds a layer by a stride. `ling.model.loader`
fills them.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ling.model.matrix import Matrix

if TYPE_CHECKING:
    from ling.model.disk_experts import ExpertCache
    from ling.model.expert_store import ExpertStore


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix  # [..., 2 * width, hidden]; rows alternate: 8 of gate, the same 8 of up
    down: Matrix  # [..., hidden, width]

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Mlp":
        return Mlp(self.gate_up[index], self.down[index])

    def to(self, device: torch.device | str) -> "Mlp":
        return Mlp(self.gate_up.to(device), self.down.to(device))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Mlp":
        return Mlp(self.gate_up.map(change), self.down.map(change))

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes


@dataclass(frozen=True)
class Weights:
    embedding: Tensor  # [vocabulary, hidden], whole on every rank
    attention_norm: Tensor  # [layers, hidden]
    qkv: Matrix  # [layers, (heads + 2 * kv_heads) * head_dim, hidden]: Q, K, V, each head by head
    qk_norm: Tensor | None  # [layers, 2, head_dim]: for Q, for K
    output: Matrix  # [layers, hidden, heads * head_dim]
    mlp_norm: Tensor  # [layers, hidden]
    dense: Mlp | None  # [dense layers, ...]
    router: Tensor | None  # [MoE layers, experts, hidden], whole on every rank
    router_bias: Tensor | None  # [MoE layers, experts] float32
    shared: Mlp | None  # [MoE layers, ...]
    experts: Mlp | None  # [MoE layers, this rank's experts, ...]
    final_norm: Tensor  # [hidden]
    head: Matrix  # [this rank's share of the vocabulary, padded with zero rows to a multiple of 16, hidden]
    expert_store: "ExpertStore | None" = None  # if set, `experts` is in host memory, and this says where to read each
    expert_cache: "ExpertCache | None" = None  # if set, `experts` is on disk, and is read through this

    @property
    def expert_hits(self) -> tuple[int, int] | None:
        """Running counts of the reads that found their expert resident, and of all. None if every expert is."""
        counts = self.expert_store or self.expert_cache
        return (counts.hits, counts.reads) if counts else None

    def to(self, device: torch.device | str) -> "Weights":
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: part.to(device) for name, part in parts.items() if part is not None})
