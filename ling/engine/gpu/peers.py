"""Gives each rank's megakernel the addresses of the others' inboxes."""

import logging

import torch
import torch.distributed._symmetric_memory as symmetric_memory

from ling.engine.gpu.binding import kernel_shape
from ling.kernels.decode.host import Peers
from ling.mesh import Mesh
from ling.model.decoder import Decoder

CELL_BYTES = 8

log = logging.getLogger(__name__)


def _reachable(mesh: Mesh) -> bool:
    """Whether every rank's GPU can write to every other's memory."""
    own = mesh.device.index
    visible = [list(str(torch.cuda.get_device_properties(i).uuid).encode()) for i in range(torch.cuda.device_count())]
    gpus = mesh.all_gather(torch.tensor([visible[own]], device=mesh.device), 0).tolist()
    indices = [visible.index(gpu) if gpu in visible else None for gpu in gpus]
    reached = all(i is not None and (i == own or torch.cuda.can_device_access_peer(own, i)) for i in indices)
    return bool(mesh.smallest(int(reached)))


def connect_peers(decoder: Decoder) -> Peers | None:
    """Called by all ranks together. None if some cannot reach another's memory."""
    mesh, shard = decoder.mesh, decoder.shard
    if not mesh.one_node or not _reachable(mesh):
        log.warning("The GPUs cannot reach each other's memory, so NCCL does the sums between the megakernel's parts")
        return None
    region = kernel_shape(decoder.config, shard, decoder.weights).region
    inbox = symmetric_memory.empty(mesh.tp * region, dtype=torch.int64, device=mesh.device)
    inboxes = symmetric_memory.rendezvous(inbox, mesh.control).buffer_ptrs  # type: ignore[arg-type]

    def meet() -> None:
        torch.cuda.synchronize()
        mesh.smallest(0)

    outboxes = [address + shard.rank * region * CELL_BYTES for address in inboxes]
    peers = Peers(shard.rank, shard.experts.start, inbox, outboxes, meet)
    peers.clear()
    return peers


def looped_back(decoder: Decoder) -> Peers:
    """For timing one rank alone: what it sends to a peer lands in its own inbox, as if that peer had sent it."""
    shard = decoder.shard
    region = kernel_shape(decoder.config, shard, decoder.weights).region
    inbox = torch.zeros(shard.tp, region, dtype=torch.int64, device=decoder.rope.device)
    return Peers(shard.rank, shard.experts.start, inbox, [row.data_ptr() for row in inbox], lambda: None)
