"""The splits and precisions at which a model fits some hardware, and the command that runs each."""

import shlex
from dataclasses import dataclass, replace
from functools import partial

from ling.batch import BLOCK_TOKENS
from ling.engine import budget
from ling.model.config import ModelConfig, Shard, possible_splits
from ling.model.memory import expert_bytes, expert_count, kv_block_bytes, resident_experts, step_bytes, weight_bytes
from ling.model.schemes import matrix_formats, precisions
from ling.settings import (
    Settings,
    SettingsError,
    flag_name,
)

SPEED_CONTEXT = 1024  # tokens that a row holds where the speed limit is worked out
_ENOUGH_CONTEXT = 32768  # beyond which precision counts for more than context
PASSED_ON = ("pp", "max_batch_size", "max_model_len", "yarn", "kv_cache")


@dataclass(frozen=True)
class Hardware:
    name: str
    gpus: int  # 0 for the CPU
    gpus_per_node: int
    free_bytes: int  # on each
    bytes_per_second: float | None


@dataclass(frozen=True)
class Tiers:
    """Where a rank's routed experts are. Beside a GPU, RAM holds them all; beside a CPU, the disk does."""

    gpu_bytes: int
    ram_bytes: int
    disk_bytes: int
    resident_share: float


@dataclass(frozen=True)
class Option:
    """Sizes are one rank's, in the largest pipeline stage."""

    precision: str
    tp: int
    ep: int
    fits: bool
    weight_bytes: int
    scratch_bytes: int
    cache_bytes: int
    total_bytes: int
    limit_bytes: int
    cache_tokens: int
    context: int  # the longest that the cache holds, up to the one wanted
    rows: int  # that hold such a context at once
    speed_limit: float | None  # tokens a second for one row, from bandwidth alone
    tiers: Tiers | None  # None if every expert is resident
    command: str


def list_options(config: ModelConfig, settings: Settings, hardware: Hardware) -> list[Option]:
    """The most exact precision first, then the fewest ranks."""
    ranks, on_gpu = hardware.gpus // settings.pp if hardware.gpus else 1, hardware.gpus > 0
    if (wanted := settings.tp or settings.ep or 1) > ranks:
        raise SettingsError(
            f"That split needs {wanted * settings.pp} GPUs, not {hardware.gpus}. Describe them with --gpus and --gpu."
        )
    matrix_formats(config, settings.quantize)  # refuses to quantise twice
    options = []
    for precision, quantize in precisions(config).items():
        if settings.quantize in (None, precision):
            splits = possible_splits(config, tiled=on_gpu or precision != "bfloat16")
            # For each tp the largest ep wins, as it does in the server.
            chosen = {
                tp: ep for tp, ep in splits if tp <= ranks and settings.tp in (None, tp) and settings.ep in (None, ep)
            }
            options += [
                _option(config, tp, ep, precision, replace(settings, quantize=quantize), hardware)
                for tp, ep in chosen.items()
                if not on_gpu or _fills_nodes(tp * settings.pp, hardware)
            ]
    if not options:
        Shard.of(config, wanted, settings.ep or wanted, tiled=on_gpu or bool(settings.quantize))  # says what would work
        raise SettingsError(f"{wanted * settings.pp} ranks do not fill whole nodes of {hardware.gpus_per_node} GPUs.")
    return options


def _fills_nodes(ranks: int, hardware: Hardware) -> bool:
    return ranks <= hardware.gpus_per_node or ranks % hardware.gpus_per_node == 0


