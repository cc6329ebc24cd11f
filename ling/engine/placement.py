"""What the launcher says about this process, and the split that follows from it. Needs no torch."""

import os
import subprocess
from dataclasses import dataclass
from typing import Literal

from ling.settings import Settings, SettingsError

LOOPBACK = "127.0.0.1"
GUNICORN_MARK = "LING_STARTED_BY_GUNICORN"  # set for the ranks that gunicorn's worker starts


@dataclass(frozen=True)
class Placement:
    launcher: Literal["torchrun", "gunicorn", "srun", "variables"] | None = None
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1
    address: str = LOOPBACK  # of the rendezvous
    port: int = 0

    @property
    def one_node(self) -> bool:
        return self.local_world == self.world


def find_placement() -> Placement:
    """torchrun's variables win over Slurm's, since it may itself run under srun."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, world = int(env["RANK"]), int(env["WORLD_SIZE"])
        address = env.get("MASTER_ADDR", LOOPBACK)
        return Placement(
            "torchrun" if "TORCHELASTIC_RUN_ID" in env else "gunicorn" if GUNICORN_MARK in env else "variables",
            rank,
            world,
            int(env.get("LOCAL_RANK", rank)),
            int(env.get("LOCAL_WORLD_SIZE", world if address in (LOOPBACK, "localhost") else 1)),
            address,
            int(env.get("MASTER_PORT", 29500)),
        )
    if "SLURM_STEP_NUM_TASKS" in env:  # a batch script has SLURM_PROCID too, but is no step
        rank, world = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        nodes = int(env["SLURM_STEP_NUM_NODES"])
        address = LOOPBACK if nodes == 1 else env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"])
        # Below the ephemeral range, and different for the jobs and steps that may share a node.
        port = env.get("MASTER_PORT") or 20000 + (int(env["SLURM_JOB_ID"]) * 37 + int(env["SLURM_STEP_ID"])) % 9000
        return Placement("srun", rank, world, int(env["SLURM_LOCALID"]), -(-world // nodes), address, int(port))
    return Placement()


def _first_host(node_list: str) -> str:
    return subprocess.check_output(["scontrol", "show", "hostnames", node_list], text=True, timeout=60).split()[0]


def wanted_ranks(settings: Settings) -> int:
    """The ranks to start where no launcher has: `--ep` alone implies as large a `--tp`."""
    return (settings.tp or settings.ep or 1) * settings.pp


def split(settings: Settings, world: int) -> tuple[int, int]:
    """The sizes (tp, ep) for `world` ranks."""
    tp = settings.tp or max(world // settings.pp, 1)
    if tp * settings.pp != world:
        raise SettingsError(
            f"--tp {tp} with --pp {settings.pp} needs {tp * settings.pp} ranks, but this job has {world}. "
            "Start that many, as `ling serve --tp N` does, or change the sizes."
        )
    ep = settings.ep or tp
    if tp % ep:
        divisors = ", ".join(str(size) for size in range(1, tp + 1) if tp % size == 0)
        raise SettingsError(f"--ep {ep} does not divide --tp {tp}. These do: {divisors}.")
    return tp, ep
