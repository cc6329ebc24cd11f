"""Builds a translated kernel with gcc and runs it on CPU tensors."""

import ctypes
import functools
import hashlib
import math
import os
import struct
import subprocess
import tempfile
from pathlib import Path

from triton import knobs

from .translate import Translation, describe

HERE = Path(__file__).parent
GCC = ["gcc", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-w", "-pipe", f"-I{HERE}"]
RUNTIME_FLAGS = ["-O3", "-fcf-protection=none", "-ftls-model=initial-exec", "-Wl,-Bsymbolic"]
SCALARS = {"fp32": "f", "fp64": "d", "fp16": "e"}


class KernelError(RuntimeError):
    """The kernel did something that faults or hangs on a GPU."""


class Request(ctypes.Structure):  # `Launch` in state.h
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "parameters", "ranges")),
        *((name, ctypes.c_uint64) for name in ("range_count", "x", "y", "z", "threads", "shared_bytes", "stack_bytes")),
        *((name, ctypes.c_uint64) for name in ("resident", "seed", "patience", "line", "block", "thread")),
        ("error", ctypes.c_char * 1024),
    )


@functools.cache
def cache_folder():
    """Beside Triton's own cache, and new whenever the simulator changes."""
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")) if not path.name.startswith("test_"))
    folder = Path(knobs.cache.dir) / f"simulator-{hashlib.sha256(sources).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def build(library, arguments, source=""):
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        command = [*GCC, *arguments, "-lm", "-o", f"{scratch}/built"]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        if result.returncode:
            raise RuntimeError(f"gcc failed:\n{result.stderr[:3000]}")
        os.replace(f"{scratch}/built", library)


@functools.cache
def runtime():
    library = cache_folder() / "runtime.so"
    if not library.exists():
        build(library, [*RUNTIME_FLAGS, *HERE.glob("*.c")])
    return ctypes.CDLL(str(library))


@functools.cache
def compiled(ptx):
    """The kernel's library, with its stack bytes, static shared bytes and number of parameters."""
    library = cache_folder() / f"{hashlib.sha256(ptx.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        kernel = Translation(ptx)
        sizes = f"{kernel.stack_bytes}, {kernel.static_shared_bytes}, {kernel.parameter_count}"
        source = f"{kernel.source}\nu64 sizes[] = {{{sizes}}};"
        build(library, ["-O0", "-xc", "-", "-xnone", runtime()._name], source)
    loaded = ctypes.CDLL(str(library))
    return loaded, *(ctypes.c_uint64 * 3).in_dll(loaded, "sizes")


def as_word(kind, value):
    if hasattr(value, "data_ptr"):
        return value.data_ptr()
    if kind in SCALARS:
        return int.from_bytes(struct.pack(SCALARS[kind], value), "little")
    return int(value or 0) % 2**64


def execute(launch, arguments, *, resident, seed, bounds, patience):
    library, stack_bytes, static_shared_bytes, parameter_count = compiled(launch.ptx)
    words = (ctypes.c_uint64 * parameter_count)(*(as_word(*pair) for pair in arguments))  # Triton's scratch stays null
    parameters = (ctypes.c_uint64 * parameter_count)(*(ctypes.addressof(words) + 8 * n for n in range(parameter_count)))
    tensors = [getattr(value, "base", value) for _, value in arguments if bounds and hasattr(value, "data_ptr")]
    storages = [tensor.untyped_storage() for tensor in tensors]
    edges = [edge for storage in storages for edge in (storage.data_ptr(), storage.data_ptr() + storage.nbytes())]
    ranges = (ctypes.c_uint64 * len(edges))(*edges)
    request = Request(
        ctypes.cast(library.kernel, ctypes.c_void_p),
        ctypes.addressof(parameters),
        ctypes.addressof(ranges),
        len(storages),
        *launch.grid,
        launch.threads,
        launch.shared_bytes + static_shared_bytes,
        stack_bytes + -stack_bytes % 4096 + 64,  # an odd number of cache lines, so that stacks do not share sets
        math.prod(launch.grid) if launch.cooperative else min(resident, math.prod(launch.grid)),
        seed,
        patience,
    )
    runtime().run(ctypes.byref(request))
    if request.error:
        place = f"block {request.block}, thread {request.thread}, {describe(launch.ptx, request.line)}"
        first, *others = request.error.decode().split("\n")
        for other in others:
            words_before, _, line = other.rpartition("PTX line ")
            place += f"\n{words_before}{describe(launch.ptx, int(line))}"
        raise KernelError(f"{launch.name}: {first.rstrip(':')} in {place}")
