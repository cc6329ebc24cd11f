"""The control plane: rank 0 tells the other ranks what to do, in int32 tensors over the CPU group."""

from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np
import torch
import torch.distributed as dist

from ling.batch import SAMPLING, Admission, Batch, Transfers
from ling.cache import KVCacheManager
from ling.mesh import Mesh
from ling.settings import get_args

__all__ = ["ControlInfo", "ControlMessageType", "KVCacheManager", "barrier", "chat_synchronize_ranks", "get_args"]

_FIRST_WORDS = 1024  # every message starts with a broadcast of this size; a longer one needs a second
_ADMISSION_ARRAYS = [item.name for item in fields(Admission)][1:]


class ControlMessageType(IntEnum):
    """There is no message to cancel: a cancelled request is a row missing from the next batch."""

    NORMAL = 0  # launch the batch
    KEEPALIVE = 1  # finish earlier launches, then meet at a barrier
    EXIT = 2  # the same, then leave
    PIN = 3  # the same as KEEPALIVE, saving or removing a pin's file before the barrier


@dataclass(frozen=True)
class Pin:
    keys: np.ndarray  # of the prompt's blocks, joined, as int32
    blocks: np.ndarray  # empty for a prompt that is no longer pinned


@dataclass(frozen=True)
class ControlInfo:
    message: ControlMessageType
    batch: Batch | None = None
    pin: Pin | None = None

    def pack(self) -> np.ndarray:
        """The words [their count, message, number of arrays, each array's length, each array's contents]."""
        arrays = _batch_arrays(self.batch) if self.batch else [self.pin.keys, self.pin.blocks] if self.pin else []
        words = [array.reshape(-1).view(np.int32) for array in arrays]
        sizes = [len(part) for part in words]
        header = [3 + len(sizes) + sum(sizes), self.message, len(sizes), *sizes]
        return np.concatenate([np.array(header, np.int32), *words])

    @classmethod
    def unpack(cls, words: np.ndarray) -> "ControlInfo":
        total, message, count = words[:3].tolist()
        arrays, start = [], 3 + count
        for size in words[3:start].tolist():
            arrays.append(words[start : start + size])
            start += size
        assert start == total
        if message == ControlMessageType.PIN:
            return cls(ControlMessageType.PIN, pin=Pin(*arrays))
        return cls(ControlMessageType(message), _batch_from(arrays) if arrays else None)


def chat_synchronize_ranks(mesh: Mesh, info: ControlInfo | None = None) -> ControlInfo:
    """Rank 0 passes `info`, the others pass nothing, and all get rank 0's."""
    if info and mesh.world == 1:
        return info
    first = np.zeros(_FIRST_WORDS, np.int32)
    if info:
        words = info.pack()
        first[: len(words)] = words[:_FIRST_WORDS]
    dist.broadcast(torch.from_numpy(first), 0, mesh.control)
    if not info:
        words = np.resize(first, first[0])
    if len(words) > _FIRST_WORDS:
        dist.broadcast(torch.from_numpy(words[_FIRST_WORDS:]), 0, mesh.control)
    return info or ControlInfo.unpack(words)


def barrier(mesh: Mesh) -> None:
    """Wait until every rank is here, or raise at the group's time-out."""
    mesh.smallest(0)


def _batch_arrays(batch: Batch) -> list[np.ndarray]:
    absent = np.empty(0, np.int32)
    return [
        np.array([batch.decoding, *(admission.slot for admission in batch.admissions)], np.int32),
        *(batch.tokens, batch.lengths, batch.positions, batch.block_tables, batch.slots, batch.budgets, batch.sampling),
        *(absent if optional is None else optional for optional in (batch.masks, batch.scored)),
        *((batch.transfers.spills, batch.transfers.fetches) if batch.transfers else (absent, absent)),
        *(getattr(admission, name) for admission in batch.admissions for name in _ADMISSION_ARRAYS),
    ]


def _batch_from(arrays: list[np.ndarray]) -> Batch:
    head, tokens, lengths, positions, block_tables, slots, budgets, sampling, masks, scored, *rest = arrays
    spills, fetches, *rest = rest
    decoding, *admitted = head.tolist()
    rows, parts = len(slots), iter(rest)
    admissions = []
    for slot in admitted:
        named = {name: next(parts) for name in _ADMISSION_ARRAYS}
        named["bias_values"] = named["bias_values"].view(np.float32)
        admissions.append(Admission(slot, **named))
    return Batch(
        decoding=bool(decoding),
        tokens=tokens.reshape(rows, -1),
        lengths=lengths,
        positions=positions,
        block_tables=block_tables.reshape(rows, -1),
        slots=slots,
        budgets=budgets,
        sampling=sampling.view(SAMPLING),
        admissions=admissions,
        masks=masks.reshape(rows, -1) if masks.size else None,
        scored=scored.reshape(rows, -1) if scored.size else None,
        transfers=Transfers(spills.reshape(-1, 2), fetches.reshape(-1, 2)) if spills.size or fetches.size else None,
    )
