"""Find the split and precision at which a model fits, for this machine or for GPUs that you describe.

Only config.json is read, and the sums are the server's own.

examples:
  ling plan --model inclusionAI/Ling-mini-2.0
  ling plan --model inclusionAI/Ling-flash-2.0 --gpus 4 --gpu h100
  ling plan --model inclusionAI/Ling-1T --gpus 16 --gpu-memory 96GiB --bandwidth 4000
  ling plan --model inclusionAI/Ling-mini-2.0 --gpu rtx4090 --expert-memory 16GiB
"""

import argparse
import json
from dataclasses import asdict, astuple, replace

from ling.cli.sizing import PASSED_ON, SPEED_CONTEXT, Hardware, Option, list_options, list_tiered, recommend, remedy
from ling.engine import budget
from ling.model.hub import read_config
from ling.settings import (
    CPU_MODEL,
    GPU_MODEL,
    Settings,
    SettingsError,
    add_flags,
    from_args,
    number,
    parse_size,
)

# MiB as nvidia-smi shows them, and GB/s from the maker. The data-centre cards are the SXM ones.
CARDS = {
    "h100": (81559, 3350),
    "h200": (143771, 4800),
    "a100-80gb": (81920, 2039),
    "a100-40gb": (40960, 1555),
    "l40s": (46068, 864),
    "rtx5090": (32607, 1792),
    "rtx4090": (24564, 1008),
    "rtx3090": (24576, 936),
}
_DRIVER_BYTES = 2**30  # of a card's memory that a new process does not find free: the driver's, and its own context


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ["model", "quantize", "tp", "ep", "memory_limit", "expert_memory", *PASSED_ON])
    described = parser.add_argument_group("GPUs to plan for (default: this machine's, or else its CPU)")
    described.add_argument("--gpus", type=number(int, 1), metavar="N", help="how many (default: those present, or 1)")
    described.add_argument("--gpu", type=_card_name, metavar="NAME", help=f"a known card: {', '.join(CARDS)}")
    described.add_argument("--gpu-memory", type=parse_size, metavar="SIZE", help="of each, such as 24GiB")
    described.add_argument("--bandwidth", type=number(float, 1, 1e6), metavar="GB/S", help="of each one's memory")
    described.add_argument("--gpus-per-node", type=number(int, 1), metavar="N", help="(default: 8)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _card_name(text: str) -> str:
    letters = "".join(filter(str.isalnum, text.lower())).removeprefix("nvidia").removeprefix("geforce")
    matches = [name for name in CARDS if letters in (name.replace("-", ""), name.removeprefix("rtx"))]
    if not matches:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not one of {', '.join(CARDS)}; describe it with --gpu-memory and --bandwidth"
        )
    return matches[0]


def run(args: argparse.Namespace) -> int:
    settings = from_args(args)
    hardware = _hardware(args, settings)
    settings = replace(settings, model=settings.model or (GPU_MODEL if hardware.gpus else CPU_MODEL))
    config = read_config(str(settings.model)).with_yarn(settings.yarn)
    options = list_options(config, settings, hardware)
    best = recommend(options)
    tiered = list_tiered(config, settings, hardware, options)
    if args.json:
        report = {"model": settings.model, "hardware": asdict(hardware), "options": list(map(asdict, options))}
        print(
            json.dumps(
                report | {"tiered": list(map(asdict, tiered)), "recommended": asdict(best) if best else None}, indent=2
            )
        )
    else:
        print(_describe(settings, hardware, options), flush=True)
        if tiered:
            print(f"\n{_describe_tiers(tiered)}", flush=True)
        if best:
            print(f"\nRun it with:\n  {best.command}")
    if best is None:
        partly = f" With only some experts resident, it runs as `{tiered[0].command}`." if tiered else ""
        raise SettingsError(f"The model does not fit. {remedy(config, settings, hardware)}{partly}")
    return 0


def _hardware(args: argparse.Namespace, settings: Settings) -> Hardware:
    bandwidth = args.bandwidth and args.bandwidth * 1e9
    if args.gpu or args.gpu_memory:
        mebibytes, rate = CARDS.get(args.gpu, (0, 0))
        free = max(0, (args.gpu_memory or mebibytes * 2**20) - _DRIVER_BYTES)
        gpus = args.gpus or (settings.tp or settings.ep or 1) * settings.pp
        return Hardware(args.gpu or "GPU", gpus, args.gpus_per_node or 8, free, bandwidth or rate * 1e9 or None)
    import psutil
    import torch

    present = torch.cuda.device_count()
    if not present:
        if args.gpus:
            raise SettingsError("This machine has no GPU. Describe the cards with --gpu or --gpu-memory.")
        return Hardware("CPU", 0, 1, psutil.virtual_memory().total, bandwidth)
    gpus, card = args.gpus or present, torch.cuda.get_device_properties(0)
    free = min(torch.cuda.mem_get_info(index)[0] for index in range(min(gpus, present)))
    bandwidth = bandwidth or card.memory_clock_rate * 1e3 * card.memory_bus_width / 4
    return Hardware(card.name, gpus, args.gpus_per_node or present, free, bandwidth)


def _describe(settings: Settings, hardware: Hardware, options: list[Option]) -> str:
    rows = [["Precision", "tp/ep", "Weights", "Scratch", "Cache", "Total", "Tokens", "Context", "Rows", "Limit"]]
    largest = {option.precision: option for option in options}
    for o in options:
        sizes = [f"{size / 2**30:.1f}" for size in (o.weight_bytes, o.scratch_bytes, o.cache_bytes, o.total_bytes)]
        start = [o.precision, f"{o.tp}/{o.ep}", *sizes]
        if o.fits:
            speed = f"{o.speed_limit:,.0f}" if o.speed_limit else "-"
            rows.append([*start, f"{o.cache_tokens:,}", f"{o.context:,}", str(o.rows), speed])
        elif o is largest[o.precision]:
            rows.append([*start, "no room", "-", "-", "-"])
    place = f"the CPU, with {hardware.free_bytes / 2**30:.1f} GiB"
    if hardware.gpus:
        limit = budget.gpu_limit(settings, hardware.free_bytes)
        place = f"{hardware.gpus} x {hardware.name}, taking up to {limit / 2**30:.1f} GiB of each"
    legend = (
        "Sizes are GiB on each rank. The cache holds Tokens, which is Rows requests of\n"
        "Context tokens. Limit is the tokens a second that memory bandwidth allows for\n"
        f"one request of {SPEED_CONTEXT:,} tokens; real speeds are lower."
    )
    return "\n".join([f"{settings.model} on {place}", "", *_table(rows), "", legend])


def _describe_tiers(options: list[Option]) -> str:
    rows = [["Precision", "tp/ep", "GPU", "RAM", "Disk", "Resident", "Context"]]
    for o in options:
        assert o.tiers
        *sizes, share = astuple(o.tiers)
        gibibytes = [f"{size / 2**30:.1f}" if size else "-" for size in sizes]
        rows.append([o.precision, f"{o.tp}/{o.ep}", *gibibytes, f"{share:.0%}", f"{o.context:,}"])
    commands = [f"  {option.command}" for option in options]
    return "\n".join(["With --expert-memory, a rank's routed experts take (GiB):", "", *_table(rows), "", *commands])


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
