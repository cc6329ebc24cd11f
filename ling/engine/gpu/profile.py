"""Times the megakernel alone, and shows where a layer's time goes.

python -m ling.engine.gpu.profile --model tests/fixtures/shapes/ling-mini --quantize int4 --rows 1 8 --context 1024
"""

import argparse
import statistics
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ling.batch import BLOCK_TOKENS
from ling.engine.gpu.binding import device_sampler, kernel_model, kernel_shape, megakernel
from ling.engine.gpu.peers import looped_back
from ling.kernels.decode.arguments import ROW
from ling.kernels.decode.branches import LAYER_MOMENTS
from ling.kernels.decode.geometry import MOST_ROWS, STAMPS
from ling.kernels.decode.host import DeviceSampler, Megakernel
from ling.kernels.decode.step import HEAD_MOMENTS
from ling.model.config import Shard
from ling.model.decoder import Decoder
from ling.model.hub import read_config
from ling.model.kv_cache import allocate_kv_cache
from ling.model.loader import load_weights
from ling.model.sampler import SlotState

STEPS, LAUNCHES = 8, 9


def step_microseconds(kernel: Megakernel, decoder: Decoder, rows: int, context: int) -> float:
    """The median over launches. Rows have random tokens and caches of their own, unless they are one's drafts."""
    drafts, order = kernel.variant(rows).verifies, np.arange(rows)
    steps, blocks = 1 if drafts else STEPS, -(-(context + STEPS + rows) // BLOCK_TOKENS)
    cache = allocate_kv_cache(decoder.config, decoder.shard, rows * blocks, decoder.rope.device, torch.bfloat16)
    cache.normal_()
    tables = np.arange(rows * blocks, dtype=np.int32).reshape(rows, blocks)
    settings = {"position": context, "slot": order, "budget": steps, "top_p": 1, "repetition_penalty": 1}
    if drafts:
        tables[:] = tables[0]
        settings |= {"position": context + order, "slot": 0, "drafts_deep": order}
    random, times = np.random.default_rng(0), []
    for _ in range(LAUNCHES):
        batch = np.zeros(rows, ROW)
        for name, value in settings.items():
            batch[name] = value
        batch["token"] = batch["seed_low"] = random.integers(0, decoder.config.vocab_size, rows)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        kernel.launches.describe(batch, steps, tables)
        torch.cuda._sleep(1_000_000)  # the host queues the launch meanwhile
        start.record()
        kernel.run(rows, cache)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / steps)
    return statistics.median(times)


def without_exchange(decoder: Decoder, sampler: DeviceSampler) -> Megakernel:
    """A rank's shard, run as if it were a whole model. Its answers mean nothing."""
    shape = replace(kernel_shape(decoder.config, decoder.shard, decoder.weights), ranks=1)
    kernel = Megakernel(shape, kernel_model(decoder.weights, decoder.rope), sampler, MOST_ROWS.value)
    kernel.logits.normal_()  # the other ranks' shares
    return kernel


def _moments(names: tuple[str, ...], stamps: NDArray[np.float64]) -> list[str]:
    """`stamps` is [programs, layers, moments] in microseconds, NaN where a program had nothing to do."""
    stamps = stamps - np.nanmin(stamps[:, :, :1], axis=0)
    lines = []
    for moment, name in enumerate(names):
        if not np.isnan(stamps[:, :, moment]).all():
            first, middle, last = np.nanpercentile(stamps[:, :, moment], (0, 50, 100), axis=0).mean(1)
            lines.append(f"  {name:24}{first:8.2f}{middle:8.2f}{last:8.2f}")
    return lines


def timeline(kernel: Megakernel, rows: int) -> str:
    """When the first, the median and the last program passed each moment of the latest step's mean layer."""
    geometry = kernel.variant(rows)
    shape, cells = geometry.shape, kernel.mail[geometry.rows][geometry.mail.stamps :]
    nanoseconds = cells.cpu().numpy()[: geometry.programs * (shape.layers + 1) * STAMPS.value]
    nanoseconds = nanoseconds.reshape(geometry.programs, shape.layers + 1, -1)
    stamps = np.where(nanoseconds == 0, np.nan, (nanoseconds - nanoseconds[0, 0, 0]) / 1e3)
    alike = slice(shape.dense_layers if shape.experts else 0, shape.layers)
    layer = np.diff(np.nanmin(stamps[:, :, 0], axis=0))[alike].mean()
    lines = [f"  {f'a layer: {layer:.2f} us':24}{'first':>8}{'median':>8}{'last':>8}"]
    return "\n".join([*lines, *_moments(LAYER_MOMENTS, stamps[:, alike]), *_moments(HEAD_MOMENTS, stamps[:, -1:])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a hub id or folder; the weights are random")
    parser.add_argument("--quantize", choices=("int4", "int8", "fp8"))
    parser.add_argument("--rows", type=int, nargs="+", default=[1])
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--tp", type=int, default=1, help="time one rank of so many, with its peers looped back")
    parser.add_argument("--ep", type=int, default=1)
    parser.add_argument("--drafts", action="store_true", help="the rows are one token and its drafts")
    args = parser.parse_args()
    config, most_rows = read_config(args.model), max(args.rows)
    shard = Shard.of(config, args.tp, args.ep, tiled=True)
    decoder = Decoder(config, shard, load_weights(None, config, shard, "cuda", torch.bfloat16, args.quantize, True))
    sampler = device_sampler(SlotState(most_rows, config.vocab_size, "cuda"), config.vocab_size, len(decoder.rope))
    peers = looped_back(decoder) if args.tp > 1 else None
    plain, stamped = (
        megakernel(decoder, sampler, most_rows, peers=peers, probe=probe, verifies=args.drafts)
        for probe in (None, "profile")
    )
    for rows in args.rows:
        step = step_microseconds(plain, decoder, rows, args.context)
        print(f"{rows} rows: {step:.0f} us a step, {rows * 1e6 / step:,.0f} tokens a second")
        if peers:
            alone = step_microseconds(without_exchange(decoder, sampler), decoder, rows, args.context)
            print(f"  the exchange adds {(step - alone) / (2 * config.layers):.2f} us a sum, the logits' included")
        step_microseconds(stamped, decoder, rows, args.context)
        print(timeline(stamped, rows))


if __name__ == "__main__":
    main()
