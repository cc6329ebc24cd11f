"""Reads rows of a safetensors checkpoint.

Rows go by `preadv` straight into one buffer for a whole batch of tensors. That holds no lock and maps no file, so
threads read in parallel and the process's memory stays at the size of those buffers.
"""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ling.model.config import INDEX, Format, ModelConfig, ModelError, read_index
from ling.model.layout import Layout, Span, Stored
from ling.model.schemes import BITS, FP8_BLOCK, GROUP_COLUMNS, scale_suffix

SINGLE_FILE = "model.safetensors"
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_DTYPES = _FLOATS | {"I32": torch.int32, "F8_E4M3": torch.int8}  # FP8 codes are only moved, as bytes
_LARGEST_HEADER = 100_000_000  # the format's own limit
_AGAIN = "Download the checkpoint again."


@dataclass(frozen=True, slots=True)
class _Entry:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # bytes from the start of the file
    stop: int


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Codes as compressed-tensors stores them: made unsigned, then packed along a row, lowest bits first."""
    unsigned = codes.view(torch.uint8) + 2 ** (bits - 1)
    if bits == 4:
        unsigned = torch.add(unsigned[..., ::2], unsigned[..., 1::2], alpha=16)
    return unsigned.view(torch.int32)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    unsigned = packed.view(torch.uint8)
    if bits == 4:
        unsigned = torch.stack((unsigned & 15, unsigned >> 4), -1).flatten(-2)
    return (unsigned - 2 ** (bits - 1)).view(torch.int8)


class Checkpoint:
    """Opening one checks that every tensor is there, whole and of the right shape, and reads no weights."""

    def __init__(
        self, folder: str | Path, config: ModelConfig, device: torch.device | str = "cpu", layout: Layout | None = None
    ) -> None:
        self.folder, self.device = Path(folder), torch.device(device)
        self._formats = config.stored_formats
        self.files = self._find_files()
        self._entries = {name: entry for path in self.files for name, entry in _read_header(path).items()}
        for tensor in (layout or Layout(config)).tensors.values():
            self._check_parts(tensor)

    def read(self, spans: Sequence[Span]) -> tuple[Tensor, Tensor | None]:
        """The spans' rows, one after another: plain weights and None, or int8 codes and the scales of `Matrix.pack`."""
        held = spans[0].tensor.format(self._formats)
        if held is None:
            return self._read_rows(spans, ""), None
        if held == "fp8":
            return self._read_rows(spans, ""), self._block_scales(spans)
        return unpack_codes(self._read_rows(spans, "_packed"), BITS[held]), self._group_scales(spans, held)

    def _group_scales(self, spans: Sequence[Span], held: Format) -> Tensor:
        """A wide group's scale is repeated for each of the groups that `Matrix` has."""
        suffix, groups = scale_suffix(held), spans[0].tensor.shape[-1] // GROUP_COLUMNS[BITS[held]]
        if len({self._entries[span.tensor.name + suffix].shape[-1] for span in spans}) > 1:
            return torch.cat([self._group_scales([span], held) for span in spans])
        scales = self._read_rows(spans, suffix).bfloat16()
        return scales if scales.shape[1] == groups else scales.repeat_interleave(groups // scales.shape[1], 1)

    def _block_scales(self, spans: Sequence[Span]) -> Tensor:
        """A block's scale is repeated for each of its rows and groups, so a rank's share may start inside a block."""
        block_spans, places, start = [], [], 0
        for span in spans:
            height = span.tensor.shape[-2]
            matrix, row = np.divmod(np.arange(span.rows.start, span.rows.stop), height)
            blocks = matrix * math.ceil(height / FP8_BLOCK) + row // FP8_BLOCK
            block_spans.append(Span(span.tensor, range(blocks[0], blocks[-1] + 1)))
            places.append(start + blocks - blocks[0])
            start += len(block_spans[-1].rows)
        scales, group = self._read_rows(block_spans, scale_suffix("fp8")).float(), GROUP_COLUMNS[8]
        scales = scales.repeat_interleave(FP8_BLOCK // group, 1)[:, : spans[0].tensor.shape[-1] // group]
        return scales[torch.from_numpy(np.concatenate(places)).to(self.device)]

    def _read_rows(self, spans: Sequence[Span], suffix: str) -> Tensor:
        entries = [self._entries[span.tensor.name + suffix] for span in spans]
        if len({entry.dtype for entry in entries}) > 1:
            return torch.cat([self._read_rows([span], suffix).float() for span in spans])
        dtype, columns = _DTYPES[entries[0].dtype], entries[0].shape[-1]
        rows = sum(len(span.rows) for span in spans)
        values = torch.empty(rows, columns, dtype=dtype, device="cpu", pin_memory=self.device.type == "cuda")
        rest = values.view(torch.uint8).view(-1).numpy().data
        row_bytes = columns * dtype.itemsize
        for span, entry in zip(spans, entries, strict=True):
            size = len(span.rows) * row_bytes
            _read_into(rest[:size], entry.path, entry.start + span.rows.start * row_bytes)
            rest = rest[size:]
        return values.to(self.device)

    def _find_files(self) -> list[Path]:
        if (self.folder / INDEX).exists():
            names = sorted(set(map(str, read_index(self.folder).values())))
            if outside := [name for name in names if Path(name).name != name]:
                raise ModelError(f"{self.folder / INDEX} names a file outside its folder, {outside[0]}. {_AGAIN}")
            return [self.folder / name for name in names]
        if (self.folder / SINGLE_FILE).exists():
            return [self.folder / SINGLE_FILE]
        raise ModelError(
            f"{self.folder} has neither {SINGLE_FILE} nor {INDEX}. "
            "Download the safetensors weights, or use --random-weights to measure speed without them."
        )

    def _check_parts(self, tensor: Stored) -> None:
        name, held, (*rows, columns) = tensor.name, tensor.format(self._formats), tensor.shape
        if held is None:
            if name not in self._entries and f"{name}_packed" in self._entries:
                raise ModelError(f"{name} in {self.folder} is quantised, but must not be. Use another checkpoint.")
            self._check(name, tensor.shape, list(_FLOATS))
        elif held == "fp8":
            self._check(name, tensor.shape, ["F8_E4M3"])
            blocks = (math.ceil(size / FP8_BLOCK) for size in tensor.shape[-2:])
            self._check(name + scale_suffix(held), (*rows[:-1], *blocks), list(_FLOATS))
        else:
            self._check(f"{name}_packed", (*rows, columns * BITS[held] // 32), ["I32"])
            scales, groups = self._entries.get(name + scale_suffix(held)), columns // GROUP_COLUMNS[BITS[held]]
            if scales and scales.shape and scales.shape[-1] and groups % scales.shape[-1] == 0:
                groups = scales.shape[-1]  # wider ones
            self._check(name + scale_suffix(held), (*rows, groups), list(_FLOATS))

    def _check(self, name: str, shape: tuple[int, ...], dtypes: list[str]) -> None:
        entry = self._entries.get(name)
        if entry is None:
            raise ModelError(f"The checkpoint in {self.folder} lacks the tensor {name}. {_AGAIN}")
        if entry.dtype not in dtypes:
            raise ModelError(
                f"{name} in {entry.path} is {entry.dtype}, but config.json implies {' or '.join(dtypes)}. "
                "Use the config.json that was published with these weights."
            )
        if entry.shape != shape:
            raise ModelError(
                f"{name} in {entry.path} has the shape {list(entry.shape)}, but config.json implies {list(shape)}. "
                "Use the config.json that was published with these weights."
            )
        if entry.stop - entry.start != torch.Size(shape).numel() * _DTYPES[entry.dtype].itemsize:
            raise ModelError(f"{name} in {entry.path} has the wrong number of bytes for its shape. {_AGAIN}")


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length if length <= _LARGEST_HEADER else 0))
        header.pop("__metadata__", None)
        entries = {
            name: _Entry(path, item["dtype"], tuple(item["shape"]), *(8 + length + at for at in item["data_offsets"]))
            for name, item in header.items()
        }
    except OSError as error:
        raise ModelError(f"Cannot read {path} ({error.strerror}). {_AGAIN}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ModelError(f"{path} is not a safetensors file: it is damaged, or a Git LFS pointer. {_AGAIN}") from None
    needed, size = max((entry.stop for entry in entries.values()), default=0), path.stat().st_size
    if size < needed:
        raise ModelError(f"{path} is truncated: it has {size:,} of {needed:,} bytes. {_AGAIN}")
    return entries


def _read_into(buffer: memoryview, path: Path, offset: int) -> None:
    with path.open("rb", buffering=0) as file:
        while buffer:
            count = os.preadv(file.fileno(), [buffer], offset)
            if not count:
                raise ModelError(f"{path} was truncated while it was being read. {_AGAIN}")
            buffer, offset = buffer[count:], offset + count
