"""Chooses each token's experts and lists each expert's tokens, in one launch.

A token takes its place in a list by an integer atomic, so the order varies from run to run. No result
does: a token's products do not depend on its neighbours in a tile, and are stored by token and choice.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.card import Card
from ling.kernels.prompt.launch import await_inputs, launch

TAKEN = gl.constexpr(-(2**31))  # the keys below every score's
DROPPED = gl.constexpr(-(2**31) + 1)


@dataclass(frozen=True)
class Rule:
    experts: int
    chosen: int
    groups: int
    kept_groups: int
    sigmoid: bool  # or softmax
    scale: float
    held: int  # experts on this rank
    shared: bool  # whether every token also goes to one more expert, listed last


class Routes(NamedTuple):
    weights: Tensor  # [tokens, choices] float32; zero for padding and for another rank's experts
    counts: Tensor  # [held + 1] int32
    members: Tensor  # [held + 1, tokens] int32: token * choices + choice


@gluon.jit
def _ordered(score):
    """An int32 that sorts like the float, because a warp finds the largest integer in one instruction."""
    bits = score.to(gl.int32, bitcast=True)
    return gl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), DROPPED + 1)


@gluon.jit
def _first_best(keys, index):
    """The least `index` among the largest of `keys`."""
    return gl.min(gl.where(keys == gl.max(keys), index, 2**30))


@gluon.jit
def _in_best_groups(rank, group, KEPT: gl.constexpr):
    """Which rows of `rank` are kept. A group scores the sum of its two best."""
    best = gl.max(rank, 1)[:, None]
    tied = gl.sum((rank == best).to(gl.int32), 1)[:, None] > 1
    second = gl.max(gl.where(rank == best, -float("inf"), rank), 1)[:, None]
    keys, _ = gl.broadcast(_ordered(best + gl.where(tied, best, second)), rank)
    for _index in gl.static_range(KEPT):
        keys = gl.where(group == _first_best(keys, group), TAKEN, keys)
    return keys == TAKEN


@gluon.constexpr_function
def _group_layout(groups, width):
    down = min(groups, 32)
    return gl.BlockedLayout([1, width * down // 32], [down, 32 // down], [1, 1], [1, 0])


@gluon.jit(do_not_specialize=["first_held"], do_not_specialize_on_alignment=["bias", "counts"])
def route_tokens(
    logits, bias, seats, weights, counts, members, first_held,
    rule: gl.constexpr, PARTS: gl.constexpr, CHAINED: gl.constexpr,
):  # fmt: skip
    """One warp routes one token."""
    GROUP: gl.constexpr = rule.experts // rule.groups
    CHOSEN: gl.constexpr = rule.chosen
    CHOICES: gl.constexpr = CHOSEN + rule.shared
    DOWN: gl.constexpr = triton.next_power_of_2(rule.groups)
    # Padded to fill the warp: Triton 3.6 reduces wrongly when some lanes hold copies.
    ACROSS: gl.constexpr = max(triton.next_power_of_2(GROUP), 32 // DOWN)
    layout: gl.constexpr = _group_layout(DOWN, ACROSS)
    token = gl.program_id(0)
    group = gl.arange(0, DOWN, gl.SliceLayout(1, layout))[:, None]
    within = gl.arange(0, ACROSS, gl.SliceLayout(0, layout))[None, :]
    expert = group * GROUP + within
    real = (group < rule.groups) & (within < GROUP)
    offset = 0.0 if bias is None else gl.load(bias + expert, real, 0.0)
    seated, seat = gl.load(seats), gl.load(seats + 1 + token)
    await_inputs(CHAINED)
    score = gl.full(expert.shape, 0.0, gl.float32, layout)
    for part in gl.static_range(PARTS):
        score += gl.load(logits + (token * PARTS + part) * rule.experts + expert, real, 0.0)
    if rule.sigmoid:
        score = 1.0 / (1.0 + gl.exp(-score))
    else:
        score = gl.exp(score - gl.max(gl.where(real, score, -float("inf"))))
        score /= gl.sum(gl.where(real, score, 0.0))

    rank = gl.where(real, score + offset, -float("inf"))
    keys = _ordered(rank)
    if rule.kept_groups < rule.groups:
        keys = gl.where(_in_best_groups(rank, group, rule.kept_groups), keys, DROPPED)
    keys = gl.where(real, keys, TAKEN)
    choice = gl.arange(0, max(32, triton.next_power_of_2(CHOICES)), gl.BlockedLayout([1], [32], [1], [0]))
    picks = gl.full_like(choice, -1)
    picked_bits = gl.zeros_like(choice)
    for index in gl.static_range(CHOSEN):
        pick = _first_best(keys, expert)
        bits = gl.max(gl.where(real & (expert == pick), score.to(gl.int32, bitcast=True), 0))
        picks = gl.where(choice == index, pick - first_held, picks)
        picked_bits = gl.where(choice == index, bits, picked_bits)
        keys = gl.where(expert == pick, TAKEN, keys)

    listed = (picks >= 0) & (picks < rule.held) & (seat >= 0)
    place = gl.atomic_add(counts + picks, gl.full_like(picks, 1), listed, sem="relaxed")
    picked = picked_bits.to(gl.float32, bitcast=True)
    weight = rule.scale * picked
    if CHOSEN > 1 or not rule.sigmoid:
        weight /= gl.sum(picked) + 1e-20
    if rule.shared:
        is_shared = choice == CHOSEN
        picks = gl.where(is_shared, rule.held, picks)
        place = gl.where(is_shared, seat, place)
        weight = gl.where(is_shared, 1.0, weight)
        listed |= is_shared & (seat >= 0)
        gl.store(counts + rule.held, seated, token == 0)
    gl.store(members + picks * gl.num_programs(0) + place, token * CHOICES + choice, listed)
    gl.store(weights + token * CHOICES + choice, gl.where(listed, weight, 0.0), choice < CHOICES)


def route(
    card: Card, rule: Rule, logits: Tensor, bias: Tensor | None, first_held: int, seats: Tensor, counts: Tensor
) -> Routes:
    """Route the rows of `logits` [tokens, parts, experts]. `counts` must hold zeros.

    `seats` holds the number of tokens to route, and then each token's place among those, or -1.
    """
    tokens, parts, _ = logits.shape
    weights = torch.empty(tokens, rule.chosen + rule.shared, dtype=torch.float32, device=logits.device)
    members = torch.empty(rule.held + 1, tokens, dtype=torch.int32, device=logits.device)
    tensors = (logits, bias, seats, weights, counts, members)
    launch(card, route_tokens, (tokens,), *tensors, first_held, rule, parts, num_warps=1)
    return Routes(weights, counts, members)
