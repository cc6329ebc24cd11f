import pytest
import torch

from ling.model.product import product


@pytest.mark.parametrize("rows", [0, 1, 2, 8, 9])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
def test_every_route_is_the_same_product(rows, dtype, tolerance):
    values = torch.randn(60, 400, generator=torch.Generator().manual_seed(0)).to(dtype)
    x, weight = values[:rows, ::2], values[10:, :200]  # neither is contiguous
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(product(x, weight).double(), exact, rtol=tolerance, atol=1e-4)
    assert torch.backends.mkldnn.enabled
