import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ling.batch import PAD, SAMPLING, Admission
from ling.model.sampler import SlotState, adjusted_logits, exponential_noise, lowest_allowed, sample, score


def settings(**changes):
    row = np.zeros(1, SAMPLING)
    for name, value in ({"temperature": 1, "top_p": 1, "repetition_penalty": 1} | changes).items():
        row[name] = value
    return row


def admit(state, prompt=(), output=(), stop=(), bias=None):
    lists = (prompt, output, stop, list(bias or {}))
    values = np.array(list((bias or {}).values()), np.float32)
    state.admit(Admission(0, *(np.array(tokens, np.int32) for tokens in lists), values))
    return state


def draw(logits, row, position=0, state=None, token_count=None, masks=None):
    state, where = state or SlotState(1, len(logits), "cpu"), np.array([[0], [position]], np.int32)
    logits = torch.tensor([logits], dtype=torch.float32)
    return sample(logits, state, where[0], row, where[1], token_count or logits.shape[1], masks)[0]


def test_admission_replaces_what_the_slot_held():
    state = admit(SlotState(2, 6, "cpu"), [5], [5], [5], {5: 9})
    state.stopped[0] = 1
    admit(state, prompt=[0, 0, 1], output=[1, 2, 2, 2], stop=[2, 3, 3, 77], bias={4: -1.5})
    assert state.marks.tolist() == [[1, 5, 14, 2, 0, 0], [0] * 6]
    assert state.bias[0].tolist() == [0, 0, 0, 0, -1.5, 0]
    assert not state.stopped.any()


def test_bias_then_repetition_then_frequency_and_presence():
    state = admit(SlotState(1, 5, "cpu"), prompt=[0, 1], output=[2, 2], stop=[3], bias={0: -3})
    row = settings(repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25)[0]
    z = adjusted_logits(torch.tensor([2.0, 2, 6, 2, 2]), state.marks[0], state.bias[0], row, 0, 4)
    assert z.tolist() == [-2, 1, 1.75, 2, -math.inf]


def test_greedy_takes_the_lowest_allowed_id_among_equals():
    greedy = settings(temperature=0)
    assert draw([1, 3, 3, 9], greedy, token_count=3) == 1
    assert draw([9] * 31 + [1, 2, 9], greedy, masks=np.array([[-(2**31), 1]], np.int32)) == 32


def test_a_stop_token_waits_for_its_position_and_then_ends_the_row():
    state, row = admit(SlotState(1, 3, "cpu"), stop=[2]), settings(temperature=0, earliest_stop=6)
    assert [draw([0, 1, 5], row, position, state) for position in (5, 6, 7)] == [1, 2, PAD]
    assert (state.last_token.item(), state.stopped.item(), state.marks.tolist()) == (2, 1, [[0, 4, 6]])


@given(
    st.lists(st.integers(-6, 6), min_size=1, max_size=12),
    st.integers(0, 13),
    st.sampled_from([1, 0.93, 0.61, 0.17, 1e-9]),
    st.sampled_from([0, 0.05, 0.5, 1]),
)
def test_filters_follow_their_definitions(halves, top_k, top_p, min_p):
    z = torch.tensor(halves) / 2
    larger = z[None] > z[:, None]
    kept = larger.sum(1) < (top_k or len(z))
    kept &= (larger * z.masked_fill(~kept, -math.inf).softmax(0)).sum(1) < top_p
    kept &= z.exp() >= min_p * z.max().exp()
    assert (z >= lowest_allowed(z, settings(top_k=top_k, top_p=top_p, min_p=min_p)[0])).tolist() == kept.tolist()


@pytest.mark.parametrize(
    ("logits", "changes", "weights"),
    [
        ([0, 1, 2, -1], {"temperature": 2}, np.exp([0, 0.5, 1, -0.5])),
        ([0, 1, 2, -1], {"top_p": 0.8}, [0, 1, math.e, 0]),
        ([20, 20, 19, 20], {"temperature": 1e-38}, [1, 1, 0, 1]),
    ],
)
def test_samples_follow_the_distribution(logits, changes, weights):
    tokens = [draw(logits, settings(seed_low=n % 40, **changes), position=n // 40) for n in range(2000)]
    assert np.bincount(tokens, minlength=4) / 2000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.035)


def test_noise_is_exponential_and_differs_with_every_argument():
    tokens = np.arange(100_000)
    draws = [exponential_noise(tokens, *key) for key in ((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (2**32 - 1, 0, 1))]
    assert np.abs(np.corrcoef(draws) - np.eye(5)).max() < 0.02
    assert np.quantile(draws, [0.01, 0.5, 0.99]) == pytest.approx(-np.log([0.99, 0.5, 0.01]), rel=0.05)
    assert exponential_noise(tokens[7:9], 1, 0, 0).tolist() == draws[1][7:9].tolist()


def test_scores_are_the_models_own():
    scores = score(torch.tensor([[0.1, 0.6, 0.3]]).log() + 4, np.array([2], np.int32), 2)
    assert scores.top_tokens.tolist() == [[[1, 2]]]
    assert np.exp([*scores.logprobs[0], *scores.top_logprobs[0, 0]]) == pytest.approx([0.3, 0.6, 0.3], rel=1e-5)
