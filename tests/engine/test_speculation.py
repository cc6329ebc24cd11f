from array import array
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ling.engine.drafter import Drafter
from tests.engine.speculation_benchmark import H100_STEPS, replay
from tests.engine.test_scheduler import text
from tests.engine.toy import Rig, answer


def guessed(drafter, count):
    return [token for _, token in islice(drafter.guesses(), count)]


def distinct(seed, count):
    return np.random.default_rng(seed).integers(150_000, size=count).tolist()


@pytest.mark.parametrize("length", [40, 3000, 131_000])
def test_a_passage_of_the_prompt_is_continued(length):
    tokens = array("i", prompt := distinct(0, length))
    drafter, start = Drafter(tokens), length // 2
    assert guessed(drafter, 5) == []
    tokens.extend(prompt[start : start + 10])
    assert guessed(drafter, 5) == prompt[start + 10 : start + 15]


def test_a_short_cycle_is_continued_past_the_end_and_the_longer_match_wins():
    assert guessed(Drafter(array("i", [9, 1, 2, 3, 1, 2])), 7) == [3, 1, 2, 3, 1, 2, 3]
    assert guessed(Drafter(array("i", [1, 2, 3, 4, 5, 60, 4, 5, 70, 1, 2, 3, 4, 5])), 1) == [60]


@pytest.mark.parametrize("ahead", [0, 1])
def test_rejected_drafts_change_no_answer_and_never_reach_the_prefix_cache(ahead):
    rig = Rig(speculate=True, ahead=ahead)
    streams = [rig.submit(text(seed, 20), max_tokens=200, ignore_eos=True, seed=1) for seed in range(2)]
    rig.finish()
    totals = rig.scheduler.totals
    assert 100 < totals.accepted_tokens < totals.draft_tokens
    assert any(batch.verifying and len(set(batch.lengths)) == 2 for batch in rig.runner.batches)
    for stream in streams:
        assert rig.tokens(stream) == answer(stream.request.prompt, stream.request.params)
        following = rig.submit(stream.tokens, max_tokens=5)
        rig.finish()
        assert following.cached_tokens == 208
        assert rig.tokens(following) == answer(following.request.prompt, following.request.params)


def speed_up(prompt, output, milliseconds):
    plain, drafting = (replay(prompt, output, milliseconds, speculate)[0] for speculate in (False, True))
    return plain / drafting


@pytest.mark.parametrize("milliseconds", H100_STEPS.values())
def test_text_that_does_not_repeat_is_decoded_as_without_drafts_and_a_copy_faster(milliseconds):
    prompt = distinct(0, 500)
    assert speed_up(prompt, distinct(1, 300), milliseconds) == 1
    assert speed_up(prompt, prompt[100:400], milliseconds) > 2


@settings(max_examples=15)
@given(st.integers(2, 24), st.sampled_from(list(H100_STEPS.values())))
def test_matches_that_keep_breaking_off_lose_under_three_percent(length, milliseconds):
    prompt, starts = distinct(0, 2000), np.random.default_rng(length).integers(1900, size=1000 // length)
    assert speed_up(prompt, [token for at in starts for token in prompt[at : at + length]], milliseconds) > 0.97
