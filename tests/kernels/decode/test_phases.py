"""Each phase of one layer, given the kernel's own input to it, against the PyTorch operation."""

import pytest
import torch
import torch.nn.functional as F

from ling.model.config import GATE_RUN
from ling.model.kv_cache import decode_kv
from tests.kernels.decode.rig import LONG, RAGGED, Rig, config_of, error, on_gpu, random_decoder

TOLERANCE = 0.012  # a few roundings to bf16


def activations(ops, x, mlp):
    gate, up = ops.linear(x, mlp.gate_up).float().view(len(x), -1, 2, GATE_RUN).unbind(2)
    return (F.silu(gate) * up).flatten(1)


def check_experts(rig, x):
    """Returns the experts' branch. Routing is judged on the kernel's own scores, as near ties may fall either way."""
    config, ops, layer, rows = rig.config, rig.decoder.ops, rig.decoder.layers[0], len(x)
    scores = rig.mail("scores", rows, config.experts, torch.float32).view(rows, -1, 32).mT.flatten(1)
    logits = scores if config.router == "softmax" else scores.double().logit().float()
    assert error(logits, F.linear(x.float(), layer.router.float())).max() < TOLERANCE
    chosen, weights = ops.route(logits, torch.eye(config.experts, device=x.device), layer.router_bias)
    pairs = sorted((expert, row, k) for row in range(rows) for k, expert in enumerate(chosen[row].tolist()))
    want = torch.cat([activations(ops, x[row, None], layer.experts[e]) * weights[row, k] for e, row, k in pairs])
    assert error(rig.mail("activations", len(pairs), config.expert_width), want).max() < 2 * TOLERANCE
    return ops.experts(x, chosen, weights, layer.experts)


def check_layer(rig):
    config, decoder, rows = rig.config, rig.decoder, len(rig.contexts)
    ops, layer, cache = decoder.ops, decoder.layers[0], rig.cache.clone()
    results, logits = rig.step()
    batch = rig.batch(rig.tokens, rig.contexts)

    residual = ops.embed(batch.ids, decoder.weights.embedding)
    qkv = rig.mail("qkv", rows, layer.qkv.shape[0])
    assert error(qkv, ops.linear(ops.add_norm(residual, None, layer.attention_norm), layer.qkv)).max() < TOLERANCE

    attended = rig.mail("attended", rows, config.heads * config.head_dim)
    before = cache.clone()
    assert error(attended, ops.attend(qkv, layer.qk_norm, decoder.rope, cache[0], batch)).max() < TOLERANCE
    written = (before.view(torch.int16) != cache.view(torch.int16)).flatten(4).any(-1)
    assert written.sum() == rows * config.kv_heads
    assert error(decode_kv(rig.cache[written]), decode_kv(cache[written])).max() < TOLERANCE
    assert torch.equal(rig.cache[~written].view(torch.int16), before[~written].view(torch.int16))

    ops.add_norm(residual, ops.linear(attended, layer.output), layer.mlp_norm)
    middle = rig.mail("middle", rows, config.hidden)
    assert error(middle, residual).max() < TOLERANCE

    x = ops.add_norm(middle.float(), None, layer.mlp_norm)
    branch = check_experts(rig, x) if layer.experts else 0
    if layer.mlp:
        want = activations(ops, x, layer.mlp)
        got = rig.mail("dense", rig.kernel.variant(rows).rows, want.shape[1])
        if layer.experts:  # the shared expert's are in the order of tiles
            got = got.view(-1, len(got), GATE_RUN).transpose(0, 1).flatten(1)
        assert error(got[:rows], want).max() < 2 * TOLERANCE
        branch = branch + ops.mlp(x, layer.mlp)
    hidden = rig.mail("hidden", rows, config.hidden)
    assert error(hidden, residual + config.branch_scale * branch).max() < TOLERANCE

    want = decoder.logits(ops.add_norm(hidden.float(), None, decoder.weights.final_norm))
    assert error(logits[0], want).max() < TOLERANCE
    assert results["token"][:, 0].tolist() == logits[0].argmax(1).tolist()
    best = logits[0].log_softmax(1).amax(1).cpu()
    assert torch.allclose(torch.tensor(results["logprob"][:, 0]), best, atol=1e-4)


def one_layer(name, **changes):
    return config_of(name, **{"layers": 1, "dense_layers": int(name == "smollm2"), **changes})


@pytest.mark.parametrize(
    ("config", "quantize", "int8_cache", "rows", "gpu"),
    [
        (one_layer("ling-mini", experts=64, vocab_size=1000), "int4", False, 1, {"programs": 12, "bounds": True}),
        (one_layer("tiny", experts=256), "fp8", True, 11, {"programs": 20, "bounds": True}),
        (one_layer("granite", vocab_size=515), None, True, 5, {"capability": 86, "programs": 17, "bounds": True}),
        (one_layer("smollm2", vocab_size=512), "int8", False, 3, {"programs": 7, "bounds": True}),
    ],
    ids=["ling", "tiny", "granite", "smollm2"],
    indirect=["gpu"],
)
def test_phases(gpu, config, quantize, int8_cache, rows):
    check_layer(Rig(random_decoder(config, gpu, quantize), RAGGED[-rows:], int8_cache=int8_cache))


@on_gpu
@pytest.mark.parametrize(
    ("name", "quantize", "int8_cache"),
    [
        ("ling-mini", None, False),
        ("ling-mini", "int4", False),
        ("ling-mini", "fp8", True),
        ("ling-flash", "int4", False),
        ("granite", "int8", True),
        ("smollm2", None, False),
    ],
)
def test_phases_at_real_sizes(name, quantize, int8_cache):
    decoder = random_decoder(one_layer(name), "cuda", quantize)
    for rows in (1, 16):
        rig = Rig(decoder, LONG[-rows:] if rows > 1 else [20000], int8_cache=int8_cache)
        if rows <= rig.kernel.most_rows:
            check_layer(rig)
