"""Writes a safetensors checkpoint one file at a time. A file has its final name only once it is whole on disk."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from ling.model.config import INDEX
from ling.model.layout import Stored

FILE_WEIGHTS = 2**29  # a file's tensors are in memory together


def write_tensors(
    folder: Path,
    tensors: Iterable[Stored],
    make: Callable[[Stored], dict[str, Tensor]],
    file_weights: int = FILE_WEIGHTS,
) -> None:
    """Write what `make` gives for each tensor, and the index. Files that an earlier call finished are kept."""
    groups = _group(tensors, file_weights)
    places: dict[str, str] = {}
    total = sum(tensor.size for group in groups for tensor in group)
    with tqdm(desc="Writing", total=total, unit=" weights", unit_scale=True, delay=1, mininterval=1) as bar:
        for number, group in enumerate(groups, 1):
            path = folder / f"model-{number:05d}-of-{len(groups):05d}.safetensors"
            if path.exists():
                bar.update(sum(tensor.size for tensor in group))
            else:
                _write_file(path, group, make, bar)
            with safe_open(path, "pt") as file:
                places |= dict.fromkeys(file.keys(), path.name)
    size = sum((folder / name).stat().st_size for name in set(places.values()))
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})


def _group(tensors: Iterable[Stored], most_weights: int) -> list[list[Stored]]:
    groups: list[list[Stored]] = []
    room = 0
    for tensor in tensors:
        if tensor.size > room:
            groups.append([])
            room = most_weights
        groups[-1].append(tensor)
        room -= tensor.size
    return groups


def _write_file(path: Path, group: list[Stored], make: Callable[[Stored], dict[str, Tensor]], bar: tqdm) -> None:
    contents: dict[str, Tensor] = {}
    for tensor in group:
        contents |= make(tensor)
        bar.update(tensor.size)
    write_whole(path, lambda partial: save_file(contents, partial, {"format": "pt"}))


def write_json(path: Path, value: Any) -> None:
    write_whole(path, lambda partial: partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8"))


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    scratch = path.with_name(".partial")  # a folder, as safetensors makes a temporary file of its own
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    partial = scratch / path.name
    write(partial)
    partial.chmod(scratch.stat().st_mode & 0o666)  # the user's umask; safetensors leaves its files private
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)
    scratch.rmdir()
