import pytest
import torch
import triton
import triton.language as tl

from ling.kernels.card import card
from ling.kernels.prompt.launch import await_inputs, compile_only, launch


@triton.jit
def fill(out, VALUE: tl.constexpr, CHAINED: tl.constexpr):
    tl.static_assert(VALUE > 0)
    await_inputs(CHAINED)
    tl.store(out, VALUE)


def test_compiling_ahead_runs_nothing_and_a_failure_spoils_no_other_kernel(gpu):
    out = torch.zeros(1, dtype=torch.int32, device=gpu)
    with compile_only():
        launch(card(gpu), fill, (1,), out, 7)
        launch(card(gpu), fill, (1,), out, -1)
    assert out.item() == 0
    with pytest.raises(triton.CompilationError):
        launch(card(gpu), fill, (1,), out, -1)
    for value in (7, 8):
        launch(card(gpu), fill, (1,), out, value)
        assert out.item() == value
