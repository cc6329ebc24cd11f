import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ling.kernels.card import card
from ling.kernels.prompt import attention, attention_work, rope, tiles
from ling.model.config import Shard
from ling.model.kv_cache import decode_kv, encode_kv
from ling.model.rope import rope_table
from ling.model.tokens import Tokens
from ling.model.torch_ops import TorchOps

from .common import REAL_GPU, block_tables, make_batch, on_both, relative_errors, shape

LARGE = [
    ("ling-flash", [1] * 4, [32000, 5, 999, 16]),
    ("granite", [3000, 32], [1, 8192]),
    ("ling-mini", [1, 1], [131071, 70000]),
    ("ling-mini", [200, 700], [130872, 0]),
]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    rows=st.lists(st.tuples(st.integers(1, 300), st.integers(0, 131072)), min_size=1, max_size=9),
    run=st.sampled_from([1, 4, 21, 32]),
    step=st.sampled_from([32, 128]),
    wanted=st.integers(1, 600),
)
def test_pieces_cover_each_run_once_and_stay_within_their_bounds(rows, run, step, wanted):
    lengths, positions = np.array(rows, np.int32).T
    work = attention_work.cut(lengths, positions, 7, run, step, wanted)
    first_token, tokens, position, table, begin, end, first_piece, pieces = work.T
    assert len(work) <= attention_work.most_pieces(int(lengths.sum()), len(rows), run, wanted)
    assert (pieces[2 * wanted :] == 1).all() and (begin < end).all() and not (begin % step).any()
    heads = np.flatnonzero(begin == 0)
    assert (first_piece == np.repeat(heads, pieces[heads])).all()
    assert (end == np.where(np.roll(begin, -1) == 0, position + tokens, np.roll(begin, -1))).all()
    covered = sorted((first_token[at] + n, table[at] // 7, position[at] + n) for at in heads for n in range(tokens[at]))
    expected = [(row, start + n) for row, (length, start) in enumerate(rows) for n in range(length)]
    assert covered == [(index, *token) for index, token in enumerate(expected)]


@on_both
@pytest.mark.parametrize(
    ("name", "lengths", "positions", "int8"),
    [
        ("ling-mini", [1, 1, 1], [800, 0, 37], False),
        ("ling-mini", [35, 2], [500, 0], False),
        ("smollm2", [45, 3], [0, 130], False),
        ("ling-mini", [1, 1, 1], [800, 0, 37], True),
        ("smollm2", [45, 3], [0, 130], True),
        *[(*case, int8) for case in LARGE for int8 in (False, True) if REAL_GPU],
    ],
)
def test_attention_over_a_cached_context(gpu, name, lengths, positions, int8):
    config, draw = shape(name), torch.Generator(gpu).manual_seed(0)
    longest = max(positions) + max(lengths)
    tables = block_tables(len(lengths), longest)
    tokens = Tokens.from_batch(make_batch([[0] * length for length in lengths], positions, tables), gpu)

    def randn(*size):
        return torch.randn(size, generator=draw, device=gpu).bfloat16()

    cache = randn(tables.size + 1, config.kv_heads, 16, 2, config.head_dim)
    if int8:
        cache = encode_kv(cache * (1 + randn(*cache.shape[:-1], 1) / 4))
    qkv = randn(sum(lengths), (config.heads + 2 * config.kv_heads) * config.head_dim)
    gains = 1 + randn(2, config.head_dim) / 2 if config.qk_norm else None
    turns, expected_cache = rope_table(config, longest, gpu), cache.clone()
    expected = TorchOps(config, Shard.of(config)).attend(qkv, gains, turns, expected_cache, tokens)

    rows = torch.arange(len(lengths), device=gpu).repeat_interleave(tokens.starts.diff())
    places = tokens.block_tables[rows, tokens.positions // 16] * 16 + tokens.positions % 16
    queries = rope.turn(card(gpu), qkv[:, None], gains, config.norm_eps, turns, tokens.positions, places, cache)
    if int8:  # a key that rounds the other way in bfloat16 may move its codes by one, but values are exact
        assert relative_errors(decode_kv(cache).flatten(0, -2), decode_kv(expected_cache).flatten(0, -2)).max() < 0.04
        assert torch.equal(*(decode_kv(each, torch.float32)[..., 1, :] for each in (cache, expected_cache)))
        cache.copy_(expected_cache)
    else:
        torch.testing.assert_close(cache, expected_cache, rtol=2**-7, atol=1e-5)

    tile, wanted = tiles.attention_tile(card(gpu), decoding=max(lengths) == 1), 16
    run = tile.rows * config.kv_heads // config.heads
    work = attention_work.cut(np.array(lengths), np.array(positions), tables.shape[1], run, tile.positions, wanted)
    work = torch.tensor(work.copy(), device=gpu)
    arrivals = work.new_zeros(2 * wanted, config.kv_heads)
    actual = attention.attend(card(gpu), tile, queries, cache, work, tokens.block_tables, arrivals, config.score_scale)
    assert relative_errors(actual.flatten(0, 1), expected.view(-1, config.head_dim)).max() < 0.015
    assert not arrivals.any()
