"""The checks of `ling doctor`. Libraries are imported inside them, so that a broken one is a finding."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from itertools import permutations
from pathlib import Path
from typing import Literal

import psutil

from ling.model.config import ModelConfig, ModelError, Shard
from ling.model.hub import find_model
from ling.model.memory import weight_bytes
from ling.server.process import listen
from ling.settings import CPU_MODEL, GPU_MODEL, Settings

_OLDEST_CAPABILITY = 80
_NCCL_SHARED_BYTES = 2**30
_KERNEL_CACHE_BYTES = 2**28


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    remedy: str = ""


_NO_GPU = Finding("skip", "no GPU is in use")
_NO_MODEL = Finding("skip", "needs the model's config")


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def _free_disk(path: Path) -> int:
    return shutil.disk_usage(next(folder for folder in (path, *path.absolute().parents) if folder.exists())).free


class Machine:
    """Earlier checks leave here what later ones need."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.has_nvidia = False
        self.gpus = 0
        self.name, self.folder = "", Path()
        self.config: ModelConfig | None = None
        self.download_bytes = 0

    def driver(self) -> Finding:
        if self.settings.device == "cpu":
            return _NO_GPU
        if not shutil.which("nvidia-smi"):
            remedy = "If this machine has an NVIDIA GPU, install its driver; in Docker, add --gpus all."
            return Finding("warn", "nvidia-smi is not installed", remedy)
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        reply = subprocess.run(query, capture_output=True, text=True, timeout=60)
        if reply.returncode:
            raise RuntimeError(" ".join((reply.stdout + reply.stderr).split()))
        self.has_nvidia = True
        return Finding("ok", f"NVIDIA {reply.stdout.split()[0]}")

    def torch(self) -> Finding:
        import torch

        if self.settings.device != "cpu" and torch.cuda.is_available():
            self.gpus = torch.cuda.device_count()
            return Finding("ok", f"{torch.__version__} with CUDA {torch.version.cuda}")
        if not self.has_nvidia and self.settings.device != "cuda":
            return Finding("ok", f"{torch.__version__}; models run on the CPU")
        remedy = "Install a CUDA build of torch, or pass --device cpu."
        if torch.version.cuda:
            remedy = f"Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}."
        return Finding("fail", f"{torch.__version__} finds no GPU", remedy)

    def cards(self) -> Finding:
        if not self.gpus:
            return _NO_GPU
        import torch

        from ling.kernels.card import card

        cards = {torch.cuda.get_device_name(i): card(f"cuda:{i}") for i in range(self.gpus)}
        detail = f"{self.gpus} x " + " or ".join(
            f"{name} (sm_{c.capability}, {c.programs} SMs, {c.shared_bytes // 1024} KiB shared a block)"
            for name, c in cards.items()
        )
        if any(c.capability < _OLDEST_CAPABILITY for c in cards.values()):
            return Finding("fail", detail, "The kernels need sm_80 or newer. Choose cards with CUDA_VISIBLE_DEVICES.")
        return Finding("ok", detail)

    def triton(self) -> Finding:
        if not self.gpus:
            return _NO_GPU
        from triton.experimental import gluon  # noqa: F401

        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            return Finding("fail", "Triton finds no C compiler for its launchers", "Install gcc, or set CC.")
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return Finding("warn", "Triton may not find Python.h", "Install Python's headers, such as python3-dev.")
        return Finding("ok", f"{version('triton')}, with Gluon and a C compiler")

    def peer_access(self) -> Finding:
        if self.gpus < 2:
            return Finding("skip", "needs several GPUs")
        import torch

        for a, b in permutations(range(self.gpus), 2):
            if not torch.cuda.can_device_access_peer(a, b):
                remedy = "Across them, decoding is slower, through NCCL. `nvidia-smi topo -p2p w` shows linked cards."
                return Finding("warn", f"GPU {a} cannot reach the memory of GPU {b}", remedy)
        return Finding("ok", "every GPU reaches every other")

    def shared_memory(self) -> Finding:
        free = shutil.disk_usage("/dev/shm").free
        detail = f"{_gib(free)} free in /dev/shm"
        if self.gpus > 1 and free < _NCCL_SHARED_BYTES:
            return Finding("warn", detail, "NCCL may need more between ranks. In Docker, add --shm-size=1g.")
        return Finding("ok", detail)

    def port(self) -> Finding:
        listen(self.settings).close()
        return Finding("ok", f"{self.settings.host} port {self.settings.port} is free")

    def model(self) -> Finding:
        self.name = self.settings.model or (GPU_MODEL if self.gpus else CPU_MODEL)
        self.folder = find_model(self.name, weights=False)
        self.config = ModelConfig.from_folder(self.folder)
        return Finding("ok", f"{self.name} is a {self.config.architecture}")

    def tokenizer(self) -> Finding:
        if not self.config:
            return _NO_MODEL
        from ling.text.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(
            self.folder, made_up_size=self.config.vocab_size if self.settings.random_weights else None
        )
        if not tokenizer.template:
            return Finding("warn", "it has no chat template", "Use /v1/completions, or an instruction-tuned model.")
        return Finding("ok", f"{tokenizer.token_count:,} tokens and a chat template")

    def checkpoint(self) -> Finding:
        if not self.config or self.settings.random_weights:
            return Finding("skip", "the weights are made up") if self.config else _NO_MODEL
        from ling.model.checkpoint import Checkpoint

        try:
            files = Checkpoint(self.folder, self.config).files
        except ModelError:
            present = sum(file.stat().st_size for file in self.folder.glob("*.safetensors") if file.exists())
            whole = weight_bytes(self.config, Shard.of(self.config), 2)
            if Path(self.name).expanduser().exists() or present >= whole:
                raise
            self.download_bytes = whole - present
            return Finding("warn", f"about {_gib(whole - present)} is not downloaded yet", "`ling serve` downloads it.")
        size = _gib(sum(file.stat().st_size for file in files))
        return Finding("ok", f"every tensor is whole and of the right shape ({size})")

    def disk(self) -> Finding:
        free = _free_disk(self.folder)
        if free < self.download_bytes:
            return Finding("fail", f"only {_gib(free)} free in {self.folder}", "Free some, or set HF_HOME elsewhere.")
        if self.gpus:
            from triton import knobs

            if _free_disk(Path(knobs.cache.dir)) < _KERNEL_CACHE_BYTES:
                return Finding("fail", f"no room for kernels in {knobs.cache.dir}", "Set TRITON_CACHE_DIR elsewhere.")
        return Finding("ok", f"{_gib(free)} free")

    def memory(self) -> Finding:
        if not self.config:
            return _NO_MODEL
        import torch

        from ling.engine.budget import dtype_name

        itemsize = getattr(torch, dtype_name(self.settings, self.config, self.gpus > 0)).itemsize
        weights = weight_bytes(
            self.config, Shard.of(self.config), itemsize, self.settings.quantize, self.settings.expert_memory
        )
        free = [torch.cuda.mem_get_info(i)[0] for i in range(self.gpus)] or [psutil.virtual_memory().available]
        detail = f"the weights take {_gib(weights)}, and {' + '.join(map(_gib, free))} is free"
        if weights < free[0]:
            return Finding("ok", detail)
        remedy = "`ling plan` finds a precision and a split that fit."
        return Finding("warn" if weights < sum(free) else "fail", detail, remedy)

    def kernels(self) -> Finding:
        if not self.gpus or not self.config:
            return _NO_MODEL if self.gpus else _NO_GPU
        from ling.engine.gpu.check import check_kernels

        error = check_kernels(self.config, self.settings.quantize or self.config.stored_quantize, "cuda:0")
        return Finding("ok", f"log-probabilities are within {error:.3f} (median) of the PyTorch decoder's")


# Each check, and the remedy for an error that it raises. The server's own errors already hold theirs.
_CHECKS = {
    Machine.driver: "Reinstall the NVIDIA driver, or reboot if it was just updated.",
    Machine.torch: "Reinstall torch.",
    Machine.cards: "See whether nvidia-smi shows the cards as healthy.",
    Machine.triton: "Install Triton 3.6 or newer.",
    Machine.peer_access: "See whether nvidia-smi shows the cards as healthy.",
    Machine.shared_memory: "Mount a tmpfs at /dev/shm.",
    Machine.port: "",
    Machine.model: "",
    Machine.tokenizer: "",
    Machine.checkpoint: "",
    Machine.disk: "Check the folder's permissions.",
    Machine.memory: "",
    Machine.kernels: "Free the GPU and mend any failure above. If it stays, report it with `ling doctor --json`.",
}


def examine(settings: Settings) -> Iterator[tuple[str, Finding]]:
    machine = Machine(settings)
    for check, remedy in _CHECKS.items():
        try:
            finding = check(machine)
        except Exception as error:
            finding = Finding("fail", str(error).strip() or type(error).__name__, remedy)
        yield check.__name__.replace("_", " "), finding
