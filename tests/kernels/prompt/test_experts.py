import pytest
import torch

from ling.kernels.card import card
from ling.kernels.prompt import residual
from ling.model.config import Shard
from ling.model.decoder import Layer
from ling.model.gpu_ops import GpuOps, GpuTokens
from ling.model.loader import load_weights
from ling.model.torch_ops import TorchOps

from .common import REAL_GPU, in_store, on_hopper, relative_errors, shape


def begun(config, shard, live, device, addresses=None):
    ops = GpuOps(config, shard, torch.zeros(1, dtype=torch.int32, device=device), addresses)
    seats = torch.tensor([live, *range(live), *[-1] * 4], dtype=torch.int32, device=device)
    ops.begin(GpuTokens(seats, seats, *[None] * 6))
    return ops


def randn(*size, device, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(device)


def chosen_weights(routes, experts):
    """[tokens, experts] from the experts' lists."""
    table = routes.weights.new_zeros(len(routes.weights), experts)
    for expert, count in enumerate(routes.counts[:experts].tolist()):
        members = routes.members[expert, :count]
        table[members // routes.weights.shape[1], expert] = routes.weights.flatten()[members]
    return table


@on_hopper
@pytest.mark.parametrize(("name", "experts"), [("ling-mini", 256), ("granite", 40)])
def test_routing_matches_pytorch_and_skips_padding(gpu, name, experts):
    config = shape(name, experts=experts, hidden=128)
    x, router = randn(24, 128, device=gpu).bfloat16(), (randn(experts, 128, device=gpu, seed=1) / 8).bfloat16()
    x[20:] = torch.nan
    # With every rank negative, a dropped group would win if it were masked with zero.
    bias = randn(experts, device=gpu, seed=2) / 10 - 2 if config.router_bias else None
    routes = begun(config, Shard.of(config), 20, gpu).route(x, router, bias, shared=True)
    chosen, weights = TorchOps(config, Shard.of(config)).route(x[:20], router, bias)
    expected = weights.new_zeros(24, experts).scatter_(1, chosen.long(), weights)
    torch.testing.assert_close(chosen_weights(routes, experts), expected, rtol=1e-4, atol=0)
    assert routes.counts[-1] == 20 and not routes.weights[20:].any()


@on_hopper
def test_a_token_that_is_not_a_number_still_takes_distinct_experts(gpu):
    config = shape("ling-mini", experts=256, hidden=128)
    x, router = torch.full((2, 128), torch.nan, device=gpu).bfloat16(), randn(256, 128, device=gpu).bfloat16()
    routes = begun(config, Shard.of(config), 2, gpu).route(x, router, torch.zeros(256, device=gpu), shared=True)
    assert routes.counts[:256].sum() == 16 and routes.counts[:256].max() <= 2


@on_hopper
@pytest.mark.parametrize("tokens", [20, 100, 400, 1000, 3000] if REAL_GPU else [20])
@pytest.mark.parametrize(
    ("quantize", "tp", "ep"), [("int8", 2, 2), *([(None, 1, 1), ("int4", 2, 1), ("fp8", 1, 1)] * REAL_GPU)]
)
def test_a_ranks_share_of_the_experts(gpu, tokens, quantize, tp, ep):
    widths = {} if REAL_GPU else dict(hidden=128, heads=2, expert_width=128, shared_width=128, experts=16)
    config = shape("ling-mini", layers=1, dense_layers=0, vocab_size=32, **widths)
    shard = Shard.of(config, tp, ep, rank=tp - 1, tiled=True)
    layer = Layer.of(load_weights(None, config, shard, gpu, torch.bfloat16, quantize, random=True), 0, 0)
    layer.router_bias[-1] = 10  # everyone takes this expert, so its list is longer than a tile
    x = randn(tokens, config.hidden, device=gpu).bfloat16()
    arguments = (x, layer.router, layer.router_bias, layer.experts, layer.mlp)
    actual, again = (residual.summed(card(gpu), begun(config, shard, tokens, gpu).moe(*arguments)) for _ in range(2))
    assert torch.equal(actual, again)
    errors = relative_errors(actual, TorchOps(config, shard).moe(*arguments))
    assert (errors > 0.015).sum() <= tokens // 400  # a near tie may go either way


@pytest.mark.parametrize("tokens", [3, 200, 700, 3000] if REAL_GPU else [24])
@pytest.mark.parametrize(("gpu", "quantize"), [({"capability": 86}, None), ({}, "fp8")], indirect=["gpu"])
def test_experts_found_through_a_table_give_the_same_bits(gpu, tokens, quantize):
    config = shape("ling-mini", layers=1, dense_layers=0, vocab_size=32)
    shard = Shard.of(config, tiled=True)
    weights = load_weights(None, config, shard, gpu, torch.bfloat16, quantize, random=True)
    layer, x = Layer.of(weights, 0, 0), randn(tokens, config.hidden, device=gpu).bfloat16()
    host, store = in_store(weights.experts, gpu)
    host.map(lambda part: part[:, 0].zero_())  # the first expert is on the device, and must be read there

    def result(experts, addresses=None):
        ops = begun(config, shard, tokens, gpu, addresses)
        return residual.summed(card(gpu), ops.moe(x, layer.router, layer.router_bias, experts, layer.mlp))

    layer.router_bias[0] = 10
    assert torch.equal(result(host[0], store.addresses), result(layer.experts))
