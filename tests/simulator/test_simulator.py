import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.card import card
from ling.kernels.offline import CARDS, compiling_for
from tests.simulator import KernelError, Unsupported, simulated_gpu


@triton.jit
def matmul(a, b, out, depth, a_strides, b_strides, N: tl.constexpr, SCALED: tl.constexpr):
    rows, columns, ks = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, N), tl.arange(0, 64)
    total = tl.zeros((64, N), tl.float32)
    for start in range(0, depth, 64):
        k = start + ks
        left = tl.load(a + rows[:, None] * a_strides[0] + k[None, :] * a_strides[1], k[None, :] < depth, 0)
        right = tl.load(b + k[:, None] * b_strides[0] + columns[None, :] * b_strides[1], k[:, None] < depth, 0)
        total = tl.dot(left + left if SCALED else left, right, total)
    tl.store(out + rows[:, None] * N + columns[None, :], total)


@triton.jit
def softmax(x, out, width, scale):
    at = tl.arange(0, 1024)
    row = tl.load(x + tl.program_id(0) * width + at, at < width, -float("inf")).to(tl.float32) * scale
    weights = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * width + at, weights / tl.sum(weights), at < width)


@triton.jit
def relay(turn, order, first):
    """Blocks take turns from the last to the first."""
    mine = first + tl.num_programs(0) - 1 - tl.program_id(0)
    while tl.load(turn, volatile=True) < mine:
        pass
    tl.store(order + tl.load(turn, volatile=True) * 0 + mine, tl.program_id(0))
    tl.atomic_add(turn, 1)


@gluon.jit
def assembly(x, out, TEXT: gl.constexpr):
    """Runs TEXT in 128 threads: $0 is the result, $1 the thread's number, $2 the address of x."""
    at = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + at, gl.inline_asm_elementwise(TEXT, "=r,r,l", [at, x], gl.int32, False, 1))


def run(text, seed=0, **options):
    out = torch.zeros(128, dtype=torch.int32)
    declarations = ".shared .align 16 .b8 s[1024]; .reg .b32 a, b, m; .reg .b64 w, t; .reg .pred p; mov.u32 m, s;"
    with simulated_gpu(seed=seed, **options):
        assembly[(1,)](torch.arange(128, dtype=torch.int32) * 3, out, f"{{ {declarations}\n{text} }}")
    return out.tolist()


@pytest.mark.parametrize(
    ("capability", "columns", "a_turned", "b_turned", "scaled"),
    [(80, 64, False, False, False), (90, 128, False, False, False), (90, 32, True, True, False), (90, 16, 0, 0, True)],
)
def test_matmul(capability, columns, a_turned, b_turned, scaled):
    torch.manual_seed(0)
    a, b, out = torch.randn(128, 208).bfloat16(), torch.randn(208, columns).bfloat16(), torch.empty(128, columns)
    a, b = a.T.contiguous().T if a_turned else a, b.T.contiguous().T if b_turned else b
    with simulated_gpu(capability, bounds=True) as launches:
        matmul[(2,)](a, b, out, 208, a.stride(), b.stride(), columns, scaled)
    assert ("wgmma" in launches[0].ptx) == (capability == 90)
    torch.testing.assert_close(out, a.float() @ b.float() * (1 + scaled), atol=1e-4, rtol=1e-4)


