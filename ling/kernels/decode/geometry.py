"""Every size and offset that the megakernel is compiled for, worked out on the host from a model's shape."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

from triton import cdiv, next_power_of_2
from triton.experimental.gluon import language as gl

MATH_WARPS = gl.constexpr(8)  # the loader warps come next
LAUNCH_WARPS = 16  # Triton launches powers of two; the spare warps leave at once
LAUNCH_REGISTERS = gl.constexpr(128)  # that each thread starts with, which takes all of a processor's
MOST_ROWS = gl.constexpr(16)
TILE_ROWS = gl.constexpr(16)  # a tile is 16 rows of a matrix: the A operand of one MMA
BLOCK_COLUMNS = gl.constexpr(64)  # a block is 64 columns of a tile; warp w multiplies blocks w, w + 8, ...
WINDOW_BLOCKS = gl.constexpr(32)  # blocks of input that are staged at once when they are used once
SLOT_BYTES = gl.constexpr(18432)  # one slot of the ring: 16 KiB of weights or cache, then scales or padding
SLOT_SCALES = gl.constexpr(16384)
# The padding spreads the 8 rows of an ldmatrix over the banks. With only 16 bytes, copies would split sectors.
PIECE_PITCH = gl.constexpr(1024 + 32)
LINE_PITCH = gl.constexpr(128 + 16)  # a line is one row's input to one block, padded likewise
SUMS_PITCH = gl.constexpr(80)  # one row's 16 partial sums of a tile, padded likewise
PAGE_TOKENS = gl.constexpr(16)
SPAN_TOKENS = gl.constexpr(64)  # positions that attention takes at once: two slots
MOST_SPLITS = gl.constexpr(32)
TAGS_PER_STEP = gl.constexpr(1024)  # one for each layer, then one for each round of sampling
FIRST_SAMPLING_TAG = gl.constexpr(256)
RECORD_CELLS = gl.constexpr(5)  # what a program tells the others in one round of sampling
CELLS_AT_ONCE = gl.constexpr(16)  # that one lane polls while staging
CHUNK = gl.constexpr(256)  # logits that a sampling warp takes at once
STAMPS = gl.constexpr(16)  # moments in a layer that a profile records
FEWEST_SLOTS = 2  # attention holds two at once

Probe = Literal["profile", "delays"] | None  # what happens between phases: time stamps, or random sleeps to find races


@dataclass(frozen=True)
class Tiling:
    """One matrix (of one layer and expert) as the kernel walks it."""

    bits: int
    floating: bool  # FP8, not integers
    scale_bytes: int  # of one block
    pitch: int  # bytes between the rows of a bf16 tile in a slot
    tiles: int
    blocks: int  # in one tile
    slot_blocks: int  # that fill one slot
    lines: int  # blocks of a tile that fall to each warp

    @staticmethod
    def of(bits: int, rows: int, columns: int, floating: bool = False, on_host: bool = False) -> "Tiling":
        if rows % TILE_ROWS.value or columns % BLOCK_COLUMNS.value:
            raise ValueError(f"The GPU kernels need matrices in multiples of 16 x 64, and one is {rows} x {columns}.")
        blocks = columns // BLOCK_COLUMNS.value
        pitch = 1024 if on_host else PIECE_PITCH.value  # a copy to an address off 128 bytes crosses PCIe in small parts
        scale_bytes = 16 if floating else 256 // bits
        return Tiling(
            bits,
            floating,
            scale_bytes,
            pitch,
            rows // TILE_ROWS.value,
            blocks,
            128 // bits,
            cdiv(blocks, MATH_WARPS.value),
        )


ABSENT = Tiling.of(16, 0, 0)


@dataclass(frozen=True)
class Shape:
    """One rank's part of a model. Each matrix has its own weight format."""

    ranks: int
    layers: int
    dense_layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    qk_norm: bool
    norm_eps: float
    score_scale: float
    embedding_scale: float
    branch_scale: float
    logit_scale: float
    experts: int
    own_experts: int
    experts_per_token: int
    expert_groups: int
    kept_groups: int
    softmax_router: bool
    router_bias: bool
    routed_scale: float
    qkv: Tiling
    output: Tiling
    dense_up: Tiling
    dense_down: Tiling
    router: Tiling
    shared_up: Tiling
    shared_down: Tiling
    experts_up: Tiling
    experts_down: Tiling
    head: Tiling
    int8_cache: bool = False
    expert_table: bool = False  # whether experts are found through a table of addresses
    entry_bytes: int = field(init=False)  # of one position of one KV head
    region: int = field(init=False)  # cells that one rank writes in another's inbox

    def __post_init__(self) -> None:
        object.__setattr__(self, "entry_bytes", 2 * self.head_dim + 16 if self.int8_cache else 4 * self.head_dim)
        object.__setattr__(self, "region", MOST_ROWS.value * (2 * self.hidden + self.head.tiles * TILE_ROWS.value))
        if self.head_dim not in (64, 128) or self.rotary_dim not in (32, 64, 128):
            raise ValueError("The GPU kernels need heads of 64 or 128 values, of which 32, 64 or 128 are rotated.")
        if self.heads > 8 * self.kv_heads:
            raise ValueError("The GPU kernels allow at most 8 query heads for each KV head.")
        if self.experts % 32 or 32 % self.expert_groups:
            raise ValueError("The GPU kernels need a multiple of 32 experts, in a number of groups that divides 32.")


