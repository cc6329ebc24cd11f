"""Runs this same command as several ranks, with this process as torchrun."""

import logging
import os
import signal
from contextlib import suppress

import psutil

from ling.engine.placement import LOOPBACK, split
from ling.server import process
from ling.settings import Settings


def run_ranks(settings: Settings, ranks: int, argv: list[str]) -> int:
    split(settings, ranks)
    process.listen(settings).close()
    process.leave_on_signal()

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from ling.engine.ranks import threads_for_a_rank

    os.environ.update(process.rank_variables())
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_for_a_rank(ranks)))  # torchrun's choice is 1
    if settings.log_level != "debug":
        logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)  # each rank reports its own failure
    # torchrun takes a stop signal for a failure. Passed on behind its back, it ends with the ranks' own status.
    for number in process.STOP_SIGNALS:
        signal.signal(number, _pass_on)
    options = ["--standalone", f"--local-addr={LOOPBACK}", f"--nproc-per-node={ranks}", "--signals-to-handle=SIGQUIT"]
    try:
        run.run(run.parse_args([*options, "--module", "--", "ling", *argv]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise RuntimeError(f"Rank {rank} ended with status {failure.exitcode}, so all ranks stopped.") from None
    return 0


def _pass_on(number: int, _: object) -> None:
    ranks = psutil.Process().children()
    if not ranks:
        os._exit(0)
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)