def test_softmax():
    x = torch.randn(7, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    out = torch.empty_like(x)
    with simulated_gpu(bounds=True):
        softmax[(7,)](x, out, 1000, 0.5)
    torch.testing.assert_close(out, (x.float() * 0.5).softmax(-1).bfloat16())


def test_blocks_wait_for_each_other_and_a_wait_without_end_is_reported():
    turn, order = torch.zeros(1, dtype=torch.int32), torch.zeros(16, dtype=torch.int32)
    with simulated_gpu():
        relay[(6,)](turn, order, 0, launch_cooperative_grid=True)
        assert order[:6].tolist() == [5, 4, 3, 2, 1, 0]
        with pytest.raises(KernelError, match=r"deadlock in block 0, thread 0, .*ld.volatile.*test_simulator.py:\d+"):
            relay[(2,)](turn, order, 8, launch_cooperative_grid=True)


def test_a_missing_barrier_shows():
    text = """mad.lo.u32 a, $1, 4, m; st.shared.u32 [a], $1; {}
        xor.b32 b, $1, 127; mad.lo.u32 a, b, 4, m; ld.shared.u32 $0, [a];"""
    assert run(text.format("bar.sync 1, 128;")) == list(range(127, -1, -1))
    assert -1 in run(text.format(""))


@pytest.mark.parametrize("seed", range(3))
def test_a_bulk_copy_has_landed_once_its_mbarrier_says_so(seed):
    text = """setp.eq.u32 p, $1, 0; @p mbarrier.init.shared::cta.b64 [m+512], 1; bar.sync 0;
        @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [m+512], 512;
        @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [m], [$2], 512, [m+512];
        mad.lo.u32 a, $1, 4, m; ld.shared.u32 b, [a];
        { .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [m+512], 0; @!p bra WAIT; }
        ld.shared.u32 $0, [a]; @p mov.u32 $0, b;"""
    assert run(text, seed) == [-1, *range(3, 384, 3)]


def test_async_copies_arrive_on_an_mbarrier():
    text = """setp.eq.u32 p, $1, 0; @p mbarrier.init.shared.b64 [m+512], 128; bar.sync 0;
        mad.lo.u32 a, $1, 4, m; mad.wide.u32 w, $1, 4, $2; selp.u32 b, 0, 4, p;
        cp.async.ca.shared.global [a], [w], 4, b; cp.async.mbarrier.arrive.noinc.shared.b64 [m+512];
        WAIT: mbarrier.test_wait.parity.shared.b64 p, [m+512], 0; @!p bra WAIT;
        xor.b32 a, a, 508; ld.shared.u32 $0, [a];"""
    assert run(text) == list(range(381, -1, -3))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shfl.sync.up.b32 $0|p, $1, 3, 0, -1;", lambda t: t - 3 if t % 32 >= 3 else t),
        ("shfl.sync.idx.b32 $0, $1, 2, 0x181f, -1;", lambda t: t // 8 * 8 + 2),
        ("sub.s32 a, 40, $1; redux.sync.min.s32 $0, a, -1;", lambda t: 40 - (t | 31)),
        ("setp.lt.u32 p, $1, 35; vote.sync.ballot.b32 $0, p, -1;", lambda t: [-1, 7, 0, 0][t // 32]),
        ("elect.sync _|p, -1; selp.u32 $0, 1, 0, p;", lambda t: t % 32 == 0),
        ("setp.ge.u32 p, $1, 96; @p exit; setp.lt.u32 p, $1, 35; bar.red.popc.u32 $0, 0, p;", lambda t: 35 * (t < 96)),
        ("bfe.s32 $0, $1, 2, 3;", lambda t: (t >> 2 & 3) - (t >> 2 & 4)),
        ("prmt.b32 $0, $1, 0x8000, 0x40d0;", lambda t: t | 0xFF00 | t << 16),
        ("lop3.b32 $0, $1, 15, 256, 0xea;", lambda t: t & 15 | 256),
        ("cvt.rn.bf16x2.f32 a, 0f40000000, 0f3F808000; fma.rn.bf16x2 $0, a, a, a;", lambda t: 0x40C04000),
    ],
)
def test_instruction(text, expected):
    assert run(text) == [expected(thread) for thread in range(128)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("setp.eq.u32 p, $1, 77; @p trap;", "trap in block 0, thread 77"),
        ("ld.shared.u32 $0, [m+2];", "not aligned"),
        ("ld.shared.u32 $0, [m+4096];", "out of range"),
        ("mov.u64 w, 64; ld.global.u32 $0, [w];", "bad global address 0x40 .*ld.global"),
        ("setp.lt.u32 p, $1, 32; @p bar.sync 1, 64;", "deadlock"),
        (
            """mov.u64 t, %globaltimer; add.u64 t, t, 60000000000;
            SPIN: nanosleep.u32 20; mov.u64 w, %globaltimer; setp.lt.u64 p, w, t; @p bra SPIN; trap;""",
            "trap in",
        ),
    ],
)
def test_faults_are_reported(text, message):
    with pytest.raises(KernelError, match=message):
        run("mov.u32 $0, 0;" + text)


def test_a_read_past_an_argument_is_reported():
    with pytest.raises(KernelError, match="outside every argument"):
        run("ld.global.u32 $0, [$2+512];", bounds=True)


def test_an_unknown_opcode_is_named():
    with pytest.raises(Unsupported, match=r"unknown opcode: PTX line \d+ `sad.u32"):
        run("sad.u32 $0, $1, $1, $1;")


@pytest.mark.parametrize("capability", CARDS)
def test_compiling_records_what_a_kernel_uses(capability):
    x = torch.empty(7, 1000, device="meta")
    with compiling_for(capability) as launches:
        assert card("cpu") == CARDS[capability]
        softmax[(7,)](x, x, 1000, 0.5)
    (launch,) = launches
    assert f".target sm_{capability}" in launch.ptx
    assert (launch.grid, launch.threads, launch.stack_bytes) == ((7, 1, 1), 128, 0)
    assert launch.registers > 8 and launch.shared_bytes > 0
    with pytest.raises(RuntimeError, match="need a CUDA device"):
        card("cpu")
