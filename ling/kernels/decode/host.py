"""The host's side of the sampler and the megakernel: buffers, variants and launches. Nothing here waits for the GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ling.kernels.card import card
from ling.kernels.decode.arguments import HEADER, RESULT, ROW, Constants, Model, Sampler
from ling.kernels.decode.geometry import (
    LAUNCH_REGISTERS,
    LAUNCH_WARPS,
    MOST_ROWS,
    RECORD_CELLS,
    TAGS_PER_STEP,
    TILE_ROWS,
    Geometry,
    Probe,
    Shape,
    Vocabulary,
    plan_geometry,
)
from ling.kernels.decode.part import decode_part
from ling.kernels.decode.sampling import WARPS_ALONE, sample_rows
from ling.kernels.decode.step import decode_steps

ROW_VARIANTS = (1, 8, MOST_ROWS.value)
MOST_STEPS = 32  # in one launch
LOGIT_ROWS = 128  # a launch keeps the logits of every step, so steps x rows is at most this
LAUNCHES_IN_FLIGHT = 4
NO_TOKEN = -1
_TEAMS = 4  # of programs when sampling alone, which gives each of 64 rows warps of its own
_LAST_TAG = 2**31 - 2 * MOST_STEPS * TAGS_PER_STEP.value
# Fused multiply-adds are written out, so that every variant rounds alike. A cooperative launch has all programs
# resident at once, which their waits on each other need.
OPTIONS = {"enable_fp_fusion": False, "launch_cooperative_grid": True, "maxnreg": LAUNCH_REGISTERS.value}


class Launches:
    """Describes one launch after another to the device, and brings their results back."""

    def __init__(self, device: torch.device, most_rows: int, table_width: int) -> None:
        words = HEADER.itemsize + max(most_rows, MOST_ROWS.value) * (ROW.itemsize + MOST_STEPS * RESULT.itemsize)
        words = words // 4 + max(ROW_VARIANTS) * table_width
        self.device = device
        self.words = torch.zeros(words, dtype=torch.int32, device=device)
        pinned = device.type == "cuda"
        self._staging = cycle(torch.zeros(LAUNCHES_IN_FLIGHT, words, dtype=torch.int32, pin_memory=pinned).unbind())
        self.expert_reads = self.words[HEADER.names.index("expert_reads")]  # type: ignore[union-attr]
        self.on_wrap: list[Callable[[], object]] = []
        self.next_tag = TAGS_PER_STEP.value

    def mailbox(self, cells: int) -> Tensor:
        mailbox = torch.zeros(cells, dtype=torch.int64, device=self.device)
        self.on_wrap.append(mailbox.zero_)
        return mailbox

    def describe(
        self, rows: NDArray[np.void], steps: int, tables: NDArray[np.int32] | None = None, masked: bool = False
    ) -> None:
        """Queues the description that the next kernels read. The sampler alone needs no block `tables`."""
        if self.next_tag > _LAST_TAG:  # tags start again, so no cell may keep an old one
            for clear in self.on_wrap:
                clear()
            self.next_tag = TAGS_PER_STEP.value
        first_row = HEADER.itemsize // 4
        results = first_row + rows.nbytes // 4
        first_table = results + len(rows) * steps * RESULT.itemsize // 4
        tables = np.zeros((0, 0), np.int32) if tables is None else tables
        end = first_table + tables.size
        self._host = next(self._staging)
        words = self._host.numpy()
        words[:first_row] = (self.next_tag, len(rows), steps, results, first_table, tables.shape[1], masked, 0)
        words[first_row:results] = rows.view(np.int32)
        words[results:first_table] = NO_TOKEN
        words[first_table:end] = tables.ravel()
        self.words[:end].copy_(self._host[:end], non_blocking=True)
        self.next_tag += steps * TAGS_PER_STEP.value
        self._results, self._shape = slice(results, first_table), (len(rows), steps)

    def fetch(self) -> tuple[NDArray[np.void], NDArray[np.int32]]:
        """RESULT [rows, steps], and `expert_reads` [1].

        They are filled when the stream gets here, and lent until LAUNCHES_IN_FLIGHT more have been described.
        """
        self._host[: self._results.stop].copy_(self.words[: self._results.stop], non_blocking=True)
        words = self._host.numpy()
        header = words[: HEADER.itemsize // 4].view(HEADER)
        return words[self._results].view(RESULT).reshape(self._shape), header["expert_reads"]


class DeviceSampler:
    def __init__(
        self, launches: Launches, last_token: Tensor, stopped: Tensor, marks: Tensor, bias: Tensor, token_count: int
    ) -> None:
        slots, size = marks.shape
        rows = max(slots, MOST_ROWS.value)  # drafts are rows that share a slot
        device = launches.device
        self.launches = launches
        self.vocabulary = Vocabulary.of(size, min(size, token_count), card(device).programs)
        team = max(1, self.vocabulary.programs // _TEAMS)
        self._constants, self._grid = (
            Constants(replace(self.vocabulary, programs=team)),
            (self.vocabulary.programs // team * team,),
        )
        self.padded = self.vocabulary.tiles * TILE_ROWS.value
        self.arguments = Sampler(
            last_token,
            stopped,
            marks,
            bias,
            masks=torch.zeros(slots, (size + 31) // 32, dtype=torch.int32, device=device),
            scratch=torch.empty(rows, 2, self.padded, device=device),
            records=launches.mailbox(rows * 2 * RECORD_CELLS.value * self.vocabulary.programs),
        )

    def set_masks(self, masks: NDArray[np.int32]) -> None:
        source = torch.from_numpy(masks)
        source = source.pin_memory() if self.launches.device.type == "cuda" else source
        self.arguments.masks[: len(masks)].copy_(source, non_blocking=True)

    def sample(self, logits: Tensor, step: int, compile_only: bool = False) -> Any:
        """One step of the described launch, from float32 `logits` [rows, vocabulary]."""
        arguments = (self.launches.words, self.arguments, logits, logits.stride(0), step, self._constants)
        return sample_rows.run(*arguments, grid=self._grid, warmup=compile_only, num_warps=WARPS_ALONE.value, **OPTIONS)


@dataclass(frozen=True)
class Peers:
    """How a rank reaches the others. An inbox is `ranks` regions of zeroed cells, one for each sender."""

    rank: int
    first_expert: int
    inbox: Tensor
    outboxes: list[int]  # the address of this rank's region in each rank's inbox
    meet: Callable[[], object]  # returns once every rank has called it and its device is idle

    def table(self) -> Tensor:
        words = [self.rank, self.first_expert, self.inbox.data_ptr(), *self.outboxes]
        return torch.tensor(words, dtype=torch.int64, device=self.inbox.device)

    def clear(self) -> None:
        self.inbox.zero_()
        self.meet()  # or a peer's first new cell could land before the zeros


class Megakernel:
    """The variants of the megakernel that fit the card, for up to `most_rows` rows."""

    def __init__(
        self,
        shape: Shape,
        model: Model,
        sampler: DeviceSampler,
        most_rows: int,
        peers: Peers | None = None,
        probe: Probe = None,
        verifies: bool = False,
        variants: Sequence[int] = ROW_VARIANTS,
    ) -> None:
        self.model, self.sampler, self.launches = model, sampler, sampler.launches
        found = card(self.launches.device)
        self.variants: list[Geometry] = []
        for rows in variants:
            geometry = plan_geometry(
                shape, sampler.vocabulary, rows, found.capability, found.shared_bytes, probe, verifies
            )
            if geometry and self.most_rows < most_rows:
                self.variants.append(geometry)
        self.mail = {geometry.rows: self.launches.mailbox(geometry.mail.end) for geometry in self.variants}
        self._constants = {geometry.rows: Constants(geometry) for geometry in self.variants}
        self.logits = torch.empty(
            MOST_ROWS.value if verifies else LOGIT_ROWS, sampler.padded, device=self.launches.device
        )
        self._peers = peers.table() if peers else self.launches.mailbox(1)
        if peers:
            self.launches.on_wrap.append(peers.clear)

    @property
    def most_rows(self) -> int:
        return self.variants[-1].rows if self.variants else 0

    def variant(self, rows: int) -> Geometry:
        return next(geometry for geometry in self.variants if geometry.rows >= rows)

    def arguments(self, rows: int, cache: Tensor, out: Tensor) -> tuple[Any, ...]:
        size = self.variant(rows).rows
        weights = (self.launches.words, self.model, cache, cache.stride(0))
        return (*weights, self.sampler.arguments, out, self.mail[size], self._peers, self._constants[size])

    def compile(self, rows: int, cache: Tensor) -> None:
        self.run(rows, cache, compile_only=True)

    def run(self, rows: int, cache: Tensor, compile_only: bool = False) -> Any:
        """The described launch. Row r's logits of step s go to `logits[s * rows + r]`."""
        return self._launch(decode_steps, self.arguments(rows, cache, self.logits), compile_only)

    def _launch(self, kernel: Any, arguments: tuple[Any, ...], compile_only: bool) -> Any:
        grid = (self.sampler.vocabulary.programs,)
        return kernel.run(*arguments, grid=grid, warmup=compile_only, num_warps=LAUNCH_WARPS, **OPTIONS)


class MegakernelParts(Megakernel):
    """For a rank that cannot run whole steps: it has only some layers, or cannot reach its peers' memory."""

    def __init__(
        self, shape: Shape, model: Model, sampler: DeviceSampler, most_rows: int, rank: int, first_expert: int
    ) -> None:
        super().__init__(replace(shape, ranks=1), model, sampler, most_rows)
        self._peers = torch.tensor([rank, first_expert], device=self.launches.device)
        self.step = torch.zeros(1, dtype=torch.int32, device=self.launches.device)  # of the described launch

    def compile(self, rows: int, cache: Tensor) -> None:
        self.run_part(self.logits[:rows], cache, range(0), compile_only=True)

    def run_part(self, stream: Tensor, cache: Tensor, branches: range, compile_only: bool = False) -> Any:
        """Leaves this rank's part of the new residual stream in `stream`, float32 [rows, hidden]."""
        arguments = (*self.arguments(len(stream), cache, stream), self.step, branches.start, branches.stop)
        return self._launch(decode_part, arguments, compile_only)
