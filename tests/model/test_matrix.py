import itertools

import gguf
import pytest
import torch

from ling.model.quantize import quantize_groups
from ling.model.schemes import GROUP_COLUMNS
from tests.model.support import pack_matrix, quantize_matrix


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def random_codes(bits, *shape):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, generator=torch.Generator().manual_seed(1))
    return codes.to(torch.int8), noise(*shape[:-1], shape[-1] // GROUP_COLUMNS[bits]).bfloat16()


@pytest.mark.parametrize("bits", [4, 8])
def test_every_weight_lies_where_the_kernels_look(bits):
    codes, scales = random_codes(bits, 2, 32, 128)
    matrix = pack_matrix(codes, scales, bits)
    assert matrix.shape == (2, 32, 128)
    words, stored_scales, codes, scales = (tensor[1].tolist() for tensor in (matrix.data, matrix.scales, codes, scales))
    for m, k, g, t, s, r, h in itertools.product(*map(range, (2, 2, 8, 4, 4, 4, 2))):
        row, column = 16 * m + g + 8 * (r % 2), 64 * k + 16 * s + 8 * (r // 2) + 2 * t + h
        if bits == 4:
            code = (words[m][k][4 * g + t][s] >> 4 * (r + 4 * h) & 15) - 8
            scale = stored_scales[m][k][g][s // 2][r % 2]
        else:
            code = ((words[m][k][s // 2][4 * g + t][2 * (s % 2) + r // 2] >> 8 * (r % 2 + 2 * h) & 255) ^ 128) - 128
            scale = stored_scales[m][k][g][r % 2]
        assert (code, scale) == (codes[row][column], scales[row][column // GROUP_COLUMNS[bits]])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_weight_is_its_product_rounded_to_bfloat16(bits):
    codes, scales = random_codes(bits, 2, 2064, 576)  # more rows than are widened at once
    expected = (codes.float() * scales.float().repeat_interleave(GROUP_COLUMNS[bits], -1)).bfloat16()
    matrix, x = pack_matrix(codes, scales, bits), noise(3, 576)
    assert matrix.dequantize().equal(expected)
    assert matrix.rows(2064 + 16, 2064 + 48).dequantize().equal(expected[1, 16:48])
    exact = x.double() @ expected[1].double().T
    assert (matrix[1].multiply(x) - exact).abs().max() < 1e-5 * exact.abs().max()


@pytest.mark.parametrize(("bits", "kind", "ratio"), [(4, "Q4_0", 0.93), (8, "Q8_0", 1.6)])
def test_squared_error_beside_gguf(bits, kind, ratio):
    weights, kind = (0.02 * noise(256, 512)).bfloat16().float(), gguf.GGMLQuantizationType[kind]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind))
    ours = quantize_matrix(weights, bits).dequantize()
    assert (ours - weights).square().sum() < ratio * (theirs - weights).square().sum()


def test_important_columns_get_smaller_errors():
    weights, importance = noise(512, 64), torch.ones(64).index_fill_(0, torch.tensor([5, 40]), 255)
    plain, weighted = ((quantize_matrix(weights, 4, each).dequantize() - weights) for each in (None, importance))
    assert weighted[:, [5, 40]].square().mean() < 0.3 * plain[:, [5, 40]].square().mean()


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_constants_and_extreme_sizes(bits):
    weights = torch.tensor([0, -0.0, 1e-39, 1e-20, -3, 5e4, 1e30, 1] * 2)[:, None].repeat(1, 64)
    torch.testing.assert_close(quantize_matrix(weights, bits).dequantize().float(), weights, rtol=0.01, atol=1e-30)


def test_a_group_does_not_depend_on_its_order_or_its_neighbours():
    weights, order = noise(64, 32), torch.randperm(32, generator=torch.Generator().manual_seed(0))
    codes, scales = quantize_groups(weights, 4)
    shuffled_codes, shuffled_scales = quantize_groups(weights[7:, order], 4)
    assert shuffled_codes.equal(codes[7:, order]) and shuffled_scales.equal(scales[7:])
