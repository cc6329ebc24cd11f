"""A quick check of the kernels against the PyTorch decoder, on the card at hand."""

from dataclasses import replace

import numpy as np
import torch

from ling.batch import BLOCK_TOKENS, CARRY, SAMPLING, Batch
from ling.engine.gpu.runner import GpuRunner
from ling.model.config import Format, ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.loader import load_weights
from ling.model.sequence import Reader
from ling.settings import Settings

PROMPT, STEPS, TOP = 70, 16, 5
LARGEST_ERROR = 0.05  # rounding gives about 0.01, and a wrong operation 0.3 or more


def check_kernels(config: ModelConfig, quantize: Format | None, device: torch.device | str) -> float:
    """The median error of the likeliest tokens' log-probabilities, on two layers of this shape with random weights."""
    dense_layers = min(config.dense_layers, 1) if config.experts else 2
    config = replace(
        config, layers=2, dense_layers=dense_layers, experts=min(config.experts, 64), vocab_size=4096, tied_head=False
    )
    shard = Shard.of(config, tiled=True)
    weights = load_weights(None, config, shard, device, torch.bfloat16, quantize, random=True)
    weights.embedding.mul_(0.05 / config.embedding_scale)  # or it would drown out the layers
    blocks = -(-(PROMPT + STEPS) // BLOCK_TOKENS)
    decoder = Decoder(config, shard, weights, max_positions=blocks * BLOCK_TOKENS)
    runner = GpuRunner(decoder, 1 + blocks, Settings(max_batch_size=1), config.vocab_size)

    prompt = np.random.default_rng(0).integers(0, config.vocab_size, (1, PROMPT), np.int32)
    zero, table, sampling = np.zeros(1, np.int32), np.arange(1, 1 + blocks, dtype=np.int32)[None], np.zeros(1, SAMPLING)
    sampling[["top_p", "repetition_penalty", "top_logprobs"]] = (1, 1, TOP)
    first = runner.launch(Batch(False, prompt, zero + PROMPT, zero, table, zero, zero + 1, sampling))
    rest = runner.launch(Batch(True, zero[None] + CARRY, zero + 1, zero + PROMPT, table, zero, zero + STEPS, sampling))
    outcomes = first(), rest()

    tokens = [token for outcome in outcomes for token in outcome.tokens[0].tolist()]
    hidden = Reader(decoder, PROMPT + STEPS).read(prompt[0].tolist() + tokens[:-1])
    reference = decoder.logits(hidden[PROMPT - 1 :]).log_softmax(-1).cpu().numpy()
    likeliest = np.concatenate([outcome.scores.top_tokens[0] for outcome in outcomes])
    logprobs = np.concatenate([outcome.scores.top_logprobs[0] for outcome in outcomes])
    error = float(np.median(np.abs(logprobs - np.take_along_axis(reference, likeliest, 1))))
    if not error < LARGEST_ERROR:
        raise RuntimeError(f"The GPU kernels' log-probabilities differ from the PyTorch decoder's by {error:.2f}.")
    return error
