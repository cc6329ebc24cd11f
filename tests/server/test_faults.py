"""The ranks here have no launcher to clean up after them: each has to notice the fault and leave by itself."""

import os
import resource
import socket
from contextlib import contextmanager

import openai
import pytest

from tests import soak
from tests.server.conftest import begin_stream
from tests.servers import Server, free_port, memory_for_cache, wait_until


@contextmanager
def two_ranks(env, *flags, second_flags=(), ready=True):
    env = env | {"WORLD_SIZE": 2, "MASTER_PORT": free_port()}
    with (
        Server(*flags, *second_flags, env=env | {"RANK": 1}, ready=False) as worker,
        Server(*flags, env=env | {"RANK": 0}, ready=ready) as front,
    ):
        yield front, worker


@pytest.mark.parametrize(
    ("fault", "busy", "stages"),
    [("kill", False, 1), ("kill", True, 1), ("suspend", False, 1), ("suspend", True, 1), ("suspend", True, 2)],
)
def test_a_lost_worker_fails_open_requests_and_ends_rank_0(env, fault, busy, stages):
    with two_ranks(env, "--rank-timeout", 4, "--pp", stages) as (front, worker):
        stream = begin_stream(front, 10_000) if busy else None
        getattr(worker.processes()[0], fault)()
        if stream:
            with pytest.raises(openai.APIError, match="Another rank has stopped"):
                list(stream)
        wait_until(lambda: front.health() != 200, "it is unhealthy", 30)
        assert front.wait() == 1
        assert "Traceback" not in front.log
        if fault == "suspend":
            worker.processes()[0].resume()
            assert worker.wait() == 1


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_worker_leaves_when_rank_0_is_lost(env, fault):
    with two_ranks(env, "--rank-timeout", 4) as (front, worker):
        getattr(front.processes()[0], fault)()
        assert worker.wait() == 1


def test_a_rank_that_runs_out_of_memory_ends_the_job(env):
    with two_ranks(env) as (front, worker):
        for rows in range(1, 9):  # oneDNN generates code for each of these, and crashes if that finds no memory
            front.client().completions.create(model="tiny", prompt=list(range(rows)), max_tokens=2)
            front.client().completions.create(model="tiny", prompt=[5] * rows, max_tokens=2)
        stream = begin_stream(front, 10_000)
        process = worker.processes()[0]
        process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms,) * 2)
        with pytest.raises(openai.InternalServerError):
            front.client().completions.create(model="tiny", prompt=[5] * 4000)
        with pytest.raises(openai.APIError):
            list(stream)
        assert (front.wait(), worker.wait()) == (1, 1)
        assert "Out of memory" in worker.log


def test_ranks_that_disagree_are_refused(env):
    with two_ranks(env, second_flags=["--max-batch-size", 3], ready=False) as ranks:
        for rank in ranks:
            assert rank.wait() == 1
            assert "Rank 1 and rank 0 disagree on --max-batch-size." in rank.log


def test_a_port_in_use_is_reported_before_the_model_is_looked_at(env):
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, two_ranks(env, "--port", taken.getsockname()[1], ready=False) as (front, worker):
        assert (front.wait(), worker.wait()) == (1, 1)
        assert "Address already in use" in front.log
        assert "Loading" not in front.log


def test_the_drain_deadline_ends_a_long_request_and_openmp_does_not_narrow_the_cores(env):
    with Server("--drain-timeout", 0.5, env=env | {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": 2}) as server:
        assert set(server.processes()[0].cpu_affinity()) == os.sched_getaffinity(0)
        stream = begin_stream(server, 30_000)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.wait() == 0


def test_soak(env, tiny_model):
    limit = memory_for_cache(tiny_model, tokens=400, max_batch_size=16)
    with Server("--memory-limit", f"{limit / 1024}KiB", "--max-batch-size", 16, env=env) as server:
        sizes = ["--requests=300", "--clients=16", "--prompt-words=20", "--max-tokens=72"]
        report = soak.run([server.url, *sizes, f"--pid={server.process.pid}"])
        assert report["problems"] == {}
        assert report["completed"] >= 200
        assert min(report["cancelled"], report["num_preemptions"], report["prefix_cache_hits"]) > 0
        assert "Traceback" not in server.log
