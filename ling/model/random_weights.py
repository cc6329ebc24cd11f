"""Random weights, for measuring speed without a checkpoint.

A tensor is drawn in tiles, each seeded by its name and place, so every split of the ranks sees the same model. A CPU
and a GPU draw different numbers.
"""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ling.model.layout import Span, Stored

# Small outer matrices keep the token's own embedding dominant, so that rows spread over the experts.
_DEVIATIONS = {"embedding": 1.0, "head": 0.02, "inner": 0.02, "outer": 0.02 / 40**0.5, "router": 0.02, "bias": 0.005}
_TILE_WEIGHTS = 2**20


class RandomSource:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def read(self, spans: Sequence[Span]) -> tuple[Tensor, None]:
        first = spans[0].tensor
        dtype = torch.float32 if first.role == "bias" else torch.bfloat16
        sizes = [len(span.rows) for span in spans]
        values = torch.empty(sum(sizes), first.shape[-1], dtype=dtype, device=self.device)
        if first.role == "norm":
            return values.fill_(1), None
        generator = torch.Generator(self.device)

        def draw(tensor: Stored, tile: range, out: Tensor) -> Tensor:
            generator.manual_seed(zlib.crc32(f"{tensor.name}/{tile.start}".encode()))
            return out.normal_(0, _DEVIATIONS[tensor.role], generator=generator)

        @lru_cache(2)  # neighbouring spans often lie in one tile
        def whole_tile(tensor: Stored, tile: range) -> Tensor:
            return draw(tensor, tile, values.new_empty(len(tile), values.shape[1]))

        tile_rows = max(1, _TILE_WEIGHTS // values.shape[1])
        for span, part in zip(spans, values.split(sizes), strict=True):
            rows = span.rows
            for start in range(rows.start - rows.start % tile_rows, rows.stop, tile_rows):
                tile = span.tensor.whole.rows[start : start + tile_rows]
                low, high = max(start, rows.start), min(tile.stop, rows.stop)
                if tile == rows:
                    draw(span.tensor, tile, part)
                else:
                    part[low - rows.start : high - rows.start] = whole_tile(span.tensor, tile)[
                        low - start : high - start
                    ]
        return values, None
