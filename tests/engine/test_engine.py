"""The engine's handle, on the tiny checkpoint."""

import json
import math
import threading
from contextlib import contextmanager
from queue import SimpleQueue

import pytest

from ling.engine import watchdog
from ling.engine.engine import Engine
from ling.engine.errors import ContextTooLong, InvalidRequest, QueueFull, QueueTimeout, Unavailable
from ling.engine.request import Request, SamplingParams
from ling.engine.torch_runner import TorchRunner
from ling.settings import Settings, SettingsError
from tests.servers import PATIENCE, memory_for_cache, wait_until


class Job:
    def __init__(self, prompt, salt=None, **params):
        self.updates = SimpleQueue()
        params = SamplingParams(**{"max_tokens": 8, "temperature": 0, "ignore_eos": True} | params)
        self.request = Request(list(prompt), params, self.updates.put, salt)

    def finish(self):
        updates = [self.updates.get(timeout=PATIENCE)]
        while not (updates[-1].finish_reason or updates[-1].error):
            updates.append(self.updates.get(timeout=PATIENCE))
        if updates[-1].error:
            raise updates[-1].error
        self.first = updates[0]
        self.tokens = [token for update in updates for token in update.tokens]
        return self


def run(engine, *jobs):
    engine.submit(*(job.request for job in jobs))
    return [job.finish() for job in jobs]


@contextmanager
def running(folder, **settings):
    earlier = set(threading.enumerate())
    engine = Engine(Settings(model=str(folder), device="cpu", dtype="float32", **settings))
    engine.start()
    try:
        engine.wait_ready()
        yield engine
    finally:
        engine.stop()
    assert {thread for thread in threading.enumerate() if thread.name in ("engine", "watchdog")} <= earlier


@pytest.fixture(scope="module")
def engine(tiny_model, tmp_path_factory):
    limit = memory_for_cache(tiny_model, tokens=160, max_batch_size=4)
    with running(
        tiny_model, memory_limit=limit, max_batch_size=4, profile_dir=tmp_path_factory.mktemp("traces")
    ) as engine:
        yield engine


@pytest.fixture
def gate(monkeypatch):
    """Launches wait while this is clear."""
    opened, launch = threading.Event(), TorchRunner.launch
    monkeypatch.setattr(TorchRunner, "launch", lambda *args: opened.wait(PATIENCE) and launch(*args))
    yield opened
    opened.set()


def test_the_context_shrinks_to_the_cache(engine):
    assert (engine.max_model_len, engine.stats().blocks_total) == (160, 10)
    assert len(run(engine, Job(range(150), max_tokens=None))[0].tokens) == 10
    with pytest.raises(ContextTooLong, match="This model's maximum context length is 160 tokens"):
        run(engine, Job(range(150), max_tokens=11))


def test_rows_with_their_own_settings_answer_as_alone_even_when_preempted(engine):
    settings = [
        {},
        {"temperature": 1.0, "seed": -5, "top_k": 20},
        {"temperature": 0.7, "seed": 1, "repetition_penalty": 1.5, "logit_bias": {7: 6.0}},
        {"frequency_penalty": 2.0, "logit_bias": {9: 30.0}},
    ]

    def jobs():
        return [Job(range(row, row + 12), max_tokens=45, **params) for row, params in enumerate(settings)]

    together = run(engine, *jobs())
    assert engine.stats().preemptions > 0
    assert [job.tokens for job in together] == [run(engine, job)[0].tokens for job in jobs()]


def test_a_cached_prompt_is_scored_in_full(engine):
    (written,) = run(engine, Job(range(100, 130), logprobs=2, max_tokens=1))
    (scored,) = run(engine, Job([*range(100, 130), *written.tokens], prompt_logprobs=2, max_tokens=0))
    assert (scored.tokens, len(scored.first.prompt_scores), scored.first.finish_reason) == ([], 30, "length")
    last = scored.first.prompt_scores[-1]
    assert last.top[0] == (written.tokens[0], last.logprob)
    assert last.logprob == pytest.approx(written.first.scores[0].logprob, abs=1e-4)


@pytest.mark.parametrize(
    ("prompt", "params", "param"),
    [
        ([], {}, "prompt"),
        *(([token], {}, "prompt") for token in (-1, 640, 2**40, 1.5)),
        ([1], {"temperature": math.nan}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": 0.5}, "top_k"),
        ([1], {"seed": 2**64}, "seed"),
        ([1], {"min_tokens": 9}, "min_tokens"),
        ([1], {"logprobs": 21}, "logprobs"),
        ([1], {"logit_bias": {640: 1}}, "logit_bias"),
        ([1], {"logit_bias": {1: math.inf}}, "logit_bias"),
        ([1], {"stop_token_ids": [-1]}, "stop_token_ids"),
    ],
)
def test_a_bad_request_is_refused_by_name_with_its_companions(engine, prompt, params, param):
    with pytest.raises(InvalidRequest) as refusal:
        run(engine, Job([1]), Job(prompt, **params))
    assert refusal.value.param == param
    assert engine.stats().waiting == engine.stats().running == 0


@pytest.mark.parametrize(
    "params", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"min_p": 1}, {"top_k": 2**70, "temperature": 0}]
)
def test_extreme_settings_that_leave_one_token_are_greedy(engine, params):
    greedy, extreme = run(engine, Job([1]), Job([1], **{"temperature": 1} | params))
    assert extreme.tokens == greedy.tokens


