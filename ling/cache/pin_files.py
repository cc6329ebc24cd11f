"""Pinned prompts on disk: one file for each prompt and rank, named by the key of the prompt's last block.

A file is a header, the blocks' keys, and the blocks as pages. It holds no tokens, but its contents give them away.
"""

import hashlib
import logging
import os
import struct
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ling.cache.host_tier import Blocks
from ling.settings import SettingsError

VERSION = 1
KEY_BYTES = 32
_MAGIC = b"LINGPIN\n"
_HEADER = struct.Struct("<8sII32s32s")  # magic, version, blocks, fingerprint, SHA-256 of all that follows
_PIECE_BYTES = 32 * 2**20  # on the device at once

log = logging.getLogger(__name__)


class PinFiles:
    """One rank's files. They are written and removed in order, on a thread of their own."""

    def __init__(self, folder: str, rank: int, fingerprint: bytes, cache: Tensor) -> None:
        self._folder, self._suffix, self._fingerprint = prepare_folder(folder), f".rank{rank}.pin", fingerprint
        self._blocks, self._device = Blocks(cache), cache.device
        self._piece = max(1, _PIECE_BYTES // self._blocks.page_bytes)
        self._disk = ThreadPoolExecutor(1, "pins")
        for unfinished in self._folder.glob(f"*{self._suffix}.partial"):  # from a server that was killed
            unfinished.unlink(missing_ok=True)

    def names(self) -> list[str]:
        return sorted(path.name.removesuffix(self._suffix) for path in self._folder.glob(f"*{self._suffix}"))

    def save(self, keys: list[bytes], blocks: np.ndarray) -> Future[None]:
        """Reads the blocks before it returns. The file is whole, or as it was."""
        pages = torch.empty(len(blocks), self._blocks.page_words, dtype=torch.int64)
        for first in range(0, len(blocks), self._piece):
            piece = pages[first : first + self._piece]
            staged = torch.empty_like(piece, device=self._device)
            self._blocks.gather(blocks[first : first + self._piece], staged)
            piece.copy_(staged)
        return self._later(lambda: self._write(keys, pages.numpy()))

    def remove(self, key: bytes) -> Future[None]:
        return self._later(lambda: self._path(key.hex()).unlink(missing_ok=True))

    def finish(self) -> None:
        self._disk.shutdown()

    def read(self, name: str) -> tuple[list[bytes], np.ndarray] | None:
        """A file's keys and pages; or None, with a warning, unless it is whole and was made for this server."""
        try:
            return self._checked(name)
        except (OSError, ValueError) as error:
            log.warning("Skipped the pinned prompt %s: %s", self._path(name), getattr(error, "strerror", error))
            return None

    def restore(self, blocks: list[int], pages: np.ndarray) -> None:
        for first in range(0, len(blocks), self._piece):
            piece = torch.tensor(pages[first : first + self._piece], device=self._device)
            self._blocks.scatter(np.array(blocks[first : first + self._piece]), piece)

    def _path(self, name: str) -> Path:
        return self._folder / (name + self._suffix)

    def _later(self, work: Callable[[], None]) -> Future[None]:
        def report(done: Future[None]) -> None:
            if error := done.exception():
                log.error("Cannot change the pinned prompts in %s: %s", self._folder, error)

        future = self._disk.submit(work)
        future.add_done_callback(report)
        return future

    def _write(self, keys: list[bytes], pages: np.ndarray) -> None:
        checksum = hashlib.sha256(joined := b"".join(keys))
        checksum.update(pages.data)
        descriptor, partial = tempfile.mkstemp(f"{self._suffix}.partial", dir=self._folder)  # for its owner alone
        try:
            with open(descriptor, "wb") as file:
                file.write(_HEADER.pack(_MAGIC, VERSION, len(keys), self._fingerprint, checksum.digest()) + joined)
                file.write(pages.data)
                file.flush()
                os.fsync(descriptor)
            os.replace(partial, self._path(keys[-1].hex()))
        finally:
            Path(partial).unlink(missing_ok=True)

    def _checked(self, name: str) -> tuple[list[bytes], np.ndarray]:
        path = self._path(name)
        if path.stat().st_size < _HEADER.size:
            raise ValueError("it is damaged")
        data = np.memmap(path, np.uint8, "r")
        magic, version, count, fingerprint, checksum = _HEADER.unpack_from(data.data)
        body = data[_HEADER.size :]
        if magic == _MAGIC and version != VERSION:
            raise ValueError(f"its format is version {version}, and this server reads version {VERSION}")
        if magic == _MAGIC and fingerprint != self._fingerprint:
            raise ValueError("it was made with another model, precision or split")
        size = count * (KEY_BYTES + self._blocks.page_bytes)
        if magic != _MAGIC or len(body) != size or hashlib.sha256(body.data).digest() != checksum:
            raise ValueError("it is damaged")
        keys = split_keys(body[: count * KEY_BYTES].tobytes())
        if not keys or keys[-1].hex() != name:
            raise ValueError("it was renamed")
        return keys, body[count * KEY_BYTES :].view(np.int64).reshape(count, -1)


def split_keys(joined: bytes) -> list[bytes]:
    return [joined[start : start + KEY_BYTES] for start in range(0, len(joined), KEY_BYTES)]


def prepare_folder(folder: str) -> Path:
    path = Path(folder).expanduser().absolute()
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise SettingsError(f"--pin-dir {folder} is not a folder that can be written ({error.strerror}).") from None
    return path