@dataclass(frozen=True)
class Vocabulary:
    """How sampling divides the logits."""

    size: int  # rows of the head
    tokens: int  # ids that have a token
    tiles: int
    programs: int  # each takes a run of tiles

    @staticmethod
    def of(size: int, tokens: int, programs: int) -> "Vocabulary":
        if size < CHUNK.value:
            raise ValueError(f"The GPU kernels need a vocabulary of at least {CHUNK.value} tokens.")
        return Vocabulary(size, tokens, cdiv(size, TILE_ROWS.value), programs)


@dataclass(frozen=True)
class SharedLayout:
    """Byte offsets in a program's shared memory."""

    barriers: int  # a full and an empty mbarrier for each slot
    table: int  # the live rows
    squares: int  # [rows, warps] sums of squares of the staged input
    gates: int  # [rows] (largest score, factor) that turn a router's score into an expert's weight
    choosers: int  # [experts] bit masks of the rows that chose each
    plans: int  # two lists of chosen experts, for alternate layers
    zeros: int  # the line of a row that did not choose an expert
    residual: int  # [owned tiles, rows, 16] float32, each pair followed by the shared expert's sums for it
    sums: int  # [2, warps, rows] partial sums of a tile; in attention, [lanes] scores
    queries: int
    lines: int  # [warps, lines] staged input; private to each warp
    ring: int


@dataclass(frozen=True)
class MailLayout:
    """Offsets, in 8-byte cells, of what programs send each other. A cell holds two bf16 unless said otherwise."""

    hidden: int  # [rows, hidden] entering a layer
    qkv: int
    present: int  # [programs] empty
    partials: int  # [rows, heads, splits, head_dim] attention over one split
    weights: int  # [rows, heads, splits] float32: log2 of that split's softmax denominator
    attended: int
    middle: int  # [rows, hidden] after attention
    scores: int  # [rows, experts] float32
    dense: int  # [rows, width] activations of the dense or shared MLP
    activations: int  # [rows * experts_per_token, width] in the order of the plan
    stamps: int
    end: int


@dataclass(frozen=True)
class Geometry:
    """One compiled variant of the megakernel."""

    shape: Shape
    vocabulary: Vocabulary
    rows: int  # most that it serves
    programs: int
    bulk_copy: bool  # whether the card has the copy engine
    verifies: bool  # whether neighbouring rows may be positions of one sequence
    probe: Probe
    splits: int  # most that one row's context is cut into
    pairs_at_once: int  # (row, expert) activations staged in one go
    pair_lines: int  # staged ones that are kept
    pairs_in_slot: int  # most that the experts in one slot may have between them
    warp_lines: int
    plan_bytes: int
    slots: int
    loaders: int  # warps; each issues its share of a slot's pieces
    math_registers: int  # of a thread; from Hopper on, the other warps can give up some of theirs
    slots_in_flight: int  # deeper queues add no bandwidth, and slow the hand-overs down
    shared: SharedLayout
    shared_bytes: int
    mail: MailLayout