def test_cache_controls(engine):
    def cached(salt=None):
        return run(engine, Job(range(200, 240), salt, max_tokens=1))[0].first.cached_tokens

    assert engine.pin(list(range(200, 240))).result() == 32
    run(engine, Job(range(300, 420)))
    assert (cached(), cached("salt"), engine.stats().blocks_used) == (32, 0, 2)
    with pytest.raises(InvalidRequest, match="at most half"):
        engine.pin(list(range(64))).result()
    engine.set_cache_enabled(False).result()
    assert cached() == 0
    engine.set_cache_enabled(True).result()
    assert [engine.unpin(list(range(200, 240))).result() for _ in range(2)] == [True, False]
    assert cached() == 32
    engine.reset_cache().result()
    assert (engine.stats().blocks_free, cached()) == (10, 0)


def test_a_profile_holds_the_engines_work(engine):
    with pytest.raises(InvalidRequest, match="No profile"):
        engine.stop_profile().result()
    engine.start_profile().result()
    with pytest.raises(InvalidRequest, match="already"):
        engine.start_profile().result()
    run(engine, Job([1], max_tokens=2))
    events = json.loads(engine.stop_profile().result().read_text())["traceEvents"]
    assert any(event.get("name") == "aten::linear" for event in events)


def test_a_failing_listener_loses_only_its_own_request(engine):
    engine.submit(Request([1], SamplingParams(ignore_eos=True), lambda update: 1 / 0))
    assert len(run(engine, Job([2]))[0].tokens) == 8
    assert engine.stats().running == 0


def test_the_queue_is_bounded_and_cancelling_makes_room(tiny_model, gate):
    with running(tiny_model, max_batch_size=1, max_queue=2) as engine:
        jobs = [Job([token]) for token in range(4)]
        with pytest.raises(InvalidRequest, match="at most 3"):
            run(engine, *jobs)
        engine.submit(*(job.request for job in jobs[:3]))
        with pytest.raises(QueueFull):
            engine.submit(jobs[3].request)
        engine.cancel(jobs[1].request)
        engine.submit(jobs[3].request)
        gate.set()
        assert len(jobs[3].finish().tokens) == 8
        assert jobs[1].updates.empty()
        assert engine.stats().generation_tokens == 24


def test_a_request_that_finds_no_place_times_out(tiny_model):
    with running(tiny_model, max_batch_size=1, queue_timeout=1.0) as engine:
        endless = Job([1], max_tokens=None)
        engine.submit(endless.request)
        with pytest.raises(QueueTimeout):
            run(engine, Job([2]))
    with pytest.raises(Unavailable, match="shutting down"):
        endless.finish()
    with pytest.raises(Unavailable, match="stopped"):
        run(engine, Job([1]))


def test_an_idle_engine_gathers_for_the_batch_delay(tiny_model):
    with running(tiny_model, max_batch_size=2, batch_delay=1000 * PATIENCE) as engine:
        first = Job([1])
        engine.submit(first.request)
        engine.reset_cache().result()  # the engine has seen the request
        assert engine.stats().waiting == 1
        run(engine, Job([2]))
        assert len(first.finish().tokens) == 8


def test_a_launch_that_never_ends_breaks_the_engine(tiny_model, gate, monkeypatch):
    monkeypatch.setattr(watchdog, "_CPU_PATIENCE", 1)
    with running(tiny_model, rank_timeout=1.0) as engine:
        job = Job([1])
        engine.submit(job.request)
        wait_until(lambda: engine.stats().running, "it launches")
        reset = engine.reset_cache()
        for wait in (job.finish, reset.result):
            with pytest.raises(Unavailable, match="A launch took over 1 seconds"):
                wait()
        assert engine.state == "broken"
        gate.set()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"memory_limit": 2**20}, "does not fit.*Raise --memory-limit"),
        ({"memory_limit": 700 * 2**20, "max_model_len": 30_000}, "the KV cache has room for"),
        ({"max_model_len": 40_000}, "this model's is 32768"),
        ({"tp": 2}, "needs 2 ranks, but this job has 1"),
        ({"pp": 2}, "--tp 1 with --pp 2 needs 2 ranks"),
    ],
)
def test_impossible_settings_are_refused_before_loading(tiny_model, settings, reason):
    with pytest.raises(SettingsError, match=reason):
        Engine(Settings(model=str(tiny_model), device="cpu", **settings))
