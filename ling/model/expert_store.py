"""Keeps the most used routed experts on the GPU. Kernels read the rest from pinned host memory, through one table."""

import contextlib
import mmap
import time

import numpy as np
import psutil
import torch
from torch import Tensor

from ling.model.config import ModelError
from ling.model.disk_experts import HALF_LIFE
from ling.model.weights import Mlp

_ROUND_SECONDS = 0.1
_ROUND_BYTES = 2**27  # moved in one round at most: 3 to 5 ms of a stream's time over PCIe 5 or 4
_MARGIN = 2.0  # times the root of two experts' scores, by which one must lead; chance alone seldom reaches it
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister


class _PinnedPages(mmap.mmap):
    address = 0

    def __del__(self) -> None:
        if self.address:
            with contextlib.suppress(Exception):  # at exit, CUDA may have gone first
                torch.cuda.cudart().cudaHostUnregister(self.address)


def pinned_like(like: Tensor) -> Tensor:
    """Zeros in host memory that a GPU reads at the same address. PyTorch would round the size to a power of two."""
    if like.nbytes > psutil.virtual_memory().available:
        raise _no_room(like, "it is not free")
    pages = _PinnedPages(-1, like.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(pages, dtype=like.dtype).view(like.shape).zero_()  # many threads fault pages in faster
    if error := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), like.nbytes, _PORTABLE_AND_MAPPED)):
        raise _no_room(like, f"CUDA error {error}")
    pages.address = tensor.data_ptr()
    return tensor


def _no_room(like: Tensor, cause: str) -> ModelError:
    return ModelError(
        f"Cannot pin {like.nbytes / 2**30:.1f} GiB more of host memory ({cause}). Free some, or lower --host-cache. "
        "With --expert-memory, RAM must hold every expert: `ling plan` gives the size, and --quantize shrinks it."
    )


def _parts(mlp: Mlp) -> list[Tensor | None]:
    return [mlp.gate_up.data, mlp.gate_up.scales, mlp.down.data, mlp.down.scales]


def _addresses(stack: Mlp) -> np.ndarray:
    """int64 [experts, 4]; 0 for the scales of a plain matrix."""
    index = np.arange(stack.down.shape[0], dtype=np.int64)
    columns = [0 * index if t is None else t.data_ptr() + index * (t.stride(0) * t.itemsize) for t in _parts(stack)]
    return np.stack(columns, 1)


class ExpertStore:
    """`experts` [MoE layers, own experts, ...] stay in host memory, and `slots` of them have a copy on `device`.

    Everything is queued on the current stream, which must be the kernels' own. So a slot is overwritten only after
    the launches that read it, and before those that see the new table.
    """

    def __init__(
        self, experts: Mlp, slots: int, device: torch.device | str, round_seconds: float = _ROUND_SECONDS
    ) -> None:
        layers, each = experts.down.shape[:2]
        self.hits = self.reads = 0  # they trail the kernels by up to two rounds
        self.addresses = torch.zeros(layers, each, 4, dtype=torch.int64, device=device)
        self.uses = torch.zeros(layers, each, dtype=torch.int32, device=device)  # since the last round
        # Below, experts are numbered through the layers.
        self._host = experts.map(lambda part: part.flatten(0, 1))
        self._slots = self._host.map(lambda part: torch.empty(slots, *part.shape[1:], dtype=part.dtype, device=device))
        self._host_addresses, self._slot_addresses = _addresses(self._host), _addresses(self._slots)
        self._held = np.arange(layers * each).reshape(layers, each).T.flatten()[:slots]  # a share of each layer
        self._scores = np.zeros(layers * each)
        self._most_moves = max(1, _ROUND_BYTES // self._host[0].nbytes)
        self._round_seconds, self._next_round = round_seconds, 0.0
        # The host touches these two only once `_queued` has passed.
        self._table = torch.zeros(layers * each, 4, dtype=torch.int64, pin_memory=self.uses.is_cuda)
        self._counted = torch.zeros(layers * each, dtype=torch.int32, pin_memory=self.uses.is_cuda)
        self._queued = torch.cuda.Event() if self.uses.is_cuda else None
        self._held_when_counted = self._held.copy()
        if not self.uses.is_meta:
            self._fill(np.arange(slots))
            if self._queued:
                torch.cuda.synchronize(device)

    def rebalance(self) -> None:
        """Call before each launch, outside any graph. Once a round it counts uses and moves a few experts."""
        now = time.monotonic()
        if now < self._next_round or (self._queued and not self._queued.query()):
            return
        self._next_round = now + self._round_seconds
        self._score(self._counted.numpy())
        self._counted.copy_(self.uses.view(-1), non_blocking=True)
        self.uses.zero_()
        self._held_when_counted = self._held.copy()
        slots, newcomers = self._choose_moves()
        if len(slots):
            self._held[slots] = newcomers
            self._fill(slots)
        if self._queued:
            self._queued.record(torch.cuda.current_stream(self.uses.device))

    def _score(self, uses: np.ndarray) -> None:
        reads = int(uses.sum())
        self.reads += reads
        self.hits += int(uses[self._held_when_counted].sum())
        self._scores = self._scores * 0.5 ** (reads / (HALF_LIFE * len(uses))) + uses

    def _choose_moves(self) -> tuple[np.ndarray, np.ndarray]:
        """The slots of the least used residents, and the clearly more used experts that take them."""
        inside, outside = self._scores[self._held], self._scores.copy()
        outside[self._held] = 0
        count = min(self._most_moves, len(inside))
        slots, newcomers = _smallest(inside, count), _smallest(-outside, count)
        old, new = inside[slots], outside[newcomers]
        clear = new - old > _MARGIN * np.sqrt(new + old)
        return slots[clear], newcomers[clear]

    def _fill(self, slots: np.ndarray) -> None:
        for target, source in zip(_parts(self._slots), _parts(self._host), strict=True):
            if target is not None and source is not None:
                for slot, expert in zip(slots.tolist(), self._held[slots].tolist(), strict=True):
                    target[slot].copy_(source[expert], non_blocking=True)
        table = self._table.numpy()
        table[:] = self._host_addresses
        table[self._held] = self._slot_addresses
        self.addresses.view(-1, 4).copy_(self._table, non_blocking=True)


def _smallest(values: np.ndarray, count: int) -> np.ndarray:
    """Indices of the `count` smallest, in rising order."""
    some = np.argpartition(values, count - 1)[:count]
    return some[values[some].argsort()]
