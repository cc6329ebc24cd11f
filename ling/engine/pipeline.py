"""Pipeline stages. Each works through the batches in order, on its own thread, and the last samples for rank 0."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from ling.batch import Batch, Outcome
from ling.engine.ranks import describe_failure
from ling.engine.runner import Runner
from ling.engine.torch_runner import TorchRunner, blank_outcome
from ling.mesh import Mesh
from ling.model.decoder import Decoder
from ling.model.tokens import Tokens
from ling.settings import Settings

_TAG = 0  # messages between two ranks arrive in order, so one is enough

log = logging.getLogger(__name__)


class Stage:
    """Wraps the runner of one stage's layers, whose outcomes are real on the last stage and blank elsewhere.

    The first stage does not know what was sampled, so a batch may not hold CARRY.
    """

    verified_tokens = 0

    def __init__(self, runner: Runner, mesh: Mesh, seconds: float) -> None:
        self.path = f"{runner.path}, in pipeline stages"
        self.prompt_tokens = runner.prompt_tokens
        self.prompt_tokens_beside_streams = runner.prompt_tokens_beside_streams
        self.launches_ahead = mesh.pp - 1
        self.cache = runner.cache
        self._runner, self._mesh = runner, mesh
        self._timeout = timedelta(seconds=seconds)  # a group's own time-out bounds only collectives
        self._thread = ThreadPoolExecutor(1, "stage", torch.get_device_module(mesh.device).set_device, (mesh.device,))

    def rows_per_launch(self, streams: int) -> int:
        return -(-streams // self._mesh.pp)  # so that every stage has a batch

    def steps_per_launch(self, rows: int, context: int) -> int:
        return 1

    def step_seconds(self, tokens: int, context: int) -> float:
        return self._runner.step_seconds(tokens, context)

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        stage = self._thread.submit(self._run, batch)

        def collect() -> Outcome:
            outcome, arrivals = stage.result()
            for arrival in arrivals:
                arrival.wait(self._timeout)
            return outcome

        return collect

    def _run(self, batch: Batch) -> tuple[Outcome, list]:
        """The outcome is real on rank 0, once the arrivals that come with it are complete."""
        mesh = self._mesh
        link: Any = mesh.results
        reporter = mesh.world - mesh.tp
        try:
            outcome = self._runner.launch(batch)()
            if mesh.rank == reporter:
                for part in _parts(outcome):
                    link.send([part.contiguous()], 0, _TAG).wait(self._timeout)
            return outcome, [link.recv([part], reporter, _TAG) for part in _parts(outcome)] if mesh.rank == 0 else []
        except Exception as error:  # now, since this rank may not collect again before the others give up
            log.error("This stage failed: %s", describe_failure(error))
            raise


class TorchStageRunner(TorchRunner):
    """A rank passes the residual stream to its counterpart in the next stage."""

    def __init__(self, decoder: Decoder, blocks: int, settings: Settings, token_count: int) -> None:
        super().__init__(decoder, blocks, settings, token_count)
        self._timeout = timedelta(seconds=settings.rank_timeout)

    def _compute(self, batch: Batch) -> Outcome:
        decoder, mesh = self._decoder, self._decoder.mesh
        link: Any = mesh.pipeline
        tokens = Tokens.from_batch(batch, "cpu")
        residual = decoder.ops.embed(tokens.ids, decoder.weights.embedding)
        if mesh.stage > 0:
            link.recv([residual], mesh.rank - mesh.tp, _TAG).wait(self._timeout)
        branch = decoder.run_layers(residual, tokens, self.cache)
        hidden = decoder.ops.add_norm(residual, branch, decoder.weights.final_norm)  # also completes `residual`
        if mesh.stage == mesh.pp - 1:
            return self._sample(batch, tokens, hidden)
        link.send([residual], mesh.rank + mesh.tp, _TAG).wait(self._timeout)
        return blank_outcome(batch)


def _parts(outcome: Outcome) -> list[torch.Tensor]:
    arrays: list[np.ndarray] = [outcome.tokens, outcome.counts]
    for scores in (outcome.scores, outcome.prompt_scores):
        arrays += vars(scores).values() if scores else []
    return [torch.from_numpy(array) for array in arrays if array.size]
