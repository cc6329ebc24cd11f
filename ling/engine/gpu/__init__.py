"""Executes batches on a GPU: the megakernel for a few decoding rows, the layered path for the rest."""

from ling.engine.gpu.runner import load_runner

__all__ = ["load_runner"]
