import pytest
import torch

from tests.simulator import simulated_gpu


@pytest.fixture
def gpu(request):
    """The device for kernels: "cuda" where there is one, and otherwise "cpu" under the simulator.

    Parametrise it indirectly with a dict to pass options to `simulated_gpu`.
    """
    if torch.cuda.is_available():
        yield "cuda"
    else:
        with simulated_gpu(**getattr(request, "param", {})):
            yield "cpu"
