"""A stack of weight matrices, plain or quantised.

Quantised matrices are stored in blocks of 16 rows x 64 columns, in the order of the A operand of `mma.m16n8k16`. With
lane = 4g + t, k-step s, register r and half h, the weight meant is at row g + 8 (r % 2) and column
16 s + 8 (r // 2) + 2 t + h of its block. It equals bf16(q * scale), and a scale may be negative.

    int4  data   int32 [..., out/16, in/64, 32 lane, 4 s]; nibble r + 4h holds q + 8
          scales bf16  [..., out/16, in/64, 8 g, 2 groups of 32 columns, 2 (r % 2)]
    int8  data   int32 [..., out/16, in/64, 2 (s // 2), 32 lane, 4 (2 (s % 2) + r // 2)]; byte r % 2 + 2h holds q
          scales bf16  [..., out/16, in/64, 8 g, 2 (r % 2)]
    fp8   data   as int8's, each byte an e4m3 number; the weight is that times the scale, unrounded
          scales float32 [..., out/16, in/64, 4]: that of rows 0-7, that of rows 8-15, then both again
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ling.model.config import TILE_COLUMNS, TILE_ROWS
from ling.model.product import product
from ling.model.schemes import GROUP_COLUMNS, UNQUANTIZED

_DATA_BLOCK = {4: (32, 4), 8: (2, 32, 4)}
_SCALE_BLOCK = {4: (8, 2, 2), 8: (8, 2)}

# Axes: M and K count blocks; s = 2 S + s'; r = 2 c + R, so R picks row g or g + 8.
_SIZES = {"R": 2, "g": 8, "S": 2, "s": 2, "c": 2, "t": 4, "h": 2}
_ROW_MAJOR = "MRgKSscth"
_STORED = {4: "MKgtSshcR", 8: "MKSgtschR"}
_COLUMNS = "MKSscth"  # here M counts rows
_WIDENED = {4: "MKStshc", 8: "MKStsch"}
_CPU_WEIGHTS, _GPU_WEIGHTS = 2**20, 2**25  # widened at once; on a CPU they stay in its cache


def _reorder(values: Tensor, source: str, target: str, columns: int) -> Tensor:
    sizes = _SIZES | {"M": -1, "K": columns // TILE_COLUMNS}
    return values.reshape([sizes[axis] for axis in source]).permute([source.index(axis) for axis in target])


@dataclass(frozen=True)
class Matrix:
    bits: int  # 16 for any unquantised dtype, 8 or 4
    data: Tensor
    scales: Tensor | None = None
    floating: bool = False  # 8-bit codes are e4m3 numbers, not integers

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
        return self.map(lambda part: part[index])

    def rows(self, start: int, stop: int) -> "Matrix":
        """A view of rows, counted through the whole stack. If quantised, both ends are multiples of 16."""
        if self.scales is None:
            return Matrix(self.bits, self.data.flatten(0, -2)[start:stop])
        last = len(self.shape) - 2
        blocks = slice(start // TILE_ROWS, stop // TILE_ROWS)
        return self.map(lambda part: part.flatten(0, last)[blocks])

    def to(self, device: torch.device | str) -> "Matrix":
        return self.map(lambda part: part.to(device))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """The same format, with `change` applied to the data and to the scales."""
        return Matrix(self.bits, change(self.data), None if self.scales is None else change(self.scales), self.floating)

    @classmethod
    def empty(
        cls, shape: tuple[int, ...], bits: int, dtype: torch.dtype, device: torch.device | str, floating: bool = False
    ) -> "Matrix":
        if bits == UNQUANTIZED:
            return cls(bits, torch.empty(shape, dtype=dtype, device=device))
        blocks = (*shape[:-2], shape[-2] // TILE_ROWS, shape[-1] // TILE_COLUMNS)
        data = torch.empty(blocks + _DATA_BLOCK[bits], dtype=torch.int32, device=device)
        if floating:
            return cls(bits, data, torch.empty((*blocks, 4), dtype=torch.float32, device=device), floating)
        return cls(bits, data, torch.empty(blocks + _SCALE_BLOCK[bits], dtype=torch.bfloat16, device=device))

    def store(self, codes: Tensor, scales: Tensor) -> None:
        """From int8 codes [..., out, in] and bf16 scales [..., out, groups], or e4m3 codes and float32 scales.

        An FP8 scale must be the same for each run of 8 rows.
        """
        assert self.scales is not None
        columns, codes = codes.shape[-1], codes.view(torch.int8)
        source, target = _ROW_MAJOR, _STORED[self.bits]
        if self.bits == 4:
            halves = (codes + 8).view(torch.uint8).reshape(-1, 2, 8 * columns)
            codes = torch.add(halves[:, 0], halves[:, 1], alpha=16)
            source, target = source.replace("R", ""), target.replace("R", "")
        ordered = _reorder(codes, source, target, columns)
        self.data.view(codes.dtype).view(ordered.shape).copy_(ordered)
        ordered = scales.reshape(-1, 2, 8, columns // TILE_COLUMNS, TILE_COLUMNS // GROUP_COLUMNS[self.bits])
        ordered = ordered.permute(0, 3, 2, 4, 1)
        if self.floating:
            ordered = ordered[:, :, :1].expand(-1, -1, 2, -1, -1)  # the first row's of each half, twice
        self.scales.view(ordered.shape).copy_(ordered)

    def dequantize(self) -> Tensor:
        """Row-major [..., out, in]: bf16 from integers, float32 from FP8, otherwise `data` itself."""
        if self.scales is None:
            return self.data
        return _reorder(self._widen(), _WIDENED[self.bits], _COLUMNS, self.shape[-1]).reshape(self.shape)

    def multiply(self, x: Tensor) -> Tensor:
        """x [tokens, in] times the transpose of this [out, in] matrix, in the dtype of x."""
        if self.scales is None and self.data.dtype == x.dtype:
            return product(x, self.data)
        rows, columns = self.shape
        step = max(1, (_GPU_WEIGHTS if x.is_cuda else _CPU_WEIGHTS) // columns // TILE_ROWS) * TILE_ROWS
        if self.scales is not None:  # reordering the columns of x is far cheaper than those of the weights
            x = _reorder(x, _COLUMNS, _WIDENED[self.bits], columns).reshape(x.shape)
        parts = [self] if rows <= step else [self.rows(start, start + step) for start in range(0, rows, step)]
        return torch.cat([product(x, part._widen().to(x.dtype)) for part in parts], 1)

    def _widen(self) -> Tensor:
        """[all rows, in]. If quantised, the columns are in the order `_WIDENED`, which moves only whole words."""
        if self.scales is None:
            return self.data
        blocks, group = self.shape[-1] // TILE_COLUMNS, GROUP_COLUMNS[self.bits]
        if self.bits == 4:
            words = self.data.view(torch.int64).view(-1, blocks, 8, 4, 2).permute(0, 2, 1, 4, 3)  # MKgtS to MgKSt
            pairs = words.contiguous().view(torch.uint8)
            codes = torch.stack((pairs & 15, pairs >> 4), 1).view(torch.int8).sub_(8)
        else:
            words = self.data.view(torch.int64).view(-1, blocks, 2, 8, 8).permute(0, 3, 1, 2, 4)  # MKSg to MgKS
            pairs = words.contiguous().view(torch.int16)
            codes = torch.stack((pairs.to(torch.int8), (pairs >> 8).to(torch.int8)), 1)
        if self.floating:
            scales = self.scales.view(-1, blocks, 4)[..., :2].transpose(1, 2)[:, :, None, :, None]
            # An e4m3 number's bits, moved into a float16, are worth 1/256 of it. That is far faster than a cast.
            halves = (codes.to(torch.int16) << 7).bitwise_and_(~0x4000).view(torch.float16)
            return halves.view(-1, 2, 8, blocks, group).float().mul_(scales * 256).view(-1, blocks * TILE_COLUMNS)
        scales = self.scales.view(-1, blocks, 8, TILE_COLUMNS // group, 2).permute(0, 4, 2, 1, 3).reshape(-1, 1)
        return codes.view(-1, group).bfloat16().mul_(scales).view(-1, blocks * TILE_COLUMNS)
