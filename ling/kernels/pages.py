"""Copies blocks of one layer's KV cache out of pinned host memory, which the GPU reads in place."""

import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 16  # enough to fill the bus, and few enough to leave the card to the layers that are computed meanwhile


@triton.jit(do_not_specialize=["count"])
def fetch_pages(blocks, pages, pairs, count, PAGE_STRIDE: tl.constexpr, WORDS: tl.constexpr, AT_ONCE: tl.constexpr):
    for pair in range(tl.program_id(0), count, tl.num_programs(0)):
        block, page = tl.load(pairs + 2 * pair).to(tl.int64), tl.load(pairs + 2 * pair + 1).to(tl.int64)
        for first in range(0, WORDS, AT_ONCE):
            words = first + tl.arange(0, AT_ONCE)
            values = tl.load(pages + page * PAGE_STRIDE + words, words < WORDS)
            tl.store(blocks + block * WORDS + words, values, words < WORDS)


def fetch(blocks: Tensor, pages: Tensor, pairs: Tensor) -> None:
    """blocks[b] = pages[p] for each int32 (b, p) in `pairs`. Both are int64, and the rows of `pages` may be strided."""
    words = blocks.shape[1]
    at_once = min(4096, triton.next_power_of_2(words))
    arguments = (blocks, pages, pairs, len(pairs), pages.stride(0), words, at_once)
    fetch_pages[(PROGRAMS,)](*arguments, num_warps=8, enable_fp_fusion=False)  # Triton 3.9 warns if unsaid
