"""The megakernel's branches launched alone, against the whole kernel."""

import pytest
import torch

from ling.engine.gpu.binding import megakernel_parts
from ling.model.config import Shard
from tests.kernels.decode.rig import RAGGED, Rig, config_of, error, greedy_rows, on_gpu, random_decoder


def through_parts(rigs, rows, step, tokens, at_once):
    """The final residual stream, when each rig is a rank and their parts are summed after every launch."""
    weights, config = rigs[0].decoder.weights, rigs[0].config
    stream = weights.embedding[tokens].float() * config.embedding_scale
    kernels = [megakernel_parts(rig.decoder, rig.kernel.sampler, 16) for rig in rigs]
    for rig, kernel in zip(rigs, kernels, strict=True):
        rig.describe(rows)
        kernel.step.fill_(step)
    for first in range(0, 2 * config.layers, at_once):
        parts = [stream.clone() for _ in rigs]
        for rig, kernel, part in zip(rigs, kernels, parts, strict=True):
            kernel.run_part(part, rig.cache, range(first, first + at_once))
        stream = sum(parts)
    return stream


def logits_of(decoder, stream):
    return decoder.logits(decoder.ops.add_norm(stream, None, decoder.weights.final_norm).bfloat16())


CASES = [
    pytest.param(
        config_of("tiny", layers=2, dense_width=256, shared_width=128), "int4", 3, {"programs": 5, "bounds": True}
    ),
    *[
        pytest.param(config_of("ling-mini", layers=3), quantize, rows, {}, marks=on_gpu)
        for quantize, rows in (("int4", 1), (None, 7), ("int4", 16))
    ],
]
cases = pytest.mark.parametrize(("config", "quantize", "count", "gpu"), CASES, indirect=["gpu"])


@cases
def test_parts_give_the_bits_of_the_whole_kernel(gpu, config, quantize, count):
    """In a launch's second step, which the first row's budget does not reach unless it is alone."""
    rig = Rig(random_decoder(config, gpu, quantize), RAGGED[-count:], room=2)
    rows = greedy_rows(rig.tokens, rig.contexts, 2)
    rows["budget"][: count > 1] = 1
    results, _ = rig.launch(rows)
    live = rows["budget"] == 2
    last_hidden, cache = rig.mail("hidden", live.sum(), config.hidden).clone(), rig.cache.clone()
    for at_once in (1, 2 * config.layers):
        stream = through_parts([rig], rows, 1, results["token"][:, 0], at_once)
        assert torch.equal(stream[live].bfloat16(), last_hidden)
        assert torch.equal(rig.cache.view(torch.int16), cache.view(torch.int16))


@cases
def test_two_ranks_parts_add_up(gpu, config, quantize, count):
    whole = Rig(random_decoder(config, gpu, quantize), RAGGED[-count:])
    shards = [Shard.of(config, 2, 2, rank, tiled=True) for rank in range(2)]
    ranks = [Rig(random_decoder(config, gpu, quantize, shard=shard), RAGGED[-count:]) for shard in shards]
    for rig, shard in zip(ranks, shards, strict=True):
        rig.cache.copy_(whole.cache[:, :, list(shard.kv_heads)])
    stream = through_parts(ranks, greedy_rows(whole.tokens, whole.contexts), 0, whole.tokens, 1)
    expected = whole.reference(whole.tokens, whole.contexts, whole.cache)
    assert error(logits_of(whole.decoder, stream), expected).median() < 0.015
