"""Kernels of the layer-by-layer path, which reads prompts and decodes large batches."""
