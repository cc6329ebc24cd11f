"""What every rank does between joining the mesh and serving."""

import hashlib
import logging
import time
from typing import NamedTuple

import psutil
import torch

from ling.batch import BLOCK_TOKENS
from ling.cache import KVCacheManager
from ling.cache.pin_files import PinFiles, prepare_folder
from ling.engine import budget
from ling.engine.pins import restore_pins
from ling.engine.pipeline import Stage, TorchStageRunner
from ling.engine.ranks import end_start_up, require_agreement
from ling.engine.runner import Runner
from ling.engine.torch_runner import TorchRunner
from ling.mesh import Mesh
from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.hub import find_model
from ling.model.loader import load_weights
from ling.model.memory import expert_count, kv_block_bytes, resident_experts, weight_bytes
from ling.model.weights import Weights
from ling.settings import CPU_MODEL, GPU_MODEL, Settings, flag_name
from ling.text.tokenizer import load_tokenizer

_SHARED_SETTINGS = (
    "ep",
    "dtype",
    "quantize",
    "random_weights",
    "max_batch_size",
    "max_model_len",
    "rank_timeout",
    "nccl_only",
    "yarn",
    "kv_cache",
    "speculate",
    "host_cache",
)

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    runner: Runner  # warm
    cache: KVCacheManager  # only rank 0 goes on to use it
    context: int  # that the cache holds
    pin_files: PinFiles | None


