"""Joins the ranks into a mesh, and checks that they agree."""

import hashlib
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from ling.engine.placement import LOOPBACK, Placement, split
from ling.mesh import Mesh
from ling.settings import Settings, SettingsError

_RENDEZVOUS = timedelta(minutes=5)
_START_UP = timedelta(hours=2)  # one rank may download, load or compile for far longer than another


def lone_mesh(settings: Settings) -> Mesh:
    split(settings, 1)
    return Mesh(device=_device(settings, 0))


def join(settings: Settings, place: Placement, listener: socket.socket | None = None) -> Mesh:
    """`listener` is rank 0's rendezvous socket, if it has been bound already."""
    if place.world == 1:
        return lone_mesh(settings)
    if place.one_node:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if settings.share_gpu:  # NCCL then takes the ranks for separate hosts
        os.environ.update(NCCL_HOSTID=f"rank{place.rank}", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads_for_a_rank(place.local_world))
    store = None if place.launcher == "torchrun" else _store(place, listener)
    dist.init_process_group("gloo", store=store, rank=place.rank, world_size=place.world, timeout=_START_UP)

    # From here on, a rank that refuses to start closes its connections, and the others stop at once.
    tp, ep = split(settings, place.world)
    device = _device(settings, place.local_rank)
    mesh = Mesh(place.rank, tp, ep, device, dist.group.WORLD, dist.group.WORLD, place.one_node, settings.pp)
    require_agreement(mesh, {"--device": device.type, "--pp": settings.pp})
    if device.type == "cuda":
        gpus = _gather_digests(mesh, [torch.cuda.get_device_properties(device).uuid])
        if len(gpus.unique(dim=0)) < place.world and not settings.share_gpu:
            raise SettingsError(
                f"Some of the {place.world} ranks would share a GPU: this one sees {torch.cuda.device_count()}. "
                "Start one rank for each GPU, or pass --share-gpu to test a split."
            )
    # While serving, the watchdog bounds NCCL's waits. Its own time-out would abort without a word.
    backend = "nccl" if device.type == "cuda" else "gloo"
    if settings.pp > 1:
        stage, _ = dist.new_subgroups(tp, timeout=_START_UP, backend=backend)
        pipeline = dist.new_group(backend=backend, timeout=_START_UP)
        return replace(mesh, group=stage, pipeline=pipeline, results=dist.new_group(timeout=_START_UP))
    return replace(mesh, group=dist.new_group(backend=backend, timeout=_START_UP)) if backend == "nccl" else mesh


def threads_for_a_rank(local_world: int) -> int:
    return max(1, min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // local_world))


def end_start_up(mesh: Mesh, seconds: float) -> None:
    """Wait for every rank to be ready; from then on, no wait for another lasts longer than `seconds`."""
    mesh.smallest(0)
    for group in (mesh.control, mesh.group if mesh.device.type == "cpu" else None):
        if group:
            group.set_timeout(timedelta(seconds=seconds))


def require_agreement(mesh: Mesh, facts: Mapping[str, object]) -> None:
    """Refuse to start unless each fact's text is the same on every rank."""
    if mesh.world == 1:
        return
    digests = _gather_digests(mesh, list(facts.values()))
    differs = (digests != digests[0]).any(-1)  # [ranks, facts]
    if differs.any():
        ranks = ", ".join(map(str, differs.any(1).nonzero()[:, 0].tolist()))
        names = ", ".join(name for name, odd in zip(facts, differs.any(0), strict=True) if odd)
        raise SettingsError(
            f"Rank {ranks} and rank 0 disagree on {names}. Start every rank with the same model and settings."
        )


def describe_failure(error: BaseException) -> str:
    """One line that says what went wrong."""
    text = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, MemoryError) or re.search(r"out of memory|can't allocate memory", text):
        return f"Out of memory. Lower --memory-limit or --max-batch-size. ({text})"
    if "gloo" in text or isinstance(error, dist.DistError):
        cause = re.sub(r"^\[.*?\] ", "", text).split(". ")[0]
        return f"Another rank has stopped or does not answer; see its log. ({cause})"
    return text


def _device(settings: Settings, local_rank: int) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SettingsError("--device cuda needs a GPU, and torch sees none. `ling doctor` says why.")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())  # Slurm may show each task only its own
    torch.cuda.set_device(device)
    return device


def _store(place: Placement, listener: socket.socket | None) -> dist.Store:
    """Left to itself, a TCPStore listens on every interface."""
    if place.rank == 0 and not listener:
        try:
            listener = socket.create_server((LOOPBACK if place.one_node else "", place.port))
        except OSError as error:
            raise SettingsError(
                f"The ranks cannot meet on port {place.port} ({os.strerror(error.errno or 0)}). Set MASTER_PORT."
            ) from None
    address = LOOPBACK if place.one_node else place.address
    descriptor = listener.detach() if listener else None
    return dist.TCPStore(address, place.port, place.world, place.rank == 0, _RENDEZVOUS, master_listen_fd=descriptor)


def _gather_digests(mesh: Mesh, values: list[object]) -> torch.Tensor:
    """[ranks, values, 32]"""
    mine = torch.tensor([list(hashlib.sha256(str(value).encode()).digest()) for value in values], dtype=torch.uint8)
    everyone = [torch.empty_like(mine) for _ in range(mesh.world)]
    dist.all_gather(everyone, mine, group=mesh.control)
    return torch.stack(everyone)
