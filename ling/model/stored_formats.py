"""Which matrices of a checkpoint are quantised, and how, from its `quantization_config` and its tensors' names."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NoReturn

from ling.model.config import Format, Formats, ModelConfig, ModelError
from ling.model.layout import Layout, Stored
from ling.model.schemes import CONVERTED_VERSION, FP8_BLOCK, GROUP_COLUMNS, scale_suffix

Raw = dict[str, Any]
_INTEGERS: dict[int, Format] = {4: "int4", 8: "int8"}


@dataclass(frozen=True)
class _Scheme:
    usual: Format
    format_of: Callable[[Stored], Format | None]  # going by the config alone


def stored_formats(described: object, config: ModelConfig, names: Container[str]) -> Formats:
    """`names` are the checkpoint's tensors, if known. They overrule the config, whose lists may use other names."""
    try:
        scheme = _scheme(described)
    except (AttributeError, KeyError, TypeError, StopIteration, re.error):
        raise ModelError("its quantization_config is malformed. Restore the published file.") from None
    first: dict[str, tuple[Stored, Format | None]] = {}
    for tensor in Layout(config).tensors.values():
        if tensor.stack is None:
            continue
        held = scheme.format_of(tensor)
        if tensor.name + scale_suffix(scheme.usual) in names:
            held = held or scheme.usual
        elif tensor.name in names:
            held = None
        other, other_held = first.setdefault(tensor.stack, (tensor, held))
        if held != other_held:
            raise ModelError(
                f"{other.name} is {other_held or 'unquantised'} but {tensor.name} is {held or 'unquantised'}, and "
                "matrices of one kind must share a format. Use the unquantised checkpoint with --quantize."
            )
    return Formats(**{stack: held for stack, (_, held) in first.items()})


def _scheme(described: Any) -> _Scheme:
    method = described.get("quant_method")
    if method == "fp8":
        return _block_fp8(described)
    if method == "compressed-tensors":
        return _packed_integers(described)
    _refuse(str(method))


def _refuse(name: str) -> NoReturn:
    raise ModelError(
        f"this checkpoint's quantisation ({name}) is not supported. Use one in block FP8 or in symmetric "
        "compressed-tensors W4A16, or the unquantised one with --quantize int4 or int8."
    )


def _module(tensor: Stored) -> str:
    return tensor.name.removesuffix(".weight")


def _block_fp8(described: Raw) -> _Scheme:
    if (kind := described.get("fmt") or "e4m3") != "e4m3":
        _refuse(f"fp8 in {kind}")
    if (block := described.get("weight_block_size")) != [FP8_BLOCK, FP8_BLOCK]:
        _refuse(f"fp8 in blocks of {block}" if block else "fp8 without blocks")
    left = {*(described.get("modules_to_not_convert") or ()), *(described.get("ignored_layers") or ())}

    def format_of(tensor: Stored) -> Format | None:
        parts = _module(tensor).split(".") if left else []
        named = any(".".join(parts[: at + 1]) in left or ".".join(parts[at:]) in left for at in range(len(parts)))
        return None if named or tensor.stack == "head" else "fp8"

    return _Scheme("fp8", format_of)


def _packed_integers(described: Raw) -> _Scheme:
    if (version := described.get("ling_format_version", CONVERTED_VERSION)) != CONVERTED_VERSION:
        _refuse(f"version {version} of `ling convert`'s format")
    for key in ("kv_cache_scheme", "transform_config", "sparsity_config"):
        if described.get(key) and described[key].get("format") != "dense":
            _refuse(f"compressed-tensors with a {key}")
    groups = list(described["config_groups"].values())
    formats = [_group_format(group, group.get("format") or described.get("format")) for group in groups]
    targets, ignored = [_Targets(group["targets"]) for group in groups], _Targets(described.get("ignore") or [])

    def format_of(tensor: Stored) -> Format | None:
        fits = [each.fit(tensor) for each in targets]
        return formats[fits.index(max(fits))] if max(fits) and not ignored.fit(tensor) else None

    return _Scheme(next(iter(formats)), format_of)


def _group_format(group: Raw, layout: object) -> Format:
    weights = group["weights"]
    bits, strategy, size = weights["num_bits"], weights.get("strategy"), weights.get("group_size")
    if layout != "pack-quantized":
        _refuse(f"compressed-tensors {layout}")
    if weights.get("type", "int") != "int" or bits not in _INTEGERS:
        _refuse(f"compressed-tensors {weights.get('type', 'int')}{bits}")
    problems = {
        "quantised activations": group.get("input_activations") or group.get("output_activations"),
        "zero points": not weights.get("symmetric", True),
        "reordered groups": weights.get("actorder") in (True, "group", "dynamic"),
        f"a scale for each {strategy}": strategy not in ("group", "channel"),
        f"groups of {size}": strategy == "group" and size % GROUP_COLUMNS[bits],
    }
    for problem, found in problems.items():
        if found:
            _refuse(f"compressed-tensors int{bits} with {problem}")
    return _INTEGERS[bits]


class _Targets:
    """Modules as compressed-tensors lists them: by name, by a pattern after `re:`, or by class."""

    def __init__(self, entries: list[str]) -> None:
        self._names = set(entries)
        self._patterns = [re.compile(entry.removeprefix("re:")) for entry in entries if entry.startswith("re:")]

    def fit(self, tensor: Stored) -> int:
        """0 if the tensor is not listed, and otherwise the higher the more exactly it is."""
        module = _module(tensor)
        if module in self._names:
            return 3
        if any(pattern.match(module) for pattern in self._patterns):
            return 2
        return int("Linear" in self._names and len(tensor.shape) == 2)
