"""This process's place among the ranks, and the sums that span them."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Mesh:
    """`Mesh()` is one rank on the CPU. Without groups, `Mesh(rank=1, tp=4, ep=2)` still says which shard is whose.

    Heads, dense and shared MLPs and the vocabulary are split `tp` ways. Routed experts are dealt to `ep` groups of
    neighbouring ranks, and each expert is split by width over the `expert_tp` ranks of its group. With `pp` stages,
    each run of `tp` ranks holds its own range of layers in that way.
    """

    rank: int = 0
    tp: int = 1
    ep: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    group: dist.ProcessGroup | None = None  # this stage's ranks, for tensors on `device`: NCCL on GPUs, gloo on CPUs
    control: dist.ProcessGroup | None = None  # all ranks, for CPU tensors, on the engine's thread: gloo
    one_node: bool = True
    pp: int = 1
    pipeline: dist.ProcessGroup | None = None  # all ranks, for tensors on `device` that pass between stages
    results: dist.ProcessGroup | None = None  # all ranks, for the outcomes that the last stage sends to rank 0: gloo

    @property
    def world(self) -> int:
        return self.tp * self.pp

    @property
    def stage(self) -> int:
        return self.rank // self.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a contiguous tensor over this stage's ranks, in place, and return it."""
        if self.tp > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_gather(self, tensor: Tensor, dim: int = -1) -> Tensor:
        """The tensors of this stage's ranks, all of one shape, joined along `dim` in rank order."""
        if self.tp == 1:
            return tensor
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in range(self.tp)]
        dist.all_gather(parts, tensor, group=self.group)
        return torch.cat(parts, dim)

    def smallest(self, value: int) -> int:
        """The least of the ranks' values, such as the number of cache blocks that each has room for."""
        tensor = torch.tensor([value])
        if self.world > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN, group=self.control)
        return int(tensor)
