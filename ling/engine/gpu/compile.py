"""Compiles every kernel that a model needs, for cards that need not be present.

Fails if a kernel needs more shared memory than its card has, or if one spills registers on an H100.

    python -m ling.engine.gpu.compile --model tests/fixtures/shapes/ling-mini
"""

import argparse
import itertools
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import triton

from ling.cache.host_tier import Blocks
from ling.engine.gpu.binding import device_sampler, megakernel, megakernel_parts, verifier
from ling.engine.gpu.layered import LayeredPath
from ling.kernels import pages
from ling.kernels.offline import CARDS, Launch, compiling_for
from ling.mesh import Mesh
from ling.model.config import Format, ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.hub import read_config
from ling.model.kv_cache import allocate_kv_cache
from ling.model.loader import empty_weights
from ling.model.sampler import SlotState

PRECISIONS = ("bf16", "fp8", "int8", "int4")
H100, ROWS, POSITIONS = 90, 256, 32768


def compile_kernels(config: ModelConfig, capability: int, quantize: Format | None) -> tuple[list[Launch], int]:
    """The distinct kernels, and the most rows that the megakernel serves on that card."""
    shard = Shard.of(config, tiled=True)
    weights, state = empty_weights(config, shard, quantize), SlotState(ROWS, config.vocab_size, "meta")
    cache = allocate_kv_cache(config, shard, 64, "meta", torch.bfloat16)
    with compiling_for(capability) as launches:
        sampler = device_sampler(state, config.vocab_size, POSITIONS)
        decoder = Decoder(config, shard, weights, max_positions=POSITIONS)
        kernel = megakernel(decoder, sampler, ROWS)
        sampler.sample(kernel.logits, 0)
        for each in (kernel, verifier(decoder, sampler, ROWS)):
            for variant in each.variants:
                each.run(variant.rows, cache)
        parts = megakernel_parts(decoder, sampler, ROWS)
        for variant in parts.variants:
            parts.run_part(parts.logits[: variant.rows], cache, range(0))
        LayeredPath(config, shard, weights, cache, Mesh(), state.last_token, ROWS, POSITIONS).warm_up()
        blocks = Blocks(cache).by_layer[0]
        pages.fetch(blocks, blocks, state.last_token.view(-1, 2))
    return list({launch.ptx: launch for launch in launches}.values()), kernel.most_rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a hub id or folder; only its config is read")
    parser.add_argument("--sm", type=int, nargs="+", choices=list(CARDS), default=list(CARDS))
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    args = parser.parse_args()
    config, failed = read_config(args.model), False
    print(f"Triton {triton.__version__}")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        jobs = {
            (sm, precision): pool.submit(compile_kernels, config, sm, None if precision == "bf16" else precision)
            for sm, precision in itertools.product(args.sm, args.precision)
        }
        for (sm, precision), job in jobs.items():
            kernels, rows = job.result()  # Triton itself refuses a kernel that needs too much shared memory
            spills = [f"{kernel.name} ({kernel.stack_bytes} bytes)" for kernel in kernels if kernel.stack_bytes]
            shared = max(kernel.shared_bytes for kernel in kernels)
            print(
                f"sm_{sm} {precision}: {len(kernels)} kernels, the megakernel up to {rows} rows, "
                f"at most {shared:,} of {CARDS[sm].shared_bytes:,} shared bytes, "
                + (f"spills in {', '.join(spills)}" if spills else "no spills"),
                flush=True,
            )
            failed |= sm == H100 and bool(spills)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
