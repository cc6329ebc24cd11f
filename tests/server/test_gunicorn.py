import signal
import time

import pytest

from tests.server.conftest import assert_reference_answers, begin_stream, listening_addresses
from tests.servers import GUNICORN, Server, wait_until


def test_two_ranks_serve_on_loopback_and_drain(env):
    with Server(launcher=GUNICORN, env=env | {"LING_TP": 2, "LING_DRAIN_TIMEOUT": 300}) as server:
        assert len(server.processes()) == 3
        assert listening_addresses(server.processes()) == {"127.0.0.1"}
        assert_reference_answers(server)
        stream = begin_stream(server, 60)
        server.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 60
        assert server.wait() == 0


def test_slow_loading_is_not_killed_and_hup_stops_the_job(env, tiny_model, held_index):
    with Server("--timeout", 3, launcher=GUNICORN, env=env | {"LING_MODEL": held_index.parent}, ready=False) as server:
        wait_until(lambda: server.health() == 503, "it answers while loading")
        time.sleep(5)
        assert server.health() == 503
        held_index.write_bytes((tiny_model / held_index.name).read_bytes())
        server.wait_ready()
        assert_reference_answers(server)
        server.process.send_signal(signal.SIGHUP)
        assert server.wait() == 1
        assert "Restart the whole job" in server.log


def test_a_killed_worker_is_not_replaced_and_takes_its_ranks_along(env):
    with Server(launcher=GUNICORN, env=env | {"LING_TP": 2}) as server:
        server.processes()[1].kill()
        assert server.wait() == 1
        assert server.log.count("Booting worker") == 1


def test_ctrl_c_stops_quietly(env):
    with Server(launcher=GUNICORN, env=env) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.wait() == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flags", "variables", "reason"),
    [
        (["--workers=2"], {}, "its own copy of the model"),
        ([], {"WEB_CONCURRENCY": 3}, "its own copy of the model"),
        (["--preload"], {}, "without --preload"),
        (["--reload"], {}, "--reload would restart"),
        (["--max-requests=5"], {}, "--max-requests would restart"),
        (["--worker-class=sync"], {}, "needs `gunicorn -c launch/gunicorn.conf.py`"),
        ([], {"LING_TP": 2, "LING_EP": 3}, "--ep 3 does not divide"),
        ([], {"LING_TP": "two"}, "LING_TP: 'two' is not a whole number"),
    ],
)
def test_refusals(env, flags, variables, reason):
    with Server(*flags, launcher=GUNICORN, env=env | variables, ready=False) as server:
        assert server.wait() != 0
        assert reason in server.log
