"""Every server setting, declared once: a field of `Settings` is the flag `--a-b` and the variable `LING_A_B`.

Only the standard library is imported here, so that `--help` answers at once.
"""

import argparse
import math
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

GPU_MODEL = "inclusionAI/Ling-mini-2.0"
CPU_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class SettingsError(ValueError):
    """Settings that cannot work. The message names the cause and the remedy."""


def parse_size(text: str) -> int:
    """Bytes in `16GiB`, `1.5 GB` or `512M`. As with `ls` and Slurm, a bare letter is a power of 1,024."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([kmgt])(i?b?)", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with a unit, such as 16GiB or 500MB")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** ("kmgt".index(match[2]) + 1))


def _size_or_zero(text: str) -> int:
    return 0 if re.fullmatch(r"0\s*([kmgt]i?b?)?", text.strip().lower()) else parse_size(text)


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for an int or a float from `low` to `high`."""

    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high and math.isfinite(value):
                return value
        except ValueError:
            pass
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' if kind is int else ''}number {span}")

    return parse


def _one_of(*choices: str) -> dict[str, Any]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return {"parse": parse, "metavar": "|".join(choices)}


def _switch(text: str) -> bool:
    return _one_of("1", "true", "yes", "on", "0", "false", "no", "off")["parse"](text) in ("1", "true", "yes", "on")


def _text(text: str) -> str:
    if not text.strip():  # usually an unset shell variable; an empty key must not mean "no key"
        raise argparse.ArgumentTypeError("the value is empty")
    return text.strip()


def _origins(text: str) -> tuple[str, ...]:
    return tuple(origin.rstrip("/") for origin in text.replace(",", " ").split())


def _flag(
    default: Any,
    help: str,
    parse: Callable[[str], Any] = _text,
    metavar: str = "N",
    alias: str = "",
    secret: bool = False,
) -> Any:
    return field(
        default=default, repr=not secret, metadata={"help": help, "parse": parse, "metavar": metavar, "alias": alias}
    )


_count = number(int, 1)
_seconds = number(float, 0.001)


