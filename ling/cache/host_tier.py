"""Copies blocks between one rank's KV cache and host memory. The same code serves a GPU and the CPU."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ling.batch import NULL_BLOCK, Transfers
from ling.model.expert_store import pinned_like

# Staging on the device. Spills up to this size, 8K tokens of Ling-mini-2.0, leave while the batch is computed.
_OUTGOING_BYTES = 384 * 2**20
_INCOMING_BYTES = 64 * 2**20


def staging_bytes(pool_bytes: int) -> int:
    """What a `HostTier` takes of the device's memory."""
    return min(pool_bytes, _OUTGOING_BYTES) + min(pool_bytes, _INCOMING_BYTES)


class Blocks:
    """A KV cache as whole blocks. The cache is ordered by layer, and a page holds one block of every layer."""

    def __init__(self, cache: Tensor) -> None:
        layers, blocks = cache.shape[:2]
        self._rows = cache.view(layers * blocks, -1).view(torch.int64)
        self._layer_starts = np.arange(layers) * blocks
        self.page_words = layers * self._rows.shape[1]
        self.page_bytes = 8 * self.page_words

    def empty_pages(self, size: int, device: torch.device | str) -> Tensor:
        """int64 [pages, page_words] within `size` bytes, but at least one."""
        return torch.empty(max(1, size // self.page_bytes), self.page_words, dtype=torch.int64, device=device)

    def gather(self, blocks: np.ndarray, pages: Tensor) -> None:
        """`pages` is on the cache's device. On a GPU this and `scatter` only queue work."""
        torch.index_select(self._rows, 0, self._index(blocks), out=pages.view(-1, self._rows.shape[1]))

    def scatter(self, blocks: np.ndarray, pages: Tensor) -> None:
        self._rows.index_copy_(0, self._index(blocks), pages.view(-1, self._rows.shape[1]))

    def _index(self, blocks: np.ndarray) -> Tensor:
        index = torch.from_numpy((blocks[:, None] + self._layer_starts).ravel())
        return index.pin_memory().to(self._rows.device, non_blocking=True) if self._rows.is_cuda else index


class HostTier:
    """A pool of `size` bytes of pages. Rank 0's `HostPages` decides what each holds."""

    def __init__(self, cache: Tensor, size: int) -> None:
        if not size:
            return
        self._blocks = blocks = Blocks(cache)
        self._pool = pinned_like(blocks.empty_pages(size, "meta")) if cache.is_cuda else blocks.empty_pages(size, "cpu")
        self._outgoing = blocks.empty_pages(
            min(size, _OUTGOING_BYTES if cache.is_cuda else _INCOMING_BYTES), cache.device
        )
        self._incoming = blocks.empty_pages(min(size, _INCOMING_BYTES), cache.device)
        self._streams = torch.get_device_module(cache.device)  # the CPU's streams do nothing
        self._spilling = self._streams.Stream()
        null = np.array([[NULL_BLOCK, 0]], np.int32)
        self.move(Transfers(null, null))  # PyTorch loads its kernels on first use

    def move(self, transfers: Transfers | None) -> None:
        """Work that is queued on the current stream after this may overwrite spilled blocks and read fetched ones."""
        if transfers is None:
            return
        computing = self._streams.current_stream()
        computing.wait_stream(self._spilling)  # earlier spills have reached their pages
        for blocks, staged, runs in self._rounds(transfers.spills, self._outgoing):
            computing.wait_stream(self._spilling)  # the staging is free
            self._blocks.gather(blocks, staged)
            self._spilling.wait_stream(computing)
            with self._streams.stream(self._spilling):
                for on_device, on_host in runs:
                    on_host.copy_(on_device, non_blocking=True)
        if not set(transfers.spills[:, 1].tolist()).isdisjoint(transfers.fetches[:, 1].tolist()):
            computing.wait_stream(self._spilling)  # otherwise the bus carries both directions at once
        for blocks, staged, runs in self._rounds(transfers.fetches, self._incoming):
            for on_device, on_host in runs:
                on_device.copy_(on_host, non_blocking=True)
            self._blocks.scatter(blocks, staged)

    def _rounds(
        self, pairs: np.ndarray, staging: Tensor
    ) -> Iterator[tuple[np.ndarray, Tensor, list[tuple[Tensor, Tensor]]]]:
        """As many blocks as `staging` holds, their part of it, and a pair of views for each run of adjacent pages."""
        pairs = pairs[pairs[:, 1].argsort()]
        for first in range(0, len(pairs), len(staging)):
            blocks, pages = pairs[first : first + len(staging)].T
            cuts = [0, *(np.flatnonzero(np.diff(pages) != 1) + 1).tolist(), len(pages)]
            runs = [(staging[a:b], self._pool[pages[a] : pages[a] + b - a]) for a, b in pairwise(cuts)]
            yield blocks, staging[: len(blocks)], runs
