"""Copies blocks between one rank's KV cache and host memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ling.batch import NULL_BLOCK, Transfers
from ling.model.expert_store import pinned_like

_STAGING_BYTES = 384 * 2**20  # spills up to this size, 8K tokens of Ling-mini-2.0, leave while the GPU computes


def staging_bytes(pool_bytes: int) -> int:
    """What a `HostTier` takes of a GPU's memory."""
    return min(pool_bytes, _STAGING_BYTES)


class Blocks:
    """A KV cache as whole blocks. The cache is ordered by layer, and a page holds one block of every layer."""

    def __init__(self, cache: Tensor) -> None:
        layers, blocks = cache.shape[:2]
        self.by_layer = cache.view(layers, blocks, -1).view(torch.int64)
        self._rows = self.by_layer.flatten(0, 1)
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
    """A pool of `size` bytes of pages. Rank 0's `HostPages` decides what each holds.

    On a GPU, fetches arrive a layer at a time on a stream of their own, so a pass can start on the first layers. It has
    to wait for a layer's event in `restored`. Only prompts' batches fetch.
    """

    def __init__(self, cache: Tensor, size: int) -> None:
        self.restored: list[torch.cuda.Event] = []
        if not size:
            return
        self._blocks = blocks = Blocks(cache)
        self._pool = pinned_like(blocks.empty_pages(size, "meta")) if cache.is_cuda else blocks.empty_pages(size, "cpu")
        self._staging = blocks.empty_pages(staging_bytes(size) if cache.is_cuda else 0, cache.device)
        self._streams = torch.get_device_module(cache.device)  # the CPU's streams do nothing
        self._copying = self._streams.Stream(priority=-1)
        if cache.is_cuda:
            self.restored = [torch.cuda.Event(external=True) for _ in cache]  # a graph waits for its latest record
            self._layers = list(zip(blocks.by_layer, self._pool.chunk(len(cache), 1), self.restored, strict=True))
        null = np.array([[NULL_BLOCK, 0]], np.int32)
        with self.moving(Transfers(null, null)):  # kernels are loaded on first use
            pass

    @contextmanager
    def moving(self, transfers: Transfers | None) -> Iterator[None]:
        """Work that is queued on the current stream inside may overwrite spilled blocks and read fetched ones."""
        if transfers is None:
            yield
            return
        spills, fetches = transfers.spills[transfers.spills[:, 1].argsort()], transfers.fetches
        # Spills would slow the fetches, and hold up the copy of the batch's result, so they wait if they can.
        later = len(fetches) and len(spills) <= len(self._staging) and not np.isin(spills[:, 1], fetches[:, 1]).any()
        for first in range(0, len(spills), len(self._staging)):
            blocks, pages = spills[first : first + len(self._staging)].T
            self._streams.current_stream().wait_stream(self._copying)  # the staging is free
            self._blocks.gather(blocks, self._staging[: len(blocks)])
            if not later:
                self._drain(pages)
        if len(fetches):
            self._fetch(fetches)
        yield
        if later and len(spills):
            self._drain(spills[:, 1])

    def _after_queued_work(self) -> AbstractContextManager:
        self._copying.wait_stream(self._streams.current_stream())
        return self._streams.stream(self._copying)

    def _drain(self, pages: np.ndarray) -> None:
        """From staging, with one copy for each run of adjacent pages."""
        cuts = [0, *(np.flatnonzero(np.diff(pages) != 1) + 1).tolist(), len(pages)]
        with self._after_queued_work():
            for first, end in pairwise(cuts):
                self._pool[pages[first] :][: end - first].copy_(self._staging[first:end], non_blocking=True)

    def _fetch(self, pairs: np.ndarray) -> None:
        if not self.restored:
            for block, page in pairs.tolist():
                self._blocks.by_layer[:, block] = self._pool[page].view(len(self._blocks.by_layer), -1)
            return
        from ling.kernels.pages import fetch  # a server on the CPU never loads Triton

        with self._after_queued_work():
            on_device = torch.from_numpy(pairs).pin_memory().to(self._staging.device, non_blocking=True)
            for blocks, pages, restored in self._layers:
                fetch(blocks, pages, on_device)
                restored.record()
