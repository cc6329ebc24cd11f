"""From `--memory-limit` to blocks of KV cache. Shared by the server and `ling plan`; needs no torch."""

from ling.batch import BLOCK_TOKENS
from ling.model.config import ModelConfig
from ling.settings import Settings, SettingsError

GPU_SHARE = 0.9  # of the memory that is free before the weights load, when there is no limit
CPU_CACHE_BYTES = 2 * 2**30  # when there is no limit
CPU_RUNTIME_BYTES = 512 * 2**20  # the interpreter, its libraries and one batch's activations


def gpu_limit(settings: Settings, free_bytes: int) -> int:
    """What a rank may take of a GPU that had `free_bytes` before the rank put anything on it."""
    return min(settings.memory_limit, free_bytes) if settings.memory_limit else int(GPU_SHARE * free_bytes)


def cpu_limit(settings: Settings, taken: int, machine_bytes: int) -> int:
    """What a rank may take of a machine's memory, when all but its KV cache needs `taken`."""
    return settings.memory_limit or min(taken + CPU_CACHE_BYTES, machine_bytes)


def dtype_name(settings: Settings, config: ModelConfig, on_gpu: bool) -> str:
    """The type of the activations, the KV cache and unquantised weights."""
    if settings.dtype == "float32" and on_gpu:
        raise SettingsError("The GPU kernels compute in bfloat16. Leave out --dtype, or add --device cpu.")
    if settings.dtype == "auto":
        return "bfloat16" if on_gpu or config.stored_dtype == "bfloat16" else "float32"
    return settings.dtype


def cache_itemsize(settings: Settings, itemsize: int) -> int:
    """As `kv_block_bytes` takes it, when the activations have `itemsize`."""
    return 1 if settings.kv_cache == "int8" else itemsize


def slot_bytes(config: ModelConfig, max_batch_size: int) -> int:
    """The sampler's marks and biases."""
    return max_batch_size * config.vocab_size * 8


def cache_blocks(limit: int, taken: int, block_bytes: int) -> int:
    """The blocks, the null block included, that fit in `limit` bytes when all else needs `taken`."""
    blocks = (limit - taken) // block_bytes
    if blocks < 2:
        raise SettingsError(
            f"The model does not fit: a rank needs {taken / 2**30:.2f} GiB before any KV cache, and may take "
            f"{limit / 2**30:.2f} GiB. Raise --memory-limit, or use --quantize int4, --expert-memory or a larger --tp."
        )
    return blocks


def host_pages(settings: Settings, block_bytes: int, machine_bytes: int) -> int:
    """The blocks that `--host-cache` holds."""
    if settings.host_cache and not block_bytes <= settings.host_cache < machine_bytes:
        raise SettingsError(
            f"--host-cache must hold at least a block of {block_bytes / 2**10:,.0f} KiB, "
            f"and be less than this machine's {machine_bytes / 2**30:.1f} GiB of memory."
        )
    return settings.host_cache // block_bytes


def wanted_context(settings: Settings, config: ModelConfig) -> int:
    context = settings.max_model_len or config.max_positions
    if context > config.max_positions:
        raise SettingsError(
            f"--max-model-len is {context}, but this model's is {config.max_positions}. --yarn stretches it."
        )
    return context


def fitted_context(settings: Settings, context: int, blocks: int) -> int:
    """`context`, or as much of it as the cache holds. One that was asked for is refused instead of shortened."""
    room = (blocks - 1) * BLOCK_TOKENS
    if settings.max_model_len and settings.max_model_len > room:
        raise SettingsError(
            f"--max-model-len is {settings.max_model_len}, but the KV cache has room for {room} tokens. "
            "Lower it, or raise --memory-limit."
        )
    return min(context, room)
