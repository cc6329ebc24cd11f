"""Cuts a batch's attention into pieces of about equal cost, on the host."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# A piece is a run of one row's tokens against positions [begin, end). A run's pieces are neighbours in the list.
FIELDS = ("first_token", "tokens", "position", "table", "begin", "end", "first_piece", "pieces")
SHORTEST_PIECE = 256  # positions; a shorter piece costs more to merge than it saves
MOST_PIECES = 32  # of one run, since a single program merges them


@dataclass(frozen=True)
class AttentionTile:
    rows: int  # tokens times the query heads that share a KV head
    positions: int  # in one step
    stages: int
    warps: int
    wgmma: bool
    programs: int  # on each processor, that splitting aims for
    decoding: bool = False  # whether every row has one token


def most_pieces(tokens: int, rows: int, run: int, wanted: int) -> int:
    """A bound on what `cut` returns. No more than 2 * `wanted` are one of several."""
    return min(tokens, rows + tokens // run) + wanted


def cut(
    lengths: NDArray[np.int32], positions: NDArray[np.int32], table_width: int, run: int, step: int, wanted: int
) -> NDArray[np.int32]:
    """[pieces, FIELDS] for rows of `lengths` tokens from `positions` on, in runs of `run` tokens.

    A run is split, at multiples of `step`, if it is much more than 1 / `wanted` of the work. The longest runs come
    first, which evens out the kernel's end, and puts every split piece before every whole one.
    """
    row, index = enumerate_items(-(-lengths // run))
    offset = index * run
    tokens = np.minimum(run, lengths[row] - offset)
    position = positions[row] + offset
    end = position + tokens
    share = max(SHORTEST_PIECE, -(-int(end.sum()) // wanted))
    order = np.argsort(-end, kind="stable")
    counts = np.clip((end[order] + share // 2) // share, 1, MOST_PIECES)

    rank, piece = enumerate_items(counts)
    runs, pieces = order[rank], counts[rank]
    steps = -(-end[runs] // step)
    columns = (
        ((np.cumsum(lengths) - lengths)[row] + offset)[runs],
        tokens[runs],
        position[runs],
        row[runs] * table_width,
        steps * piece // pieces * step,
        np.minimum(end[runs], steps * (piece + 1) // pieces * step),
        np.arange(len(runs)) - piece,
        pieces,
    )
    return np.array(columns, np.int32).T


def enumerate_items(counts: NDArray[np.integer]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For counts (2, 1, 3), each item's owner (0, 0, 1, 2, 2, 2) and its place there (0, 1, 0, 0, 1, 2)."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
