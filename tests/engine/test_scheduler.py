import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ling.batch import CARRY, PAD
from ling.engine.errors import ContextTooLong, QueueTimeout
from ling.settings import Settings
from tests.engine.toy import EOS, Alternating, Rig, answer, logprob


def text(seed, length):
    """Prompts with the same seed share their beginning."""
    return np.random.default_rng(seed).integers(EOS, size=4096)[:length].tolist()


arrivals = st.fixed_dictionaries(
    {
        "prompt": st.builds(text, st.integers(0, 2), st.sampled_from([15, 16, 1, 17, 31, 32, 33, 48])),
        "salt": st.sampled_from([None, None, "other"]),
        "constrained": st.sampled_from([False] * 5 + [True]),
        "max_tokens": st.sampled_from([64, 50, 33, 16, 2, 1, 0]),
        "min_tokens": st.sampled_from([0, 0, 5]),
        "seed": st.sampled_from([1, 0, 3]),
        "ignore_eos": st.sampled_from([True, True, False]),
        "stop_token_ids": st.sampled_from([(), (), (3, 4, 5)]),
        "logprobs": st.sampled_from([None, 0]),
        "prompt_logprobs": st.sampled_from([None, None, 0]),
    }
)
events = st.one_of(
    st.tuples(st.just("arrive"), st.lists(arrivals, min_size=1, max_size=4)),
    st.tuples(st.just("step"), st.integers(1, 12)),
    st.tuples(st.just("cancel"), st.integers(0, 100)),
    st.tuples(st.sampled_from(["follow up", "follow up", "reset", "switch"]), st.integers(0, 100)),
)


@settings(max_examples=200)
@given(
    st.lists(events, min_size=6, max_size=30),
    st.sampled_from([8, 9, 12, 40]),
    st.sampled_from([1, 3, 6]),
    st.sampled_from(
        [(1, 0, 1, 6), (1, 1, 1, 6), (5, 1, 1, 6), (5, 1, 1, 2), (20, 1, 1, 6), (5, 2, 1, 6), (1, 2, 3, 6)]
    ),
    st.sampled_from([10, 64]),
    st.booleans(),
    st.sampled_from([0, 1, 4, 30]),
)
def test_any_history_leaks_no_block_and_changes_no_answer(
    history, blocks, rows, launches, prompt_tokens, speculate, host_pages
):
    options = dict(zip(("steps", "ahead", "stages", "at_once"), launches, strict=True), prompt_tokens=prompt_tokens)
    rig = Rig(blocks, rows, speculate=speculate, host_pages=host_pages, **options)
    sequences, cancelled = [], set()
    for event, value in history:
        if event == "arrive":
            for options in map(dict, value):
                options["min_tokens"] = min(options["min_tokens"], options["max_tokens"])
                options["constraint"] = Alternating() if options.pop("constrained") else None
                sequences.append(rig.submit(**options))
        elif event == "step":
            for _ in range(value):
                rig.step()
        elif event == "reset":
            rig.cache.reset()
        elif event == "switch":
            rig.cache.enabled = not rig.cache.enabled
        elif sequences and event == "cancel":
            cancelled.add(sequence := sequences[value % len(sequences)])
            rig.scheduler.remove(sequence)
        elif sequences:
            sequences.append(rig.submit([*sequences[value % len(sequences)].tokens[:100], 1], max_tokens=5))
    rig.finish()

    assert rig.cache.available == rig.cache.total
    for sequence in sequences:
        request, updates, tokens = sequence.request, rig.updates[sequence], rig.tokens(sequence)
        expected = answer(request.prompt, request.params, request.constraint is not None)
        if sequence in cancelled:
            assert tokens == expected[: len(tokens)]
            continue
        assert tokens == expected
        stopped = tokens and tokens[-1] in sequence.stop_tokens
        assert [u.finish_reason for u in updates] == [None] * (len(updates) - 1) + ["stop" if stopped else "length"]
        whole = request.prompt + tokens
        logprobs = [logprob(whole[:index], whole[index]) for index in range(1, len(whole))]
        if request.params.prompt_logprobs is not None:
            assert [score.logprob for score in updates[0].prompt_scores] == logprobs[: len(request.prompt) - 1]
        if request.params.logprobs is not None:
            assert [score.logprob for u in updates for score in u.scores] == logprobs[len(request.prompt) - 1 :]


@pytest.mark.parametrize("ahead", [0, 1])
def test_running_out_of_blocks_preempts_the_newest_and_fails_nobody(ahead):
    rig = Rig(blocks=9, ahead=ahead)
    sequences = [rig.submit(text(seed, 10), max_tokens=100, ignore_eos=True) for seed in range(3)]
    while not any(update.finish_reason for update in rig.updates[sequences[0]]):
        rig.step()
    assert rig.scheduler.totals.preemptions >= 2
    rig.finish()
    assert [rig.tokens(s) for s in sequences] == [answer(s.request.prompt, s.request.params) for s in sequences]


