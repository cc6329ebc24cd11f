"""The benchmarks' stand-in runners have to keep up with what the scheduler asks of a runner."""

import pytest

from tests.engine import benchmark, speculation_benchmark


def test_the_idle_runner_serves_a_request():
    master = benchmark.new_master()
    request = benchmark.Request([7] * 40, benchmark.SamplingParams(max_tokens=25), None)
    master.scheduler.add(sequence := benchmark.Sequence(request, benchmark.LIMITS))
    while master.has_work():
        master.step()
    assert sequence.tokens.tolist() == [7] * 40 + [1] * 25


def test_a_replayed_copy_costs_its_steps_and_less_with_drafts():
    text, milliseconds = list(range(200)), speculation_benchmark.H100_STEPS["int4"]
    plain, _ = speculation_benchmark.replay(text, text, milliseconds, speculate=False)
    drafting, totals = speculation_benchmark.replay(text, text, milliseconds, speculate=True)
    assert plain == pytest.approx(199 * milliseconds[0] / 1000, rel=0.02)
    assert totals.accepted_tokens > 150 and drafting < plain / 2
