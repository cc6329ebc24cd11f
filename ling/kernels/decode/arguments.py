"""What the host passes to the megakernel and the sampler."""

import hashlib
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# A launch is described by one buffer of words: a header, its rows, room for results, then the block tables.
HEADER = np.dtype(
    [
        ("tag", np.int32),  # of the first step's first layer
        ("rows", np.int32),
        ("steps", np.int32),
        ("results", np.int32),  # where they start, in words
        ("tables", np.int32),
        ("table_width", np.int32),
        ("masked", np.int32),
        ("expert_reads", np.int32),  # written by the kernel: distinct experts of the last step, summed over layers
    ]
)
ROW = np.dtype(
    [
        ("token", np.int32),  # negative for the slot's last token
        ("position", np.int32),  # of that token
        ("slot", np.int32),
        ("budget", np.int32),
        ("drafts_deep", np.int32),  # when verifying: how many rows before this one belong to its sequence
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("top_k", np.int32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("seed_low", np.uint32),
        ("seed_high", np.uint32),
        ("earliest_stop", np.int32),
        ("plain", np.int32),
    ]
)
RESULT = np.dtype([("token", np.int32), ("logprob", np.float32), ("log_total", np.float32)])  # [rows, steps] of these
HEADER_WORDS = gl.constexpr(HEADER.itemsize // 4)
ROW_WORDS = gl.constexpr(ROW.itemsize // 4)
RESULT_WORDS = gl.constexpr(RESULT.itemsize // 4)
_WORDS = gl.constexpr({name: kind.names.index(name) for kind in (HEADER, ROW) for name in kind.names or ()})  # type: ignore[union-attr]

# The 64-bit table that tells a rank of its peers. From OUTBOXES on: its region in each rank's inbox.
RANK, FIRST_EXPERT, INBOX, OUTBOXES = map(gl.constexpr, range(4))

Pointer = Any  # a tensor on the host, its address in a kernel


class Constants:
    """A frozen dataclass as a kernel sees it: every field, at any depth, is a compile-time constant."""

    def __init__(self, fields: Any) -> None:
        self._name = hashlib.sha256(repr(fields).encode()).hexdigest()[:24]
        for name, value in vars(fields).items():
            setattr(self, name, gl.constexpr(Constants(value) if is_dataclass(value) else value))

    def __repr__(self) -> str:
        return self._name  # Triton names and caches a variant by this


class Packed(NamedTuple):
    data: Pointer
    scales: Pointer


class Model(NamedTuple):
    """Weights, stacked over layers. What a model lacks is never read, and may be any tensor."""

    embedding: Pointer
    attention_norm: Pointer
    qkv: Packed
    qk_norm: Pointer
    rope: Pointer
    output: Packed
    mlp_norm: Pointer
    dense_up: Packed
    dense_down: Packed
    router: Packed
    router_bias: Pointer
    shared_up: Packed
    shared_down: Packed
    experts_up: Packed
    experts_down: Packed
    final_norm: Pointer
    head: Packed
    expert_addresses: Pointer  # [MoE layers, own experts, (up, down), (data, scales)]
    expert_uses: Pointer  # [MoE layers, own experts] steps that read each


class Sampler(NamedTuple):
    last_token: Pointer  # [slots]
    stopped: Pointer  # [slots]
    marks: Pointer  # [slots, vocabulary]: in the prompt (bit 0), stops (bit 1), times generated (the rest)
    bias: Pointer  # [slots, vocabulary]
    masks: Pointer  # [rows, vocabulary / 32] tokens allowed in a masked launch's first step
    scratch: Pointer  # [rows, 2, padded vocabulary]: adjusted logits, and their noise
    records: Pointer  # [rows, 2, RECORD_CELLS, programs] cells


@gluon.constexpr_function
def _word(name: str) -> int:
    return _WORDS.value[name]


@gluon.jit
def header_field(launch: gl.tensor, NAME: gl.constexpr) -> gl.tensor:
    return launch + _word(NAME)


@gluon.jit
def header(launch: gl.tensor, NAME: gl.constexpr) -> gl.tensor:
    return gl.load(header_field(launch, NAME))


@gluon.jit
def row_int(launch: gl.tensor, row: gl.tensor, NAME: gl.constexpr) -> gl.tensor:
    return gl.load(launch + HEADER_WORDS + row * ROW_WORDS + _word(NAME))


@gluon.jit
def row_float(launch: gl.tensor, row: gl.tensor, NAME: gl.constexpr) -> gl.tensor:
    return row_int(launch, row, NAME).to(gl.float32, bitcast=True)