@dataclass(frozen=True)
class Settings:
    """None stands for a default that depends on the machine or the model."""

    model: str | None = _flag(
        None, f"hub id or folder (default: {GPU_MODEL}; with no GPU, {CPU_MODEL})", metavar="ID", alias="model_dir"
    )
    served_model_name: str | None = _flag(None, "the model's name in the API (default: --model)", metavar="NAME")
    host: str = _flag("127.0.0.1", "address to listen on; beyond loopback it needs --api-key", metavar="ADDRESS")
    port: int = _flag(8000, "port to listen on; 0 takes a free one", number(int, 0, 65535))
    device: str = _flag("auto", "where the model runs", **_one_of("auto", "cuda", "cpu"))
    dtype: str = _flag(
        "auto", "precision of the arithmetic; float32 needs the CPU", **_one_of("auto", "bfloat16", "float32")
    )
    quantize: Literal["int8", "int4"] | None = _flag(
        None, "quantise the weights while loading", **_one_of("int8", "int4")
    )
    random_weights: bool = _flag(False, "make up the weights; needs only config.json", _switch)
    tp: int | None = _flag(None, "tensor-parallel ranks (default: all that the launcher started, over --pp)", _count)
    ep: int | None = _flag(None, "groups that the routed experts are dealt to; divides --tp (default: --tp)", _count)
    pp: int = _flag(1, "pipeline stages, each of --tp ranks", _count)
    max_batch_size: int = _flag(64, "most requests that run at once", _count)
    batch_delay: float = _flag(
        0.0, "milliseconds for which an idle server gathers requests", number(float, 0, 10_000), "MS"
    )
    max_model_len: int | None = _flag(
        None, "most tokens in a prompt and its answer (default: the model's)", number(int, 2)
    )
    memory_limit: int | None = _flag(
        None,
        "most memory that a rank takes, such as 16GiB (default: 90% of free GPU memory; on the CPU, 2GiB of cache)",
        parse_size,
        "SIZE",
    )
    yarn: float | None = _flag(None, "stretch the model's context by this factor", number(float, 1, 1024), "FACTOR")
    kv_cache: str = _flag("auto", "precision of the KV cache; auto is --dtype", **_one_of("auto", "int8"))
    expert_memory: int | None = _flag(
        None, "most memory for a rank's routed experts; the rest stay in RAM, or on disk", parse_size, "SIZE"
    )
    speculate: str = _flag("off", "draft tokens from the request's own text", **_one_of("ngram", "off"))
    host_cache: int = _flag(0, "host memory of a rank for evicted prefixes, such as 16GiB", _size_or_zero, "SIZE")
    pin_dir: str | None = _flag(None, "folder that keeps pinned prompts from one start to the next", metavar="FOLDER")
    max_queue: int = _flag(1024, "most requests that wait for a place; more get a 429", number(int, 0))
    queue_timeout: float = _flag(300.0, "seconds that a request may wait for a place", _seconds, "SECONDS")
    drain_timeout: float = _flag(25.0, "seconds that open requests get after SIGTERM", _seconds, "SECONDS")
    rank_timeout: float = _flag(20.0, "seconds after which a silent rank or GPU is lost", number(float, 1), "SECONDS")
    share_gpu: bool = _flag(False, "let several ranks use one GPU, which is slow but tests a split", _switch)
    nccl_only: bool = _flag(False, "sum across GPUs with NCCL instead of inside the megakernel", _switch)
    api_key: str | None = _flag(None, "key that clients must send as a bearer token", metavar="KEY", secret=True)
    admin_key: str | None = _flag(None, "key that opens the admin routes", metavar="KEY", secret=True)
    allow_no_api_key: bool = _flag(False, "listen beyond loopback without --api-key", _switch)
    cors_origin: tuple[str, ...] = _flag((), "origin whose pages may use the server; may be repeated", _origins, "URL")
    profile_dir: str = _flag("ling-profiles", "folder for traces from the admin profile routes", metavar="FOLDER")
    log_level: str = _flag("info", "least severe messages logged", **_one_of("debug", "info", "warning", "error"))


# What a command that loads a model, but serves no HTTP, passes to `add_flags`.
MODEL_FLAGS = (
    "model",
    "device",
    "dtype",
    "quantize",
    "random_weights",
    "max_batch_size",
    "max_model_len",
    "memory_limit",
    "yarn",
    "kv_cache",
    "expert_memory",
)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    """Give `parser` the flags of the named settings, or of all."""
    for setting in fields(Settings):
        if names is not None and setting.name not in names:
            continue
        about = setting.metadata
        options: dict[str, Any] = {"action": "store_true"}
        text = about["help"].replace("%", "%%")
        if about["parse"] is not _switch:
            action = "extend" if isinstance(setting.default, tuple) else "store"
            options = {"action": action, "type": about["parse"], "metavar": about["metavar"]}
            text += f" (default: {setting.default})" if setting.default not in (None, ()) else ""
        flags = [flag_name(name) for name in (setting.name, about["alias"]) if name]
        parser.add_argument(*flags, default=None, help=text, **options)


def from_args(args: argparse.Namespace | None = None) -> Settings:
    """Settings from parsed flags, then from `LING_*` variables, then from the defaults."""
    values = {}
    for setting in fields(Settings):
        given = getattr(args, setting.name, None)
        variables = [f"LING_{name.upper()}" for name in (setting.name, setting.metadata["alias"]) if name]
        variable = next((name for name in variables if os.environ.get(name)), None)
        if given is not None:
            values[setting.name] = tuple(given) if isinstance(given, list) else given
        elif variable:
            try:
                values[setting.name] = setting.metadata["parse"](os.environ[variable])
            except argparse.ArgumentTypeError as error:
                raise SettingsError(f"{variable}: {error}") from None
    return Settings(**values)  # type: ignore[arg-type]


def get_args(argv: Sequence[str] | None = None) -> Settings:
    """The settings of a command line that holds server flags alone."""
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return from_args(parser.parse_args(argv))
