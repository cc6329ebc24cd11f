"""Turns a checkpoint into a quantised one in the compressed-tensors format."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ling.model.checkpoint import Checkpoint, pack_codes
from ling.model.config import CONVERSION_RECORD, ModelConfig, ModelError, Quantize, Shard, read_json
from ling.model.hub import SMALL_FILES
from ling.model.importance import column_importance
from ling.model.layout import Layout, Span, Stored
from ling.model.memory import weight_bytes
from ling.model.quantize import quantize_groups
from ling.model.schemes import BITS, UNQUANTIZED, describe_scheme, matrix_formats
from ling.model.writer import FILE_WEIGHTS, write_json, write_tensors, write_whole

_RECORD_VERSION = 1
_PIECE_WEIGHTS = 2**24


def convert(
    source: Path, out: Path, quantize: Quantize, device: torch.device | str = "cpu", file_weights: int = FILE_WEIGHTS
) -> None:
    """Start or resume. `config.json` is written last, so no tool takes an unfinished folder for a model."""
    config = ModelConfig.from_folder(source)
    check_convertible(config)
    checkpoint = Checkpoint(source, config, device)
    record = {
        "version": _RECORD_VERSION,
        "quantize": quantize,
        "source": _fingerprint(checkpoint),
        "file_weights": file_weights,
    }
    with _claimed(out, record):
        _check_room(out, weight_bytes(config, Shard.of(config), 2, quantize))
        # A tied head gets a tensor of its own, since it is quantised and the embedding is not.
        layout, tensors = Layout(config), Layout(replace(config, tied_head=False)).tensors.values()
        importance = column_importance(checkpoint, layout)

        def make(tensor: Stored) -> dict[str, Tensor]:
            span = layout.head if tensor.role == "head" else tensor.whole
            bits = BITS[tensor.format(matrix_formats(config, quantize))]
            return _converted(checkpoint, span, tensor, bits, importance.get(tensor.norm))

        write_tensors(out, tensors, make, file_weights)
        for path in {path for pattern in SMALL_FILES for path in source.glob(pattern) if path.is_file()}:
            if path.name != "config.json":
                write_whole(out / path.name, partial(shutil.copyfile, path))
        raw = read_json(source / "config.json")
        if raw.get("num_nextn_predict_layers"):
            raw["num_nextn_predict_layers"] = 0  # decoding never reads those layers
        changes = {"tie_word_embeddings": False, "quantization_config": describe_scheme(quantize)}
        write_json(out / "config.json", raw | changes)


def check_convertible(config: ModelConfig) -> None:
    if config.stored_quantize:
        raise ModelError(f"This checkpoint is already {config.stored_quantize}. Name the original one.")
    Shard.of(config, tiled=True)


def _converted(
    checkpoint: Checkpoint, span: Span, tensor: Stored, bits: int, importance: Tensor | None
) -> dict[str, Tensor]:
    if bits == UNQUANTIZED:
        return {tensor.name: checkpoint.read([span])[0].view(tensor.shape).cpu()}
    packed, scales = [], []
    step = max(1, _PIECE_WEIGHTS // tensor.shape[-1])
    for start in range(0, len(span.rows), step):
        values, _ = checkpoint.read([span[range(start, start + step)]])
        if not values.isfinite().all():
            raise ModelError(f"{span.tensor.name} holds NaN or infinity, so the checkpoint is damaged. Replace it.")
        codes, piece_scales = quantize_groups(values, bits, importance)
        packed.append(pack_codes(codes, bits).cpu())
        scales.append(piece_scales.cpu())
    return {
        f"{tensor.name}_packed": torch.cat(packed).view(*tensor.shape[:-1], -1),
        f"{tensor.name}_scale": torch.cat(scales).view(*tensor.shape[:-1], -1),
        f"{tensor.name}_shape": torch.tensor(tensor.shape),
    }


def _fingerprint(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256((checkpoint.folder / "config.json").read_bytes())
    for path in checkpoint.files:
        digest.update(f"{path.name}/{path.stat().st_size}/{path.stat().st_mtime_ns}".encode())
    return digest.hexdigest()


@contextmanager
def _claimed(out: Path, record: dict[str, Any]) -> Iterator[None]:
    """Hold `out`, which must be new, empty, or this same conversion's."""
    if out.exists() and not out.is_dir():
        raise ModelError(f"{out} is a file. Give --out a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    path = out / CONVERSION_RECORD
    if not path.exists() and any(out.iterdir()):
        raise ModelError(f"{out} holds other files. Give --out a new or empty folder.")
    with path.open("a", encoding="utf-8") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ModelError(f"Another conversion is writing to {out}. Wait for it, or choose another --out.") from None
        if not path.stat().st_size:
            print(json.dumps(record), file=file, flush=True)
            os.fsync(file.fileno())
        if read_json(path) != record:
            raise ModelError(
                f"{out} holds a conversion of other weights, or to another precision. "
                "Delete it, or choose another --out."
            )
        yield


def _check_room(out: Path, size: int) -> None:
    needed, free = size - sum(path.stat().st_size for path in out.iterdir()), shutil.disk_usage(out).free
    if needed > free:
        raise ModelError(
            f"{out} needs {needed / 1e9:.2f} GB more, and its disk has {free / 1e9:.2f} GB free. "
            "Make room and run this again, or choose another --out."
        )
