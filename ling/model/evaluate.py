"""How well a model predicts a text, and how far two precisions of it differ."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from ling.model.decoder import Decoder, Ops
from ling.model.matrix import Matrix
from ling.model.sequence import Reader

_CHUNK_TOKENS = 1024  # through the layers at once
_CHUNK_LOGITS = 2**24


@dataclass(frozen=True)
class Predictions:
    """All that is needed to give a text's logits again, so that the rest of the model can be freed."""

    hidden: Tensor  # [tokens, hidden], on the CPU
    targets: Tensor  # [tokens]
    head: Matrix
    ops: Ops
    vocab_size: int

    def logprobs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """A few tokens at a time: the log-probabilities of every token, and of those that came next."""
        step, device = max(1, _CHUNK_LOGITS // self.vocab_size), self.head.data.device
        for hidden, targets in zip(self.hidden.split(step), self.targets.split(step), strict=True):
            logprobs = self.ops.head(hidden.to(device).float(), self.head)[:, : self.vocab_size].log_softmax(-1)
            yield logprobs, logprobs.gather(1, targets.to(device)[:, None])[:, 0]


@dataclass(frozen=True)
class Comparison:
    perplexity: float
    baseline_perplexity: float
    mean_kl: float  # of the model from the baseline, in nats a token
    mean_kl_error: float  # standard error, as if tokens were independent
    median_kl: float
    p99_kl: float
    top_token_agreement: float


def cut_windows(tokens: Sequence[int], window: int) -> list[Sequence[int]]:
    """Runs that overlap by one token, so that every token but the first is predicted once, from up to `window`."""
    return [tokens[start : start + window + 1] for start in range(0, len(tokens) - 1, window)]


def predict(
    decoder: Decoder, windows: Sequence[Sequence[int]], label: str, cache_dtype: torch.dtype | None = None
) -> Predictions:
    targets = torch.tensor([token for window in windows for token in window[1:]])
    hidden = []
    with tqdm(desc=label, total=len(targets), unit="token", delay=1, mininterval=1) as bar:
        for window in windows:
            inputs = window[:-1]
            reader = Reader(decoder, len(inputs), cache_dtype)
            for start in range(0, len(inputs), _CHUNK_TOKENS):
                hidden.append(reader.read(inputs[start : start + _CHUNK_TOKENS]).cpu())
                bar.update(len(hidden[-1]))
    return Predictions(torch.cat(hidden), targets, decoder.weights.head, decoder.ops, decoder.config.vocab_size)


def perplexity(predictions: Predictions) -> float:
    return _perplexity(torch.cat([scores for _, scores in predictions.logprobs()]))


def compare(model: Predictions, baseline: Predictions) -> Comparison:
    parts = [
        torch.stack((scores, base_scores, (base.exp() * (base - own)).sum(-1), own.argmax(-1) == base.argmax(-1)))
        for (own, scores), (base, base_scores) in zip(model.logprobs(), baseline.logprobs(), strict=True)
    ]
    scores, base_scores, kl, agrees = torch.cat(parts, 1).cpu().double()
    return Comparison(
        perplexity=_perplexity(scores),
        baseline_perplexity=_perplexity(base_scores),
        mean_kl=float(kl.mean()),
        mean_kl_error=float(kl.std(correction=0)) / math.sqrt(len(kl)),
        median_kl=float(kl.median()),
        p99_kl=float(kl.sort().values[math.ceil(0.99 * len(kl)) - 1]),
        top_token_agreement=float(agrees.mean()),
    )


def _perplexity(scores: Tensor) -> float:
    return float(scores.double().mean().neg().exp())
