"""A plain matrix product, by the library that streams weights fastest when a CPU decodes."""

import threading

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 8  # oneDNN generates code for each new count of rows, which prompts would not repay
_switching = threading.Lock()  # oneDNN's switch is one for the whole process


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`. For one row, its own choice of library is slower by a sixth in float32 and by 40% in bf16."""
    if not x.is_cpu or len(x) > _FEW_ROWS or not torch.backends.mkldnn.is_available():
        return F.linear(x, weight)
    if x.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    if len(x) > 1:
        return F.linear(x, weight)
    with _switching:
        enabled = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            return F.linear(x, weight)
        finally:
            torch._C._set_mkldnn_enabled(enabled)
