import os
import shutil
import subprocess

import pytest

from ling.engine.placement import Placement, find_placement
from tests.server.conftest import assert_reference_answers, begin_stream
from tests.servers import ROOT, Server, free_port, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("slurmd") or os.geteuid(), reason="needs root and Slurm's daemons")

SMALL_JOB = ("--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=0", "--cpus-per-task=1")


@pytest.fixture(scope="module")
def slurm():
    """The variable that leads Slurm's commands to a private one-node cluster."""
    ports = {"CONTROLLER_PORT": str(free_port()), "NODE_PORT": str(free_port())}
    command = [ROOT / "tests/with-slurm", "sh", "-c", "echo $SLURM_CONF; cat"]
    with subprocess.Popen(
        command, env=os.environ | ports, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as cluster:
        path = cluster.stdout.readline().strip()
        assert path, "Slurm did not start"
        yield {"SLURM_CONF": path}


def signal_jobs(slurm):
    subprocess.run(["scancel", "--me", "--signal=TERM"], env=os.environ | slurm, check=True)


def test_ranks_on_several_nodes_meet_on_the_first(slurm, monkeypatch):
    step = {"PROCID": 5, "LOCALID": 1, "JOB_ID": 1, "STEP_ID": 0, "STEP_NUM_TASKS": 12, "STEP_NUM_NODES": 3}
    step |= {"STEP_NODELIST": "gpu[08-09,12]", "CONF": slurm["SLURM_CONF"]}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert find_placement() == Placement("srun", 5, 12, 1, 4, "gpu08", 20037)


def test_plain_srun(env, slurm):
    with Server(launcher=("srun", "-n", 2, "python", "chat_server.py"), env=env | slurm) as server:
        assert "--tp 2" in server.log
        assert_reference_answers(server)
        signal_jobs(slurm)
        assert server.wait() == 0


@pytest.mark.parametrize("script", ["one-node", "multi-node"])
def test_sbatch_requires_a_key_prints_the_url_and_drains(env, slurm, tmp_path, script):
    output = tmp_path / "output"
    launcher = ("sbatch", "--wait", *SMALL_JOB, f"--output={output}", f"slurm/{script}.sbatch")
    env |= slurm | {"LING_HOST": "127.0.0.1"}
    with Server(launcher=("bash", launcher[-1]), env=env, ready=False) as refused:
        assert refused.wait() == 1
        assert "LING_API_KEY" in refused.log
    with Server("--ep", 1, launcher=launcher, env=env | {"LING_API_KEY": "secret"}) as server:
        stream = begin_stream(server, 100, "secret")
        signal_jobs(slurm)  # what --signal does before the time limit
        wait_until(lambda: server.health() != 200, "it drains")
        assert list(stream)[-1].usage.completion_tokens == 100
        states = ["squeue", "--noheader", "--states=all", "--sort=-i", "--format=%T"]
        wait_until(
            lambda: subprocess.check_output(states, env=os.environ | slurm).split()[0] == b"COMPLETED", "it ends"
        )
    assert f":{server.port}/v1" in output.read_text()
    assert "--tp 2 --ep 1" in output.read_text()
    assert "secret" not in output.read_text()
