"""Estimates a decode step's time, which sizes launches and says whether drafts are worth verifying."""

import torch
from torch import Tensor

from ling.kernels.decode.geometry import MOST_ROWS
from ling.model.config import ModelConfig, Shard
from ling.model.memory import expert_count, resident_experts, step_bytes
from ling.settings import Settings

LAYER_SECONDS = 10e-6  # that a layer takes beyond reading its bytes
ROW_SECONDS = 1e-6  # more for each further row that the megakernel hands over
LAYERED_SECONDS = 12e-6  # more for more rows than the megakernel takes
PCIE_BYTES_PER_SECOND = 50e9


class Pace:
    def __init__(self, config: ModelConfig, shard: Shard, settings: Settings, cache: Tensor) -> None:
        card = torch.cuda.get_device_properties(cache.device)
        bandwidth = card.memory_clock_rate * 1e3 * card.memory_bus_width / 4
        resident = resident_experts(config, shard, 2, settings.quantize, settings.expert_memory)
        missed = 0 if resident is None else 1 - resident / expert_count(shard)
        read = [
            step_bytes(config, shard, 2, settings.quantize, n)
            for n in range(settings.max_batch_size + 1 + MOST_ROWS.value)
        ]
        self._seconds = [
            size / bandwidth
            + (size - read[0]) * missed / PCIE_BYTES_PER_SECOND
            + len(shard.layers) * (LAYER_SECONDS + ROW_SECONDS * min(rows - 1, MOST_ROWS.value))
            for rows, size in enumerate(read)
        ]
        self._layered_seconds = len(shard.layers) * LAYERED_SECONDS
        self._position_seconds = cache[:, 0, :, 0].nbytes / bandwidth

    def fastest_rows(self, streams: int, megakernel_rows: int) -> int:
        """A few streams more than the megakernel takes go faster if they take turns in it."""
        if not 0 < megakernel_rows < streams:
            return streams
        together = streams / (self._seconds[streams] + self._layered_seconds)
        return streams if together >= megakernel_rows / self._seconds[megakernel_rows] else megakernel_rows

    def step_seconds(self, tokens: int, context: int) -> float:
        return self._seconds[tokens] + context * self._position_seconds
