"""Keeps every rank's pin files in step with rank 0's pinned prompts."""

import logging
from concurrent.futures import Future

import torch.distributed as dist

from ling.batch import BLOCK_TOKENS
from ling.cache import KVCacheManager
from ling.cache.pin_files import PinFiles, split_keys
from ling.chat_utils import Pin
from ling.mesh import Mesh

log = logging.getLogger(__name__)


def record_pin(files: PinFiles, pin: Pin) -> Future[None]:
    keys = split_keys(pin.keys.tobytes())
    return files.save(keys, pin.blocks) if len(pin.blocks) else files.remove(keys[-1])


def restore_pins(files: PinFiles, cache: KVCacheManager, mesh: Mesh) -> None:
    """Pin each saved prompt of which every rank has a good file. Each rank's empty `cache` picks the same blocks."""
    names = [files.names()]
    if mesh.world > 1:
        dist.broadcast_object_list(names, 0, mesh.control)
    for name in names[0]:
        saved = files.read(name)
        if not mesh.smallest(int(saved is not None)) or not saved:
            if saved:
                log.warning("Skipped the pinned prompt %s: another rank has no good file of it", name)
        elif blocks := cache.pin_saved(saved[0]):
            files.restore(blocks, saved[1])
            log.info("Loaded a pinned prompt of %d tokens", len(blocks) * BLOCK_TOKENS)
        else:
            log.warning("Skipped the pinned prompt %s: pinned prompts may take at most half of the KV cache", name)
