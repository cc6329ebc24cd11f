"""Chooses tile shapes. The tables were measured on an H100, and are shrunk to fit other matrices and cards."""

import math
from dataclasses import replace
from functools import cache

from ling.kernels.card import Card
from ling.kernels.prompt.attention_work import AttentionTile
from ling.kernels.prompt.gemm import GemmTile

Table = list[tuple[float, GemmTile]]  # the first row whose limit is not exceeded applies
_ANY = math.inf

# By whether the weights are quantised, and whether it is an MLP's first product. Limits are tokens an expert.
_EXPERTS: dict[tuple[bool, bool], Table] = {
    (True, True): [
        (4, GemmTile(64, 8, 256, 3, 4, False, kept=True)),
        (8, GemmTile(64, 16, 128, 4, 4, True, kept=True)),
        (20, GemmTile(128, 32, 128, 4, 4, True)),
        (48, GemmTile(128, 64, 128, 3, 4, True, halvings=1)),
        (_ANY, GemmTile(128, 128, 64, 4, 8, True, staged=True, registers=128, halvings=2)),
    ],
    (True, False): [
        (4, GemmTile(64, 8, 256, 3, 4, False, span=2, kept=True)),
        (8, GemmTile(64, 16, 128, 4, 4, True, span=2, kept=True)),
        (20, GemmTile(64, 32, 128, 3, 4, True, span=4)),
        (48, GemmTile(128, 64, 64, 4, 4, True, span=2, halvings=1)),
        (_ANY, GemmTile(128, 128, 64, 4, 8, True, span=2, registers=128, halvings=2)),
    ],
    (False, True): [
        (8, GemmTile(64, 16, 128, 4, 4, False, kept=True)),
        (20, GemmTile(64, 64, 128, 3, 4, True, halvings=1)),
        (128, GemmTile(128, 128, 64, 3, 8, True, staged=True, registers=128, halvings=1)),
        (_ANY, GemmTile(256, 128, 64, 4, 8, True, staged=True, halvings=1)),
    ],
    (False, False): [
        (8, GemmTile(64, 16, 128, 4, 4, False, span=4, kept=True)),
        (48, GemmTile(128, 64, 64, 3, 4, True, halvings=1)),
        (_ANY, GemmTile(128, 128, 64, 3, 4, True, staged=True, halvings=1)),
    ],
}

# Limits are tokens.
_DENSE: dict[bool, Table] = {
    True: [
        (32, GemmTile(64, 32, 128, 5, 4, True, splits=4, kept=True)),
        (64, GemmTile(64, 32, 256, 4, 4, True, splits=2, kept=True)),
        (256, GemmTile(64, 64, 128, 5, 4, True, splits=2, kept=True)),
        (768, GemmTile(128, 64, 64, 4, 4, True, staged=True)),
        (_ANY, GemmTile(128, 128, 64, 3, 4, True, staged=True)),
    ],
    False: [
        (64, GemmTile(64, 32, 128, 3, 4, True, splits=4, kept=True)),
        (256, GemmTile(64, 64, 128, 3, 4, True, splits=2, kept=True)),
        (_ANY, GemmTile(128, 128, 64, 3, 8, True, staged=True, registers=128)),
    ],
}
_ROUTER: Table = [
    (256, GemmTile(64, 16, 128, 4, 4, True, splits=4, kept=True)),
    (2048, GemmTile(64, 64, 128, 3, 4, True, splits=2)),
    (_ANY, GemmTile(128, 128, 64, 4, 4, True)),
]
_HEAD: Table = [
    (16, GemmTile(128, 16, 128, 3, 4, True)),
    (32, GemmTile(128, 32, 128, 3, 4, True)),
    (64, GemmTile(128, 64, 128, 3, 8, True)),
    (_ANY, GemmTile(128, 128, 64, 3, 4, True)),
]
CUBLAS_TOKENS = 256  # above this, cuBLAS multiplies unquantised dense matrices


def _fit(card: Card, table: Table, size: float, outputs: int, inputs: int, bits: int, widest: int = 64) -> GemmTile:
    """Without wgmma, a tile has at most `widest` tokens, and 64 sums for each thread."""
    tile = next(tile for limit, tile in table if size <= limit)
    if card.capability != 90:
        warps, tokens = min(tile.warps, 4), min(tile.tokens, widest)
        tile = replace(tile, wgmma=False, warps=warps, tokens=tokens, registers=None, staged=False)
        tile = replace(tile, outputs=min(tile.outputs, 64 * 32 * warps // max(tokens, 64)))
    depth = math.gcd(tile.depth, inputs)
    stage_bytes = depth * (tile.outputs * min(bits + 0.5, 16) / 8 + tile.tokens * 2)
    span, splits = math.gcd(tile.span, math.ceil(outputs / tile.outputs)), math.gcd(tile.splits, inputs // depth)
    steps = span * inputs // depth // splits
    stages = min(tile.stages, steps + 1, int((card.shared_bytes - 16 * 1024) // stage_bytes))
    return replace(tile, depth=depth, stages=stages, span=span, splits=splits)


@cache
def expert_tile(card: Card, tokens_each: float, outputs: int, inputs: int, bits: int, first: bool) -> GemmTile:
    return _fit(card, _EXPERTS[bits < 16, first], tokens_each, outputs, inputs, bits)


@cache
def distant_expert_tile(card: Card, tokens_each: float, outputs: int, inputs: int, bits: int, first: bool) -> GemmTile:
    """For experts that may be in host memory. Each tile of tokens reads the weights again, so tiles are wider.

    They keep to the usual tile's instruction, so that sums are rounded alike.
    """
    usual = expert_tile(card, tokens_each, outputs, inputs, bits, first)
    wide = _fit(card, _EXPERTS[bits < 16, first], 4 * tokens_each, outputs, inputs, bits, widest=128)
    return wide if wide.wgmma == usual.wgmma else usual


@cache
def dense_tile(card: Card, tokens: int, outputs: int, inputs: int, bits: int) -> GemmTile:
    return _fit(card, _DENSE[bits < 16], tokens, outputs, inputs, bits)


@cache
def router_tile(card: Card, tokens: int, outputs: int, inputs: int) -> GemmTile:
    return _fit(card, _ROUTER, tokens, outputs, inputs, 16)


def head_tile(card: Card, tokens: int, outputs: int, inputs: int, bits: int) -> GemmTile:
    return _fit(card, _HEAD, tokens, outputs, inputs, bits)


HEAD_TOKENS = (1, *(int(limit) + 1 for limit, _ in _HEAD[:-1]))  # a count for each of the head's tiles


def attention_tile(card: Card, decoding: bool) -> AttentionTile:
    if card.capability == 90:
        return AttentionTile(64, 64, 2 if decoding else 3, 4, True, programs=2, decoding=decoding)
    if decoding:
        return AttentionTile(16, 32, 2, 4, False, programs=2, decoding=True)
    return AttentionTile(64, 32, 2, 4, False, programs=2)
