"""How much the error in each column of a matrix matters, guessed from the norms' gains alone.

A few channels of the residual stream run some thirty times larger than the rest, so the columns that read them make
most of a quantised matrix's error. Training gives those channels a small gain in many of the MLP norms. A channel's
size is therefore taken to be the inverse of a low quantile of its gains, and a column's input is that times the gain
of the norm before it. No text is needed, and even gains give even importance.
"""

import torch
from torch import Tensor

from ling.model.layout import Layout, Source, Stored

MOST_IMPORTANT = 255
_LEAST_GAIN = 1 / 16  # of the median


def column_importance(source: Source, layout: Layout) -> dict[Stored | None, Tensor]:
    """For each layer's two norms, whole float32 numbers [hidden] from 1 to MOST_IMPORTANT, on the source's device.

    They come from the whole model, by single rounded operations on the CPU, so every rank and device agrees.
    """
    spans = [layer.mlp_norm for layer in layout.layers] + [layer.attention_norm for layer in layout.layers]
    stored, _ = source.read(spans)
    gains, layers = _relative(stored.cpu().float().abs()), len(layout.layers)
    low = gains[:layers].sort(0).values[layers // 8].clamp(min=_LEAST_GAIN)
    importance = _relative(gains / low).square().round().clamp(1, MOST_IMPORTANT).to(stored.device)
    return {span.tensor: row for span, row in zip(spans, importance, strict=True)}


def _relative(rows: Tensor) -> Tensor:
    return rows / rows.median(-1, keepdim=True).values.clamp(min=torch.finfo(torch.float32).tiny)