def test_a_prompt_that_is_preempted_while_it_is_scored_keeps_each_score_once():
    rig = Rig(blocks=9, steps=20, prompt_tokens=16)
    rig.submit(text(0, 10), max_tokens=100, ignore_eos=True)
    prompt = text(1, 90)
    first = rig.run(prompt, max_tokens=0, prompt_logprobs=0)
    assert rig.scheduler.totals.preemptions == 1
    assert [score.logprob for score in first.prompt_scores] == [logprob(prompt[:i], prompt[i]) for i in range(1, 90)]


def test_decoding_is_queued_before_the_last_launch_is_collected():
    rig = Rig(steps=4)
    rig.run(text(0, 5), max_tokens=11, ignore_eos=True)
    assert rig.runner.events[:7] == ["prompt", "decode", "collect", "deliver", "decode", "collect", "deliver"]
    launches = [(batch.tokens[0, -1], batch.positions[0], batch.budgets[0]) for batch in rig.runner.batches[1:]]
    assert launches == [(CARRY, 5, 4), (CARRY, 9, 4), (CARRY, 13, 2)]


def test_no_token_waits_behind_the_launch_of_a_prompt():
    rig = Rig(prompt_tokens=16)
    rig.submit(text(0, 5), max_tokens=40, ignore_eos=True)
    rig.step()
    rig.submit(text(1, 40), max_tokens=1)
    rig.finish()
    events = rig.runner.events
    later_prompts = [index for index, event in enumerate(events) if event == "prompt"][1:]
    assert len(later_prompts) == 5
    for index in later_prompts:
        assert events[index - 1] == "deliver"
        assert events[:index].count("collect") == events[:index].count("prompt") + events[:index].count("decode")


def test_streams_pause_for_one_small_prompt_batch_at_most():
    rig = Rig(prompt_tokens=32)
    rig.submit(text(0, 5), max_tokens=200, ignore_eos=True)
    rig.step()
    for seed in (1, 2, 3):
        rig.submit(text(seed, 100), max_tokens=1)
    rig.finish()
    assert all(first.decoding or second.decoding for first, second in itertools.pairwise(rig.runner.batches))
    assert max(batch.lengths.sum() for batch in rig.runner.batches if not batch.decoding) == 16


def test_streams_that_do_not_go_at_once_sit_out_in_turn():
    rig = Rig(rows=5, at_once=4, steps=2)
    for seed in range(5):
        rig.submit(text(seed, 5), max_tokens=30, ignore_eos=True)
    rig.finish()
    assert [{*range(5)} - {*batch.slots} for batch in rig.runner.batches[1:11]] == [{4}, {3}, {2}, {1}, {0}] * 2


def test_pipeline_stages_each_get_a_share_of_the_streams():
    rig = Rig(rows=6, stages=3, ahead=2, steps=1)
    for seed in range(6):
        rig.submit(text(seed, 5), max_tokens=4, ignore_eos=True)
    rig.finish()
    assert [batch.slots.tolist() for batch in rig.runner.batches[1:7]] == [[0, 1], [2, 3], [4, 5]] * 2
    assert [event for event in rig.runner.events if event != "deliver"][2:8] == ["decode"] * 3 + [
        "collect",
        "decode",
        "collect",
    ]
    assert all(CARRY not in batch.tokens for batch in rig.runner.batches)


def test_prompts_share_a_left_padded_batch_of_bounded_area():
    rig = Rig(blocks=200, rows=64, prompt_tokens=256)
    rig.submit([1, 2, 3], max_tokens=1)
    rig.submit([4], max_tokens=1)
    rig.finish()
    assert rig.runner.batches[0].tokens.tolist() == [[1, 2, 3], [PAD, PAD, 4]]
    for prompt in [*([5] for _ in range(30)), text(0, 200), *([6] for _ in range(30))]:
        rig.submit(prompt, max_tokens=1)
    rig.finish()
    assert max(batch.tokens.size for batch in rig.runner.batches) <= 16 * 256


def test_samples_of_one_prompt_compute_it_once():
    rig = Rig(rows=8)
    samples = [rig.submit(text(0, 200), max_tokens=3, seed=seed) for seed in range(8)]
    rig.finish()
    assert sum(batch.lengths.sum() for batch in rig.runner.batches if not batch.decoding) == 200 + 7 * 8
    assert [rig.updates[sample][0].cached_tokens for sample in samples] == [0] + [192] * 7


