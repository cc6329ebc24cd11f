import os
import time
from dataclasses import fields

import openai
import pytest
from torch.distributed.run import parse_args

from ling.settings import Settings, flag_name
from tests.server.conftest import assert_reference_answers, begin_stream, listening_addresses
from tests.servers import Server, free_port, wait_until


def test_one_node_keeps_its_cores_stays_on_loopback_and_idles_past_the_time_out(env):
    cores = sorted(os.sched_getaffinity(0))[:2]
    launcher = ("taskset", "-c", ",".join(map(str, cores)), "launch/one-node.sh")
    with Server("--rank-timeout", 6, launcher=launcher, env=env | {"RANKS": 2}) as server:
        ranks = server.processes()[1:]
        assert [rank.cpu_affinity() for rank in ranks] == [cores, cores]
        assert listening_addresses(ranks) == {"127.0.0.1"}

        time.sleep(1)
        before = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(8)
        assert all(sum(rank.cpu_times()[:2]) - used < 0.02 * 8 for rank, used in zip(ranks, before, strict=True))
        assert_reference_answers(server, longest=10_000)


def test_two_nodes(env):
    env |= {"NODES": 2, "RANKS": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    second, first = (
        Server("--ep", 1, launcher=["launch/multi-node.sh"], env=env | {"NODE_RANK": node}, ready=not node)
        for node in (1, 0)
    )
    with second, first:
        assert_reference_answers(first)
        first.processes()[1].terminate()
        assert (first.wait(), second.wait()) == (0, 0)


def test_tp_starts_its_own_ranks_and_drains_them_on_sigterm(env):
    with Server("--tp", 4, "--ep", 2, "--drain-timeout", 300, env=env) as server:
        assert len(server.processes()) == 5
        assert_reference_answers(server)
        stream = begin_stream(server, 60)
        server.process.terminate()
        wait_until(lambda: server.health() == 503, "it drains")
        with pytest.raises(openai.InternalServerError, match="draining"):
            begin_stream(server, 1)
        assert list(stream)[-1].usage.completion_tokens == 60
        assert server.wait() == 0


def test_pipeline_stages_answer_and_score_as_one_rank_does(env, tiny_server):
    def reply(server):
        options = {"prompt": [[7] * 40, [8, 9]], "echo": True, "logprobs": 2, "seed": 1, "presence_penalty": 1}
        return [choice.logprobs for choice in server.client().completions.create(model="tiny", **options).choices]

    with Server("--tp", 2, "--pp", 2, env=env) as server:
        assert_reference_answers(server)
        for staged, alone in zip(reply(server), reply(tiny_server), strict=True):
            assert staged.tokens == alone.tokens
            assert staged.token_logprobs[1:] == pytest.approx(alone.token_logprobs[1:], abs=1e-3)
        assert server.terminate() == 0


def test_sigterm_while_loading_exits_0(env, held_index):
    with Server("--tp", 2, env=env | {"LING_MODEL": held_index.parent}, ready=False) as server:
        wait_until(lambda: server.health() == 503, "it answers while loading")
        assert server.terminate() == 0


def test_killing_the_front_process_leaves_no_rank(env):
    with Server("--tp", 2, env=env) as server:
        server.processes()[-1].suspend()
        server.process.kill()
        assert server.wait() == -9


@pytest.mark.parametrize("setting", fields(Settings), ids=lambda setting: setting.name)
def test_torchrun_leaves_our_flags_alone(setting):
    flags = [flag_name(name) for name in (setting.name, setting.metadata["alias"]) if name]
    assert parse_args(["chat_server.py", *flags]).training_script_args == flags
