"""Run the OpenAI-compatible server. Every flag is also a variable: --max-batch-size is LING_MAX_BATCH_SIZE.

example:
  ling serve --model inclusionAI/Ling-mini-2.0 --quantize int4 --tp 2
"""

import argparse

from ling.engine.placement import find_placement, wanted_ranks
from ling.settings import add_flags, from_args


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    from ling.server.rank import run_rank
    from ling.server.torchrun import run_ranks

    settings, place = from_args(args), find_placement()
    # One srun task is no job of ranks yet: `srun --pty bash` sets the same variables.
    if wanted_ranks(settings) > 1 and place.world == 1 and place.launcher in (None, "srun"):
        return run_ranks(settings, wanted_ranks(settings), args.argv)
    run_rank(settings, place)
