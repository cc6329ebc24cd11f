"""Compile Triton and Gluon kernels for a GPU that is not there, and see what they would use of it."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from ling.kernels.card import Card

CARDS = {
    80: Card(80, 108, 163 * 1024),  # A100
    86: Card(86, 82, 99 * 1024),  # RTX 3090
    89: Card(89, 128, 99 * 1024),  # RTX 4090
    90: Card(90, 132, 227 * 1024),  # H100
    120: Card(120, 170, 99 * 1024),  # RTX 5090
}
REGISTERS_PER_BLOCK = 65536


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, int, int]
    threads: int
    cooperative: bool
    registers: int  # a thread
    stack_bytes: int  # a thread: spilled registers and local arrays
    shared_bytes: int  # a block
    ptx: str = field(repr=False)


# Called with each launch and its run-time arguments, as (Triton type, value) in the order of the PTX parameters.
Executor = Callable[[Launch, list[tuple[str, Any]]], None]


def _run_time_arguments(kind: str | tuple, value: Any) -> list[tuple[str, Any]]:
    if isinstance(kind, tuple):
        return [leaf for pair in zip(kind, value, strict=True) for leaf in _run_time_arguments(*pair)]
    return [] if kind == "constexpr" else [(kind, value)]


class StandInDriver:
    """The part of Triton's driver interface, and of its `utils`, that a launch uses."""

    def __init__(self, card: Card, execute: Executor | None) -> None:
        self.card = card
        self.execute = execute
        self.launches: list[Launch] = []
        self.utils = self

    def get_current_device(self) -> int:
        # Triton keeps compiled kernels and limits by device number, so each kind of card has its own.
        return -(self.card.shared_bytes * 1000 + self.card.capability)

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.card.capability, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self.card.shared_bytes, "multiprocessor_count": self.card.programs}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.findall(rf"Function {name}:\s+REG:(\d+) STACK:(\d+)", report)[0])
        return name, (registers, stack), registers, stack // 4, min(1024, REGISTERS_PER_BLOCK // registers)

    def unload_module(self, module: str) -> None:
        pass

    @staticmethod
    def launcher_cls(source: Any, metadata: Any) -> Callable[..., None]:
        ptx = Path(get_cache_manager(metadata.hash).get_file(f"{source.name}.ptx")).read_text()
        kinds = tuple(source.signature.values())

        def launch(x: int, y: int, z: int, stream: int, usage: tuple[int, int], *rest: Any) -> None:
            threads, cooperative = metadata.num_warps * 32, metadata.launch_cooperative_grid
            record = Launch(metadata.name, (x, y, z), threads, cooperative, *usage, metadata.shared, ptx)
            active = stand_in()
            active.launches.append(record)
            if active.execute:
                active.execute(record, _run_time_arguments(kinds, rest[len(rest) - len(kinds) :]))

        return launch


def stand_in() -> StandInDriver:
    if not isinstance(driver._active, StandInDriver):
        raise RuntimeError("GPU kernels need a CUDA device")
    return driver._active


@contextmanager
def compiling_for(
    capability: int, programs: int | None = None, execute: Executor | None = None
) -> Iterator[list[Launch]]:
    """Inside, `kernel[grid](...)` on CPU or meta tensors compiles for that card and joins the list, without running."""
    card = CARDS[capability]
    active = StandInDriver(replace(card, programs=programs or card.programs), execute)
    previous = driver._active  # `driver.active` would look for a real GPU
    driver.set_active(active)
    try:
        yield active.launches
    finally:
        driver.set_active(previous)
