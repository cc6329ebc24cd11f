"""Measure what ling's int4 and int8 cost beside llama.cpp's Q4_0 with a Q8_0 head, on the same model and text.

    python -m tests.model.compare_with_gguf ibm-granite/granite-3.1-1b-a400m-instruct

The text is the start of three licences, as Debian installs them, and of eight topics of Python's `help()`.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import torch

from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.evaluate import compare, cut_windows, predict
from ling.model.hub import find_model
from ling.model.loader import load_weights
from ling.model.matrix import Matrix
from ling.text.tokenizer import load_tokenizer

LICENCES = ("Apache-2.0", "GPL-3", "MPL-2.0")
TOPICS = ("assignment", "calls", "comparisons", "formatstrings", "import", "naming", "execmodel", "debugger")
WINDOW = 512


def sample_text():
    texts = [Path("/usr/share/common-licenses", name).read_text() for name in LICENCES] + [topics[t] for t in TOPICS]
    return "\n\n".join(text[:7000] for text in texts)


def round_like_gguf(weights):
    """Round the matrices that ling quantises, and no others."""
    weights = replace(weights, head=Matrix(16, weights.head.data.clone()))  # a tied embedding stays as it is
    mlps = [mlp for mlp in (weights.dense, weights.shared, weights.experts) if mlp]
    for matrix in [weights.head, weights.qkv, weights.output, *(m for mlp in mlps for m in (mlp.gate_up, mlp.down))]:
        kind = gguf.GGMLQuantizationType["Q8_0" if matrix is weights.head else "Q4_0"]
        for rows in matrix.data.flatten(0, -2).split(128):
            rows.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(rows.float().numpy(), kind), kind)))
    return weights


def main(model):
    folder = find_model(model)
    config = ModelConfig.from_folder(folder)
    shard, tokens = Shard.of(config), load_tokenizer(folder).encode(sample_text())

    def run(label, quantize=None, change=lambda weights: weights):
        weights = change(load_weights(folder, config, shard, "cpu", torch.bfloat16, quantize))
        return predict(Decoder(config, shard, weights, max_positions=WINDOW), cut_windows(tokens, WINDOW), label)

    baseline = run("bf16")
    print(f"{len(baseline.targets)} tokens")
    for label, quantize in (("int4", "int4"), ("Q4_0", None), ("int8", "int8")):
        predictions = run(label, quantize) if quantize else run(label, change=round_like_gguf)
        print(label, compare(predictions, baseline), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    main(parser.parse_args().model)
