"""The megakernel beside the PyTorch decoder, on the same weights and the same random cache."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from ling.batch import BLOCK_TOKENS
from ling.engine.gpu.binding import device_sampler, megakernel
from ling.kernels.decode.arguments import ROW
from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.kv_cache import allocate_kv_cache, encode_kv
from ling.model.loader import load_weights
from ling.model.sampler import SlotState
from ling.model.tokens import Tokens
from tests.fixtures.make_tiny import CONFIG

SHAPES = Path(__file__).parents[2] / "fixtures" / "shapes"
SLOTS = 20
POSITIONS = 32768
RAGGED = [0, 1, 15, 16, 63, 64, 65, 200, 31, 127, 128, 300, 7, 48, 90, 450]
LONG = [2047, 2048, 9000, 32767, 700, 3, 5000, 64, *RAGGED[:8]]
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the simulator")


def config_of(name, **changes):
    if name == "tiny":
        return replace(ModelConfig.from_dict({**CONFIG, "eos_token_id": 0}), **changes)
    return replace(ModelConfig.from_folder(SHAPES / name), **changes)


def random_decoder(config, device, quantize=None, largest=None, shard=None):
    """Norms are not 1, and the embedding is small, so that a mistake anywhere moves the logits."""
    torch.manual_seed(0)
    shard = shard or Shard.of(config, tiled=True)
    weights = load_weights(None, config, shard, device, torch.bfloat16, quantize, random=True)
    for norm in (weights.attention_norm, weights.mlp_norm, weights.final_norm, weights.qk_norm):
        if norm is not None:
            norm.uniform_(0.5, 2.0)
    embedding = weights.embedding * (0.05 / config.embedding_scale)
    if largest:
        embedding[:, 7] = largest
    return Decoder(config, shard, replace(weights, embedding=embedding), max_positions=POSITIONS)


def greedy_rows(tokens, positions, budgets=1):
    rows = np.zeros(len(tokens), ROW)
    rows["token"], rows["position"], rows["budget"] = tokens, positions, budgets
    rows["slot"] = SLOTS - 1 - np.arange(len(rows))
    rows["top_p"] = rows["repetition_penalty"] = 1
    return rows


def error(got, want):
    """Relative, for each row."""
    got, want = got.float().flatten(1), want.float().flatten(1)
    return (got - want).norm(dim=1) / want.norm(dim=1)


class Rig:
    def __init__(self, decoder, contexts, room=1, int8_cache=False, **options):
        """Row r holds contexts[r] random positions in scattered blocks, and NaN in the room after them."""
        self.decoder, self.config, self.device = decoder, decoder.config, decoder.rope.device
        self.contexts = np.array(contexts)
        random = np.random.default_rng(len(contexts))
        needed = -(-(self.contexts + room) // BLOCK_TOKENS)
        blocks = np.split(1 + random.permutation(needed.sum()), needed.cumsum()[:-1])
        self.tables = np.array([np.pad(row, (0, needed.max() - len(row))) for row in blocks], np.int32)
        self.cache = allocate_kv_cache(self.config, decoder.shard, 1 + needed.sum(), self.device, torch.bfloat16)
        self.cache.normal_()[:, 0] = torch.nan
        for row, context in zip(blocks, contexts, strict=True):
            self.cache[:, row[context // BLOCK_TOKENS], :, context % BLOCK_TOKENS :] = torch.nan
        if int8_cache:
            beyond, self.cache = self.cache.isnan().flatten(4).any(-1), encode_kv(self.cache.nan_to_num())
            self.cache[beyond] = -1  # whose scales are NaN
        self.tokens = random.integers(0, self.config.vocab_size, len(contexts))
        self.state = SlotState(SLOTS, self.config.vocab_size, self.device)
        sampler = device_sampler(self.state, self.config.vocab_size, POSITIONS)
        self.kernel = megakernel(decoder, sampler, 16, int8_cache, **options)

    def describe(self, rows, tables=None):
        steps = 1 if self.kernel.variants[0].verifies else int(rows["budget"].max())
        self.kernel.launches.describe(rows, steps, self.tables if tables is None else tables)

    def collect(self):
        """Results [rows, steps] and logits [steps, rows, vocabulary]."""
        results, _ = self.kernel.launches.fetch()
        logits = self.kernel.logits[: results.size, : self.config.vocab_size].clone()
        logits.sum().item()  # waits for the device
        return results.copy(), logits.view(*results.shape[::-1], -1)

    def launch(self, rows, tables=None):
        self.describe(rows, tables)
        self.kernel.run(len(rows), self.cache)
        return self.collect()

    def step(self):
        return self.launch(greedy_rows(self.tokens, self.contexts))

    def batch(self, tokens, positions):
        fields = (tokens, positions, np.arange(len(tokens) + 1), positions + 1, self.tables)
        return Tokens(*(torch.tensor(field, dtype=torch.int32, device=self.device) for field in fields))

    def reference(self, tokens, positions, cache):
        return self.decoder.logits(self.decoder.forward(self.batch(tokens, positions), cache))

    def mail(self, name, rows, width, dtype=torch.bfloat16):
        """What the last layer left in a mailbox."""
        geometry = self.kernel.variant(len(self.contexts))
        words = self.kernel.mail[geometry.rows][getattr(geometry.mail, name) :].view(torch.int32)[::2]
        return words[: rows * width * dtype.itemsize // 4].contiguous().view(dtype).view(rows, width)
