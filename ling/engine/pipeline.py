"""One pipeline stage of the PyTorch decoder. Each stage works through the batches in order, on its own thread."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from ling.batch import Batch, Outcome
from ling.engine.ranks import describe_failure
from ling.engine.torch_runner import TorchRunner, blank_outcome
from ling.model.decoder import Decoder
from ling.model.tokens import Tokens
from ling.settings import Settings

_TAG = 0  # messages between two ranks arrive in order, so one is enough

log = logging.getLogger(__name__)


class StageRunner(TorchRunner):
    """A rank passes the residual stream to its counterpart in the next stage. The last stage samples for rank 0.

    The first stage does not know what was sampled, so a batch may not hold CARRY.
    """

    path = "the PyTorch decoder, in pipeline stages"
    verified_tokens = 0

    def __init__(self, decoder: Decoder, blocks: int, settings: Settings, token_count: int) -> None:
        super().__init__(decoder, blocks, settings, token_count)
        self.launches_ahead = decoder.mesh.pp - 1
        self._timeout = timedelta(seconds=settings.rank_timeout)  # a group's own time-out bounds only collectives
        self._thread = ThreadPoolExecutor(1, "stage")

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        stage = self._thread.submit(self._run_stage, batch)

        def collect() -> Outcome:
            outcome, arrivals = stage.result()
            for arrival in arrivals:
                arrival.wait(self._timeout)
            return outcome

        return collect

    def _run_stage(self, batch: Batch) -> tuple[Outcome, list]:
        try:
            return self._compute_stage(batch)
        except Exception as error:  # now, since this rank may not collect again before the others give up
            log.error("This stage failed: %s", describe_failure(error))
            raise

    @torch.inference_mode()
    def _compute_stage(self, batch: Batch) -> tuple[Outcome, list]:
        """The outcome is real on rank 0, once the arrivals that come with it are complete."""
        decoder, mesh = self._decoder, self._decoder.mesh
        link: Any = mesh.pipeline
        results: Any = mesh.results
        self._host_tier.move(batch.transfers)
        tokens = Tokens.from_batch(batch, "cpu")
        residual = decoder.ops.embed(tokens.ids, decoder.weights.embedding)
        if mesh.stage > 0:
            link.recv([residual], mesh.rank - mesh.tp, _TAG).wait(self._timeout)
        branch = decoder.run_layers(residual, tokens, self.cache)
        hidden = decoder.ops.add_norm(residual, branch, decoder.weights.final_norm)  # also completes `residual`
        reporter = mesh.world - mesh.tp
        if mesh.rank >= reporter:
            outcome = self._sample(batch, tokens, hidden)
            if mesh.rank == reporter:
                for part in _parts(outcome):
                    results.send([part], 0, _TAG).wait(self._timeout)
            return outcome, []
        link.send([residual], mesh.rank + mesh.tp, _TAG).wait(self._timeout)
        outcome = blank_outcome(batch)
        return outcome, [results.recv([part], reporter, _TAG) for part in _parts(outcome) if mesh.rank == 0]


def _parts(outcome: Outcome) -> list[torch.Tensor]:
    arrays: list[np.ndarray] = [outcome.tokens, outcome.counts]
    for scores in (outcome.scores, outcome.prompt_scores):
        arrays += vars(scores).values() if scores else []
    return [torch.from_numpy(array) for array in arrays if array.size]
