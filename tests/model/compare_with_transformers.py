"""Measure greedy decoding on the CPU beside transformers' `generate`, in tokens a second of CPU time.

    OMP_NUM_THREADS=1 python -m tests.model.compare_with_transformers HuggingFaceTB/SmolLM2-135M-Instruct

Each figure is the best of three runs of 32 tokens after a prompt of 128, less the time for that prompt.
"""

import argparse
import time
from functools import partial

import torch
import transformers

from ling.model.hub import find_model
from ling.model.sequence import Reader
from tests.model.support import load_decoder

PROMPT, STEPS = list(range(1000, 1128)), 32


def rate(generate):
    def seconds(count):
        start = time.process_time()
        with torch.inference_mode():
            generate(count)
        return time.process_time() - start

    return STEPS / (min(seconds(1 + STEPS) for _ in range(3)) - min(seconds(1) for _ in range(3)))


def ours(decoder, count):
    reader, ids = Reader(decoder, len(PROMPT) + count), PROMPT
    for _ in range(count):
        ids = [int(decoder.logits(reader.read(ids)[-1:]).argmax())]


def theirs(model, count):
    model.generate(torch.tensor([PROMPT]), do_sample=False, min_new_tokens=count, max_new_tokens=count)


def main(name):
    folder = find_model(name)
    for dtype in (torch.bfloat16, torch.float32):
        own = rate(partial(ours, load_decoder(folder, dtype)))
        other = rate(partial(theirs, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)))
        print(f"{dtype}: ling {own:.1f}, transformers {other:.1f}", flush=True)
    for quantize in ("int8", "int4"):
        print(f"{quantize}: ling {rate(partial(ours, load_decoder(folder, torch.bfloat16, quantize))):.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    main(parser.parse_args().model)