class Model:
    """The constructor reads the small files, and refuses what cannot work; `load` does the slow part."""

    def __init__(self, settings: Settings, mesh: Mesh) -> None:
        self._settings, self._mesh = settings, mesh
        self._on_gpu = mesh.device.type == "cuda"
        self.name = str(settings.model or (GPU_MODEL if self._on_gpu else CPU_MODEL))
        if not settings.model and not self._on_gpu:
            log.info("There is no GPU in use, so the default model is %s instead of %s", CPU_MODEL, GPU_MODEL)
        self.folder = find_model(self.name, weights=False)
        self.config = config = ModelConfig.from_folder(self.folder).with_yarn(settings.yarn)
        self.tokenizer = load_tokenizer(
            self.folder, made_up_size=config.vocab_size if settings.random_weights else None
        )
        self._token_count = min(self.tokenizer.token_count, config.vocab_size)
        facts = {"the model's config": config, "the tokenizer": self._token_count}
        facts["--pin-dir"] = bool(settings.pin_dir and prepare_folder(settings.pin_dir))
        require_agreement(mesh, facts | {flag_name(name): getattr(settings, name) for name in _SHARED_SETTINGS})

        self.context = budget.wanted_context(settings, config)
        self.dtype: torch.dtype = getattr(torch, budget.dtype_name(settings, config, self._on_gpu))
        self.quantize = settings.quantize or config.stored_quantize
        tiled = self._on_gpu or bool(self.quantize)
        self.shard = Shard.of(config, mesh.tp, mesh.ep, mesh.tp_rank, pp=mesh.pp, stage=mesh.stage, tiled=tiled)
        self._block_bytes = kv_block_bytes(config, self.shard, budget.cache_itemsize(settings, self.dtype.itemsize))
        self._host_pages = budget.host_pages(settings, self._block_bytes, psutil.virtual_memory().total)
        self._blocks = self._blocks_beside_weights()
        budget.fitted_context(settings, self.context, self._blocks)

    def load(self) -> Loaded:
        """Call it on the thread that will launch."""
        settings, mesh, began = self._settings, self._mesh, time.monotonic()
        if self._on_gpu:
            torch.cuda.set_device(mesh.device)
        precision = self.quantize or str(self.dtype).removeprefix("torch.")
        sizes = f"--tp {mesh.tp} --ep {mesh.ep} --pp {mesh.pp}"
        log.info("Loading %s in %s on %s, with %s", self.name, precision, mesh.device, sizes)
        kept = resident_experts(self.config, self.shard, self.dtype.itemsize, settings.quantize, settings.expert_memory)
        if kept is not None:
            rest = "host memory" if self._on_gpu else "disk"
            log.info("Keeping %d of %d routed experts; the rest are read from %s", kept, expert_count(self.shard), rest)
        folder = None if settings.random_weights else find_model(self.name)
        weights = load_weights(
            folder,
            self.config,
            self.shard,
            mesh.device,
            self.dtype,
            settings.quantize,
            settings.random_weights,
            settings.expert_memory,
        )
        require_agreement(mesh, {"the weights": _sample(weights)})
        log.info("Loaded the weights in %.1f s", time.monotonic() - began)

        runner, blocks = self._runner(weights)
        if mesh.pp > 1:
            runner = Stage(runner, mesh, settings.rank_timeout)
        if settings.speculate != "off" and not runner.verified_tokens:
            log.warning("--speculate has no effect: drafts cannot be verified with %s", runner.path)
        cache, pin_files = KVCacheManager(blocks, BLOCK_TOKENS, mesh.smallest(self._host_pages)), None
        if cache.host.total:
            log.info("The host tier holds %d tokens", cache.host.total * BLOCK_TOKENS)
        if settings.pin_dir:
            pin_files = PinFiles(settings.pin_dir, mesh.rank, self._fingerprint(weights), runner.cache)
            restore_pins(pin_files, cache, mesh)
        context = budget.fitted_context(settings, self.context, blocks)
        if context < self.context and mesh.rank == 0:
            log.warning("The context is %d tokens, not the model's %d: raise --memory-limit", context, self.context)
        end_start_up(mesh, settings.rank_timeout)
        log.info(
            "Ready after %.1f s: decoding with %s; the KV cache holds %d tokens in %.2f GiB",
            *(time.monotonic() - began, runner.path, (blocks - 1) * BLOCK_TOKENS, blocks * self._block_bytes / 2**30),
        )
        return Loaded(runner, cache, context, pin_files)

    def _fingerprint(self, weights: Weights) -> bytes:
        """Of all that decides what this rank's KV cache holds. A touched file counts as another checkpoint."""
        settings = self._settings
        paths = [] if settings.random_weights else sorted(find_model(self.name).glob("*.safetensors"))
        files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        precision = (self._mesh.device.type, self.dtype, settings.quantize, settings.kv_cache)
        return hashlib.sha256(repr((self.config, self.shard, precision, files, _sample(weights))).encode()).digest()

    def _runner(self, weights: Weights) -> tuple[Runner, int]:
        if self._on_gpu:
            from ling.engine.gpu import load_runner

            return load_runner(self._settings, self._mesh, self.config, weights, self._token_count)
        blocks = self._mesh.smallest(self._blocks)
        decoder = Decoder(self.config, self.shard, weights, self._mesh, max_positions=self.context)
        kind = TorchStageRunner if self._mesh.pp > 1 else TorchRunner
        return kind(decoder, blocks, self._settings, self._token_count), blocks

    def _blocks_beside_weights(self) -> int:
        """The CPU's cache size. On a GPU it is only an upper bound, which refuses a misfit before it loads."""
        settings = self._settings
        weights = weight_bytes(self.config, self.shard, self.dtype.itemsize, settings.quantize, settings.expert_memory)
        taken = weights + budget.slot_bytes(self.config, settings.max_batch_size)
        if self._on_gpu:
            limit = budget.gpu_limit(settings, torch.cuda.mem_get_info(self._mesh.device)[0])
        else:
            taken += budget.CPU_RUNTIME_BYTES
            limit = budget.cpu_limit(settings, taken, psutil.virtual_memory().total)
        return budget.cache_blocks(limit, taken, self._block_bytes)


def _sample(weights: Weights) -> object:
    """Enough to tell most checkpoints of one shape apart, and the same on every rank."""
    return weights.final_norm.tolist(), weights.embedding[-1].tolist()
