"""What a kernel's host code needs to know about the GPU that it is launched on."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for compute capability 9.0
    programs: int  # streaming multiprocessors
    shared_bytes: int  # the most shared memory that one block can opt in to


def card(device: torch.device | str) -> Card:
    """The card behind a CUDA device; for any other device, the stand-in that `offline.compiling_for` set up."""
    if torch.device(device).type == "cuda":
        found: Any = torch.cuda.get_device_properties(device)  # its stub lacks the opt-in limit
        return Card(found.major * 10 + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)
    from ling.kernels.offline import stand_in

    return stand_in().card
