"""Runs Triton and Gluon kernels on the CPU, from the PTX that a GPU would be given.

It checks arithmetic, addressing and synchronisation. Memory is sequentially consistent here, so it cannot
show a missing fence, and it says nothing about speed.
"""

import itertools
from contextlib import contextmanager

from ling.kernels.offline import compiling_for

from .launch import KernelError, execute
from .operands import Unsupported

__all__ = ["KernelError", "Unsupported", "simulated_gpu"]


@contextmanager
def simulated_gpu(capability=90, programs=4, seed=0, bounds=False, patience=0):
    """Inside, kernel launches on CPU tensors really run; yields the list of launches.

    All blocks of a cooperative launch are live at once, and of any other launch `programs` at a time.
    `seed` picks the order of warps and the delay of copies. With `bounds`, a global access outside the storage of
    the launch's tensor arguments is an error. `patience` is how many real seconds a kernel that only polls may wait
    for another process or thread to write; after that, its clock races ahead, and then it is called deadlocked.
    """
    seeds = itertools.count(seed << 20)

    def run(launch, arguments):
        execute(launch, arguments, resident=programs, seed=next(seeds), bounds=bounds, patience=patience)

    with compiling_for(capability, programs, run) as launches:
        yield launches
