"""A batch without its padding, as the tensors that a forward pass reads."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ling.batch import CARRY, Batch


@dataclass(frozen=True)
class Tokens:
    """Every field is int32 and on the model's device. Rows lie one after another."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    starts: Tensor  # [rows + 1]: row r is tokens starts[r] to starts[r + 1]
    contexts: Tensor  # [rows] positions that each row holds once these tokens are written
    block_tables: Tensor  # [rows, blocks]

    @property
    def last(self) -> Tensor:
        """[rows] index of each row's last token."""
        return self.starts[1:] - 1

    @classmethod
    def from_batch(cls, batch: Batch, device: torch.device | str, last_token: Tensor | None = None) -> "Tokens":
        """`last_token` is `SlotState.last_token`, which stands in for CARRY."""
        width = batch.tokens.shape[1]
        offsets = np.arange(width) - (width - batch.lengths[:, None])  # negative in the padding
        real = offsets >= 0
        arrays = (
            batch.tokens[real],
            (batch.positions[:, None] + offsets)[real],
            np.concatenate(([0], batch.lengths.cumsum())),
            batch.positions + batch.lengths,
            batch.block_tables,
            np.repeat(batch.slots, batch.lengths),
        )
        ids, *rest, slots = (torch.tensor(array, dtype=torch.int32, device=device) for array in arrays)
        if last_token is not None:
            ids = torch.where(ids == CARRY, last_token[slots], ids)
        return cls(ids, *rest)
