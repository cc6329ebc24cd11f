"""One face for Hopper's asynchronous wgmma and every other card's mma.sync.

Both keep a warp's accumulator and left operand as fragments of 16 rows, so only these functions differ.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper

# Triton renamed this after 3.6.
copy_async = getattr(ampere.async_copy, "async_load", None) or ampere.async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def accumulator_layout(rows, columns, warps, wgmma):
    """Warps take 16 rows each, and share out the columns only when the rows run out."""
    if wgmma:
        return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])
    down = min(warps, rows // 16)
    return gl.NVMMADistributedLayout([2, 0], [down, warps // down], [16, 8])


@gluon.constexpr_function
def operand_layout():
    """Of a bfloat16 matrix in shared memory whose rows are a multiple of 64 long."""
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


@gluon.constexpr_function
def row_layout(columns, warps, vector=8):
    """For moving a row-major matrix, `vector` elements a thread."""
    across = min(32, columns // vector)
    return gl.BlockedLayout([1, vector], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def multiply(left, right, total, layout: gl.constexpr, WGMMA: gl.constexpr, ADD: gl.constexpr = True):
    """Start total + left @ right. `right` is in shared memory, and so may `left` be with wgmma.

    Without ADD, `total` must be zero. The result can go to another `multiply`, but must be `finished` to be read.
    """
    if WGMMA:
        return hopper.warpgroup_mma(left, right, total, use_acc=ADD, is_async=True)
    else:
        return ampere.mma_v2(left, right.load(gl.DotOperandLayout(1, layout, 2)), total)


@gluon.jit
def publish_stores(WGMMA: gl.constexpr):
    """Let every warp's `multiply` see what the threads have stored in shared memory."""
    if WGMMA:
        hopper.fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def unfinished(total, WGMMA: gl.constexpr):
    """`total` with the type that `multiply` returns, to be carried round a loop."""
    if WGMMA:
        return hopper.warpgroup_mma_init(total)
    else:
        return total


@gluon.jit
def finished(total, WGMMA: gl.constexpr, LATER: gl.constexpr = 0):
    """Wait for all of this warp's multiplications but the `LATER` newest."""
    if WGMMA:
        return hopper.warpgroup_mma_wait(LATER, deps=[total])
    else:
        return total
