"""The formats of quantised matrices, and the `quantization_config` that `ling convert` writes."""

from typing import Any

from ling.model.config import Format, Formats, ModelConfig, ModelError, Quantize, possible_splits

UNQUANTIZED = 16  # `bits` of a matrix in any floating-point type
GROUP_COLUMNS = {4: 32, 8: 64}  # columns that share a scale, by bits
FP8_SCALE_ROWS = 8  # rows that share an FP8 scale in memory
FP8_BLOCK = 128  # rows and columns that share one in a checkpoint
CONVERTED_VERSION = 1
BITS: dict[Format | None, int] = {None: UNQUANTIZED, "int4": 4, "int8": 8, "fp8": 8}
_CONVERTED: dict[Quantize, Formats] = {"int8": Formats.of("int8", "int8"), "int4": Formats.of("int4", "int8")}


def scale_suffix(held: Format) -> str:
    """What follows a weight's name in that of its scales."""
    return "_scale_inv" if held == "fp8" else "_scale"


def matrix_formats(config: ModelConfig, quantize: Format | None) -> Formats:
    """How a model is held with this value of --quantize."""
    if config.stored_quantize and quantize not in (None, config.stored_quantize):
        raise ModelError(
            f"This checkpoint is already {config.stored_quantize}, so it cannot become {quantize}. "
            "Leave --quantize out, or name the original checkpoint."
        )
    return config.stored_formats if config.stored_quantize or not quantize else Formats.of(quantize, "int8")


def precisions(config: ModelConfig) -> dict[str, Quantize | None]:
    """The precisions at which a model can be served, the most exact first, each with its value of --quantize."""
    if config.stored_quantize:
        return {config.stored_quantize: None}
    return {"bfloat16": None} | {quantize: quantize for quantize in _CONVERTED if possible_splits(config, True)}


def describe_scheme(quantize: Quantize) -> dict[str, Any]:
    """The `quantization_config` of a converted checkpoint."""
    body, head = BITS[quantize], BITS[_CONVERTED[quantize].head]

    def group(targets: list[str], bits: int) -> dict[str, Any]:
        weights = {"num_bits": bits, "type": "int", "symmetric": True, "strategy": "group"}
        return {"targets": targets, "weights": weights | {"group_size": GROUP_COLUMNS[bits]}}

    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"layers": group(["Linear", "re:.*put_linear$"], body), "head": group(["lm_head"], head)},
        "ignore": [r"re:.*\.mlp\.gate$", r"re:.*\.router\.layer$"],
        "ling_format_version": CONVERTED_VERSION,
    }