def test_a_prompt_that_is_cancelled_in_flight_is_found_by_the_next():
    rig = Rig()
    first = rig.submit(text(0, 50), max_tokens=1)
    rig.step()
    assert rig.runner.events == ["prompt"]
    rig.scheduler.remove(first)
    second = rig.submit(text(0, 60), max_tokens=5)
    rig.finish()
    assert rig.updates[second][0].cached_tokens == 48
    assert rig.tokens(second) == answer(text(0, 60), second.request.params)


def test_generated_tokens_are_reused_but_only_under_the_same_salt():
    rig = Rig()
    first = rig.submit(text(0, 20), max_tokens=29, ignore_eos=True)
    rig.finish()
    history = text(0, 20) + rig.tokens(first)
    assert rig.run(history, max_tokens=1, salt="").cached_tokens == 0
    assert rig.run(history, max_tokens=1).cached_tokens == 48
    assert rig.run(history[:48], max_tokens=1).cached_tokens == 32  # the last token is always computed


def test_a_cancelled_row_is_missing_from_the_next_launch_and_its_blocks_stay_cached():
    rig = Rig(rows=2)
    first, second, third = (rig.submit(text(seed, 20), max_tokens=50, ignore_eos=True) for seed in range(3))
    for _ in range(3):
        rig.step()
    slot = first.slot
    rig.scheduler.remove(first)
    rig.step()
    assert (third.slot, list(rig.scheduler.running)) == (slot, [second, third])
    assert rig.run(text(0, 20), max_tokens=1).cached_tokens == 16


def test_a_grammar_gets_a_launch_for_each_token_beside_free_streams():
    rig = Rig(steps=10)
    rig.submit(text(0, 5), max_tokens=100, ignore_eos=True)
    sequence = rig.submit(text(1, 5), max_tokens=12, min_tokens=12, constraint=Alternating())
    rig.finish()
    assert len(rig.tokens(sequence)) == 12
    assert [batch.budgets.tolist() for batch in rig.runner.batches[:13]] == [[1, 1]] * 12 + [[10]]


class Complete(Alternating):
    def banned(self):
        return set(range(EOS))


@pytest.mark.parametrize(
    "adjustment",
    [
        {"repetition_penalty": 0.9},
        {"presence_penalty": -1},
        {"frequency_penalty": 0.1},
        {"logit_bias": {3: 1}},
        {"min_tokens": 1},
    ],
)
def test_a_row_is_plain_only_if_nothing_adjusts_its_logits(adjustment):
    rig, filters = Rig(), {"temperature": 0.7, "top_p": 0.8, "top_k": 5, "stop_token_ids": [2]}
    assert rig.submit([1], **filters).sampling["plain"] == 1
    assert rig.submit([1], **filters, **adjustment).sampling["plain"] == 0


def test_a_complete_grammar_stops_despite_min_tokens_and_ignore_eos():
    last = Rig().run([1], max_tokens=9, min_tokens=5, ignore_eos=True, constraint=Complete())
    assert (last.tokens, last.finish_reason) == ([EOS], "stop")


@pytest.mark.parametrize("method", ["fill_mask", "accept"])
def test_a_failing_grammar_fails_only_its_own_request(method):
    rig, grammar = Rig(), Alternating()
    setattr(grammar, method, lambda _: 1 / 0)
    neighbour = rig.submit(text(0, 5), max_tokens=9)
    assert isinstance(rig.run([1], max_tokens=9, constraint=grammar).error, ZeroDivisionError)
    assert rig.tokens(neighbour) == answer(text(0, 5), neighbour.request.params)


def test_only_requests_that_never_ran_time_out():
    rig = Rig(blocks=5, rows=2, settings=Settings(queue_timeout=100))
    sequences = [rig.submit(text(seed, 10), max_tokens=50, ignore_eos=True) for seed in range(4)]
    while not rig.scheduler.totals.preemptions:
        rig.step()
    for sequence in sequences[:3]:
        sequence.arrival -= 101
    rig.finish()
    errors = [type(rig.updates[sequence][-1].error) for sequence in sequences]
    assert errors == [type(None), type(None), QueueTimeout, type(None)]


def test_a_pinned_prompt_survives_pressure_and_takes_its_room():
    rig = Rig(blocks=9)
    pinned = rig.submit(text(0, 64), max_tokens=0, pin=True)
    rig.finish()
    assert pinned.pinned_tokens == 64
    assert isinstance(rig.run(text(1, 65), max_tokens=1).error, ContextTooLong)
    long = rig.submit(text(2, 10), max_tokens=100, ignore_eos=True)
    rig.finish()
    assert (len(rig.tokens(long)), rig.updates[long][-1].finish_reason) == (55, "length")
    assert rig.run(text(0, 70), max_tokens=1).cached_tokens == 64
