import pytest
import torch
import torch.nn.functional as F

from ling.kernels.card import card
from ling.kernels.prompt import gemm, tiles
from ling.model.matrix import Matrix
from tests.model.support import quantize_matrix

from .common import on_both, on_hopper, relative_errors


def random_matrix(outputs, inputs, bits, device, floating=False):
    weights = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(bits)).bfloat16()
    matrix = Matrix(16, weights) if bits == 16 else quantize_matrix(weights, bits, floating=floating)
    if floating:  # a scale of its own for every eight rows of a block
        matrix.scales.mul_(1 + torch.arange(matrix.scales.numel() // 2).view(outputs // 16, -1, 2).repeat(1, 1, 2) / 7)
    matrix = matrix.to(device)
    packed = gemm.Packed(matrix.data, matrix.scales, bits, outputs, inputs, floating)
    return packed, matrix.dequantize().bfloat16().float()


@on_both
@pytest.mark.parametrize(("bits", "floating"), [(4, False), (8, False), (8, True)])
def test_every_weight_is_dequantised_exactly(gpu, bits, floating):
    packed, weights = random_matrix(80, 128, bits, gpu, floating)
    identity = torch.eye(128, dtype=torch.bfloat16, device=gpu)
    tile = tiles.head_tile(card(gpu), 16, 80, 128, bits)
    assert torch.equal(gemm.dense(card(gpu), tile, identity, packed, weights.new_empty(128, 80)), weights.T)


@on_hopper
@pytest.mark.parametrize(
    ("bits", "tile"),
    [
        (16, gemm.GemmTile(64, 16, 64, 3, 4, True, span=2, splits=2)),
        (4, gemm.GemmTile(64, 8, 64, 5, 4, False, span=2)),
    ],
)
def test_spans_splits_and_ragged_edges(gpu, bits, tile):
    if tile.wgmma and card(gpu).capability != 90:
        pytest.skip("needs wgmma")
    packed, weights = random_matrix(208, 384, bits, gpu)
    x = torch.randn(21, 384, generator=torch.Generator().manual_seed(0)).to(gpu, torch.bfloat16)
    parts = gemm.dense(card(gpu), tile, x, packed, weights.new_empty(21, tile.splits, 208), scale=0.5)
    assert relative_errors(parts.sum(1), 0.5 * x.float() @ weights.T).max() < 1e-5


@on_hopper
@pytest.mark.parametrize("bits", [4, 16])
def test_swiglu_in_the_widest_tile(gpu, bits):
    packed, weights = random_matrix(288, 320, bits, gpu)
    x = (torch.randn(131, 320, generator=torch.Generator().manual_seed(0)) / 8).to(gpu, torch.bfloat16)
    tile = tiles.expert_tile(card(gpu), 1000, 288, 320, bits, True)
    out = gemm.dense(card(gpu), tile, x, packed, x.new_empty(131, 144), swiglu=True)
    gate, up = (x.float() @ weights.T).view(131, -1, 2, 8).unbind(2)
    assert relative_errors(out, F.silu(gate) * up).max() < 4e-3