def _offsets(sizes: list[int], alignment: int) -> list[int]:
    return list(accumulate((cdiv(size, alignment) * alignment for size in sizes), initial=0))


def _mail_layout(shape: Shape, rows: int, programs: int) -> MailLayout:
    block = BLOCK_COLUMNS.value // 2
    splits = rows * shape.heads * MOST_SPLITS.value
    sizes = [
        rows * shape.hidden // 2,
        rows * shape.qkv.tiles * TILE_ROWS.value // 2,
        programs,
        splits * shape.head_dim // 2,
        splits,
        rows * shape.output.blocks * block,
        rows * shape.hidden // 2,
        rows * shape.experts,
        rows * max(shape.dense_down.blocks, shape.shared_down.blocks) * block,
        rows * shape.experts_per_token * shape.experts_down.blocks * block,
        programs * (shape.layers + 1) * STAMPS.value,
    ]
    return MailLayout(*_offsets(sizes, 32))


def plan_geometry(
    shape: Shape,
    vocabulary: Vocabulary,
    rows: int,
    capability: int,
    shared_limit: int,
    probe: Probe = None,
    verifies: bool = False,
) -> Geometry | None:
    """The variant for up to `rows` rows, or None if the card has too little shared memory for so many."""
    programs, warps = vocabulary.programs, MATH_WARPS.value
    pairs, lines_per_pair = rows * shape.experts_per_token, max(1, shape.experts_down.lines)
    row_lines = rows * max(shape.qkv.lines, WINDOW_BLOCKS.value // warps)
    pairs_at_once = next_power_of_2(min(cdiv(CELLS_AT_ONCE.value, lines_per_pair), pairs))  # so it divides the lines
    pair_lines = next_power_of_2(max(rows + pairs_at_once - 1, row_lines // lines_per_pair // 2 + 1))
    warp_lines = max(row_lines, pair_lines * lines_per_pair)
    plan_bytes = 8 + 8 * min(shape.experts, pairs)
    sizes = [
        16 * 16,
        16 + 16 * rows,
        rows * warps * 4,
        rows * 8,
        shape.experts * 4,
        2 * plan_bytes,
        LINE_PITCH.value,
        cdiv(shape.output.tiles, programs) * rows * TILE_ROWS.value * 8,
        max(2 * warps * rows, 64 if shape.int8_cache else 32) * SUMS_PITCH.value,
        shape.heads // shape.kv_heads * (2 * shape.head_dim + 16),
        warps * warp_lines * LINE_PITCH.value,
    ]
    *offsets, end = _offsets(sizes, 16)
    shared = SharedLayout(*offsets, cdiv(end, 128) * 128)  # type: ignore[call-arg]
    slots = (shared_limit - shared.ring) // SLOT_BYTES.value
    if slots < FEWEST_SLOTS:
        return None
    return Geometry(
        shape=shape,
        vocabulary=vocabulary,
        rows=rows,
        programs=programs,
        bulk_copy=capability >= 90,
        verifies=verifies,
        probe=probe,
        splits=max(1, min(MOST_SPLITS.value, programs // shape.kv_heads)),
        pairs_at_once=pairs_at_once,
        pair_lines=pair_lines,
        pairs_in_slot=pairs if pairs <= pair_lines else pair_lines - pairs_at_once + 1,
        warp_lines=warp_lines,
        plan_bytes=plan_bytes,
        slots=slots,
        loaders=(1 if rows == 1 else 2) if capability >= 90 else 4,
        math_registers=168 if capability >= 90 else LAUNCH_REGISTERS.value,
        slots_in_flight=2 if shape.qkv.bits < 16 and rows == 1 else 3,
        shared=shared,
        shared_bytes=shared.ring + slots * SLOT_BYTES.value,
        mail=_mail_layout(shape, rows, programs),
    )
