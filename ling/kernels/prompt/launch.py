"""Launches a chain of kernels so that each starts while the one before it ends, and compiles them ahead of use."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ling.kernels.card import Card

_compiling = ContextVar("compiling", default=False)


def launch(card: Card, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Queue a kernel that takes `CHAINED` and passes it to `await_inputs`."""
    chained = card.capability >= 90  # programmatic dependent launch
    options |= {"CHAINED": chained, "launch_pdl": chained, "enable_fp_fusion": True}  # Triton 3.9 warns if unsaid
    kernel.run(*args, grid=grid, warmup=_compiling.get(), **options)


@triton.jit
def await_inputs(CHAINED: tl.constexpr):
    """Wait for the previous kernel to end, then let the next one start.

    A program calls this before it writes anything. Until then it may read what is older than the
    previous kernel's output: that kernel had finished its own wait before this one could start.
    """
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def await_inputs_in_company(CHAINED: tl.constexpr):
    """The same, but lets the next kernel start at once. Until its own wait, that may read nothing of this pass."""
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()


@contextmanager
def compile_only() -> Iterator[None]:
    """Inside, launches run nothing. Their kernels are compiled side by side, and are ready on leaving.

    A kernel that does not compile raises at its first real launch: raising here would leave Triton's mode switched on.
    """
    token = _compiling.set(True)
    try:
        with (
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),
        ):
            yield
    finally:
        _compiling.reset(token)
