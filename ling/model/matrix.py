"""A stack of weight matrices, plain or quantised.

Quantised matrices are stored in blocks of 16 rows x 64 columns, in the order of the A operand of `mma.m16n8k16`. With
lane = 4g + t, k-step s, register r and half h, the weight meant is at row g + 8 (r % 2) and column
16 s + 8 (r // 2) + 2 t + h of its block. It equals bf16(q * scale), and a scale may be negative.

    int4  data   int32 [..., out/16, in/64, 32 lane, 4 s]; nibble r + 4h holds q + 8
          scales bf16  [..., out/16, in/64, 8 g, 2 groups of 32 columns, 2 (r % 2)]
    int8  data   int32 [..., out/16, in/64, 2 (s // 2), 32 lane, 4 (2 (s % 2) + r // 2)]; byte r % 2 + 2h holds q
          scales bf16  [..., out/16, in/64, 8 g, 2 (r % 2)]
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ling.model.config import TILE_COLUMNS, TILE_ROWS
from ling.model.schemes import GROUP_COLUMNS, UNQUANTIZED

_DATA_BLOCK = {4: (32, 4), 8: (2, 32, 4)}
_SCALE_BLOCK = {4: (8, 2, 2), 8: (8, 2)}

# Axes: M and K count blocks; s = 2 S + s'; r = 2 c + R, so R picks row g or g + 8; G is the group in a block.
_SIZES = {"R": 2, "g": 8, "S": 2, "s": 2, "c": 2, "t": 4, "h": 2}
_ROW_MAJOR = "MRgKSscth"
_STORED = {4: "MKgtSshcR", 8: "MKSgtschR"}


def _reorder(values: Tensor, source: str, target: str, columns: int) -> Tensor:
    sizes = _SIZES | {"M": -1, "K": columns // TILE_COLUMNS}
    return values.reshape([sizes[axis] for axis in source]).permute([source.index(axis) for axis in target])


@dataclass(frozen=True)
class Matrix:
    bits: int  # 16 for any unquantised dtype, 8 or 4
    data: Tensor
    scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Logical: [..., out, in]."""
        if self.scales is None:
            return tuple(self.data.shape)
        *leading, row_blocks, column_blocks = self.data.shape[: -len(_DATA_BLOCK[self.bits])]
        return (*leading, row_blocks * TILE_ROWS, column_blocks * TILE_COLUMNS)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Matrix":
        """Index the leading dimensions."""
        return Matrix(self.bits, self.data[index], None if self.scales is None else self.scales[index])

    def rows(self, start: int, stop: int) -> "Matrix":
        """A view of rows, counted through the whole stack. If quantised, both ends are multiples of 16."""
        if self.scales is None:
            return Matrix(self.bits, self.data.flatten(0, -2)[start:stop])
        last = len(self.shape) - 2
        blocks = slice(start // TILE_ROWS, stop // TILE_ROWS)
        return Matrix(self.bits, self.data.flatten(0, last)[blocks], self.scales.flatten(0, last)[blocks])

    def to(self, device: torch.device | str) -> "Matrix":
        return Matrix(self.bits, self.data.to(device), None if self.scales is None else self.scales.to(device))

    @classmethod
    def empty(cls, shape: tuple[int, ...], bits: int, dtype: torch.dtype, device: torch.device | str) -> "Matrix":
        if bits == UNQUANTIZED:
            return cls(bits, torch.empty(shape, dtype=dtype, device=device))
        blocks = (*shape[:-2], shape[-2] // TILE_ROWS, shape[-1] // TILE_COLUMNS)
        data = torch.empty(blocks + _DATA_BLOCK[bits], dtype=torch.int32, device=device)
        return cls(bits, data, torch.empty(blocks + _SCALE_BLOCK[bits], dtype=torch.bfloat16, device=device))

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor, bits: int) -> "Matrix":
        """From int8 codes [..., out, in] and bf16 scales [..., out, groups]."""
        matrix = cls.empty(tuple(codes.shape), bits, torch.bfloat16, codes.device)
        matrix.store(codes, scales)
        return matrix

    def store(self, codes: Tensor, scales: Tensor) -> None:
        """`pack`, in place."""
        assert self.scales is not None
        columns = codes.shape[-1]
        source, target = _ROW_MAJOR, _STORED[self.bits]
        if self.bits == 4:
            halves = (codes + 8).view(torch.uint8).reshape(-1, 2, 8 * columns)
            codes = torch.add(halves[:, 0], halves[:, 1], alpha=16)
            source, target = source.replace("R", ""), target.replace("R", "")
        ordered = _reorder(codes, source, target, columns)
        self.data.view(codes.dtype).view(ordered.shape).copy_(ordered)
        ordered = scales.reshape(-1, 2, 8, columns // TILE_COLUMNS, TILE_COLUMNS // GROUP_COLUMNS[self.bits])
        ordered = ordered.permute(0, 3, 2, 4, 1)
        self.scales.view(ordered.shape).copy_(ordered)

    def unpack(self) -> tuple[Tensor, Tensor]:
        """The codes and scales that `pack` took."""
        assert self.scales is not None
        shape = self.shape
        if self.bits == 4:
            pairs = self.data.view(torch.uint8)
            ordered = _reorder(pairs, _STORED[4].replace("R", ""), _ROW_MAJOR.replace("R", ""), shape[-1]).contiguous()
            codes = torch.stack((ordered & 15, ordered >> 4), 1).view(torch.int8).sub_(8)
        else:
            codes = _reorder(self.data.view(torch.int8), _STORED[8], _ROW_MAJOR, shape[-1])
        scales = self.scales.view(-1, shape[-1] // TILE_COLUMNS, 8, TILE_COLUMNS // GROUP_COLUMNS[self.bits], 2)
        return codes.reshape(shape), scales.permute(0, 4, 2, 1, 3).reshape(*shape[:-1], -1)

    def dequantize(self) -> Tensor:
        """Row-major [..., out, in]: bf16 if quantised, otherwise `data` itself."""
        if self.scales is None:
            return self.data
        codes, scales = self.unpack()
        return codes.view(*scales.shape, -1).bfloat16().mul_(scales[..., None]).flatten(-2)
