"""The GPU's scale search gives the bits of the PyTorch one."""

import os
import subprocess
import sys

import pytest
import torch

from ling.kernels.offline import compiling_for
from ling.kernels.quantize import search_scales
from ling.model.importance import MOST_IMPORTANT
from ling.model.quantize import REACHES, SMALLEST, UNITS, quantize_groups
from ling.model.schemes import GROUP_COLUMNS


def awkward_weights(rows):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(rows, 192, generator=generator) * torch.logspace(-12, 4, rows)[:, None]
    weights[0], weights[1], weights[2], weights[3, ::2], weights[3, 1::2] = 0, 1e-38, -3, 1, -1
    importance = (torch.rand(192, generator=generator) ** 8 * MOST_IMPORTANT).ceil().clamp(min=1)
    importance[:32] = MOST_IMPORTANT  # with row 2, the largest sums that there can be
    return weights.bfloat16(), importance


def run_kernel(weights, importance, bits):
    groups = weights.view(len(weights), -1, GROUP_COLUMNS[bits])
    codes, scales = torch.empty_like(groups, dtype=torch.int8), groups.new_empty(groups.shape[:2], dtype=torch.bfloat16)
    search_scales(groups, importance, codes, scales, bits, REACHES[bits], UNITS, SMALLEST)
    return codes.view(weights.shape), scales


def compare_in_interpreter():
    weights, importance = awkward_weights(101)
    for bits in (4, 8):
        expected = quantize_groups(weights, bits, importance)
        torch.testing.assert_close(run_kernel(weights.float(), importance, bits), expected, rtol=0, atol=0)


def test_interpreted_kernel_matches_pytorch():
    code = f"import {__name__} as test; test.compare_in_interpreter()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True, timeout=600)


@pytest.mark.parametrize("bits", [4, 8])
def test_compiles_with_exact_division_and_no_spills(bits):
    with compiling_for(90) as launches:
        run_kernel(*awkward_weights(16), bits)
    assert launches[0].stack_bytes == 0
    assert "div.rn.f32" in launches[0].ptx
    assert "div.full" not in launches[0].ptx


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("bits", [4, 8])
def test_gpu_matches_cpu(bits):
    weights, importance = awkward_weights(4001)
    found = [part.cpu() for part in quantize_groups(weights.cuda(), bits, importance.cuda())]
    torch.testing.assert_close(found, list(quantize_groups(weights, bits, importance)), rtol=0, atol=0)