def list_tiered(config: ModelConfig, settings: Settings, hardware: Hardware, options: list[Option]) -> list[Option]:
    """What fits with --expert-memory. Without the flag, a value of it for each precision that does not fit whole."""
    if settings.expert_memory:
        return [option for option in options if option.tiers and option.fits]
    tiered = []
    for precision, widest in {option.precision: option for option in options}.items():
        quantize = precisions(config).get(precision)
        # A CPU would quantise an expert again each time that it read it.
        if widest.fits or not config.experts or (quantize and not hardware.gpus):
            continue
        option = partial(_option, config, widest.tp, widest.ep, precision, hardware=hardware)
        bare = option(replace(settings, quantize=quantize, expert_memory=0))
        context = settings.max_model_len or min(config.max_positions, _ENOUGH_CONTEXT)
        spare = bare.cache_bytes * (bare.cache_tokens - context) // (bare.cache_tokens + BLOCK_TOKENS)
        if not hardware.gpus and not settings.memory_limit:
            spare = (hardware.free_bytes - bare.total_bytes) // 2  # the rest caches the files
        if bare.fits and spare >= 2**20:
            unit = 2**30 if spare >= 2**32 else 2**20
            tiered.append(option(replace(settings, quantize=quantize, expert_memory=spare // unit * unit)))
    return tiered


def _tiers(config: ModelConfig, shard: Shard, itemsize: int, settings: Settings, on_gpu: bool) -> Tiers | None:
    resident = resident_experts(config, shard, itemsize, settings.quantize, settings.expert_memory)
    if resident is None:
        return None
    each, count = expert_bytes(config, shard, itemsize, settings.quantize), expert_count(shard)
    if on_gpu:
        return Tiers(resident * each, count * each, 0, resident / count)
    return Tiers(0, resident * each, count * each, resident / count)


def _option(config: ModelConfig, tp: int, ep: int, precision: str, settings: Settings, hardware: Hardware) -> Option:
    itemsize = 2 if budget.dtype_name(settings, config, bool(hardware.gpus)) == "bfloat16" else 4
    stages = [Shard.of(config, tp, ep, pp=settings.pp, stage=stage) for stage in range(settings.pp)]
    shard = max(stages, key=lambda stage: (len(stage.layers), len(stage.moe_layers)))
    weights = weight_bytes(config, shard, itemsize, settings.quantize, settings.expert_memory)
    block = kv_block_bytes(config, shard, budget.cache_itemsize(settings, itemsize))
    tiers = _tiers(config, shard, itemsize, settings, bool(hardware.gpus))
    if hardware.gpus:
        from ling.engine.gpu.memory import scratch_bytes

        scratch = scratch_bytes(config, shard, settings.max_batch_size)
        limit = budget.gpu_limit(settings, hardware.free_bytes)
    else:
        scratch = budget.slot_bytes(config, settings.max_batch_size) + budget.CPU_RUNTIME_BYTES
        limit = budget.cpu_limit(settings, weights + scratch, hardware.free_bytes)
    wanted = budget.wanted_context(settings, config)
    try:
        blocks = budget.cache_blocks(limit, weights + scratch, block)
        context = budget.fitted_context(settings, wanted, blocks)
    except SettingsError:
        blocks = context = 0
    read = step_bytes(config, Shard.of(config, tp, ep), itemsize, settings.quantize)  # stages take turns
    read += SPEED_CONTEXT * block // BLOCK_TOKENS * config.layers // len(shard.layers)
    return Option(
        precision="float32" if (precision, itemsize) == ("bfloat16", 4) else precision,
        tp=shard.tp,
        ep=shard.ep,
        fits=blocks > 0,
        weight_bytes=weights,
        scratch_bytes=scratch,
        cache_bytes=blocks * block,
        total_bytes=weights + scratch + blocks * block,
        limit_bytes=limit,
        cache_tokens=max(0, blocks - 1) * BLOCK_TOKENS,
        context=context,
        rows=min(settings.max_batch_size, (blocks - 1) // -(-context // BLOCK_TOKENS)) if blocks else 0,
        speed_limit=None if tiers else hardware.bytes_per_second and hardware.bytes_per_second / read,
        tiers=tiers,
        command=_command(settings, shard, hardware),
    )


def _size_flag(size: int) -> str:
    units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6}
    return next((f"{size // one}{unit}" for unit, one in units.items() if size % one == 0), f"{size / 2**20:.10g}MiB")


def _command(settings: Settings, shard: Shard, hardware: Hardware) -> str:
    flags: dict[str, object] = {"model": settings.model, "quantize": settings.quantize}
    if shard.tp > 1:
        flags |= {"tp": shard.tp, "ep": shard.ep}
    flags |= {name: getattr(settings, name) for name in PASSED_ON if getattr(settings, name) != getattr(Settings, name)}
    for name in ("memory_limit", "expert_memory"):
        if size := getattr(settings, name):
            flags[name] = _size_flag(size)
    words = [
        "ling",
        "serve",
        *(word for name, value in flags.items() if value for word in (flag_name(name), str(value))),
    ]
    if hardware.gpus and (ranks := shard.tp * settings.pp) > (each := hardware.gpus_per_node):
        nodes = [f"--nodes={ranks // each}", f"--ntasks-per-node={each}", f"--gpus-per-node={each}"]
        words = ["srun", *nodes, "--gpu-bind=none", "--kill-on-bad-exit=1", *words]
    return shlex.join(words)


def recommend(options: list[Option]) -> Option | None:
    """The most exact precision, on the fewest ranks, that holds a long context; failing that, the longest context."""
    return max((o for o in options if o.fits), key=lambda option: min(option.context, _ENOUGH_CONTEXT), default=None)


def remedy(config: ModelConfig, settings: Settings, hardware: Hardware) -> str:
    def fewest_ranks(settings: Settings, hardware: Hardware) -> Option | None:
        options = list_options(config, settings, hardware)
        return min((option for option in options if option.fits), key=lambda option: option.tp, default=None)

    if found := fewest_ranks(replace(settings, memory_limit=hardware.free_bytes), hardware):
        return f"It would in {found.precision} with --memory-limit {hardware.free_bytes // 2**20}MiB, all that is free."
    any_split = replace(settings, tp=None, ep=None, quantize=None)
    if hardware.gpus and (found := fewest_ranks(any_split, replace(hardware, gpus=config.heads * settings.pp))):
        return f"It would on {found.tp * settings.pp} of these GPUs, in {found.precision}."
    return "It needs more memory, or a smaller --max-model-len or --max-batch-size."
