"""Random weights, for measuring speed without a checkpoint.

A tensor is drawn in tiles, each seeded by its name and place, so every split of the ranks sees the same model. A CPU
and a GPU draw different numbers.
"""

import zlib
from collections.abc import Sequence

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
        for span, part in zip(spans, values.split(sizes), strict=True):
            _draw(span.tensor, span.rows, part, generator)
        return values, None


def _draw(tensor: Stored, rows: range, out: Tensor, generator: torch.Generator) -> None:
    tile_rows, deviation = max(1, _TILE_WEIGHTS // tensor.shape[-1]), _DEVIATIONS[tensor.role]
    for start in range(rows.start - rows.start % tile_rows, rows.stop, tile_rows):
        tile = tensor.whole.rows[start : start + tile_rows]
        generator.manual_seed(zlib.crc32(f"{tensor.name}/{start}".encode()))
        if tile == rows:
            out.normal_(0, deviation, generator=generator)
            return
        drawn = out.new_empty(len(tile), out.shape[1]).normal_(0, deviation, generator=generator)
        low, high = max(start, rows.start), min(tile.stop, rows.stop)
        out[low - rows.start : high - rows.start] = drawn[low - start : high - start]
