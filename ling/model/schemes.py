"""The two quantisation schemes, and how a compressed-tensors `quantization_config` describes them."""

from typing import Any

from ling.model.config import ModelConfig, ModelError, Quantize, possible_splits

UNQUANTIZED = 16  # `bits` of a matrix in any floating-point type
GROUP_COLUMNS = {4: 32, 8: 64}  # columns that share a scale, by bits
_BITS: dict[Quantize | None, tuple[int, int]] = {None: (UNQUANTIZED, UNQUANTIZED), "int8": (8, 8), "int4": (4, 8)}


def matrix_bits(config: ModelConfig, quantize: Quantize | None) -> tuple[int, int]:
    """Bits of the layers' matrices and of the head."""
    if config.stored_quantize and quantize not in (None, config.stored_quantize):
        raise ModelError(
            f"This checkpoint is already {config.stored_quantize}, so it cannot become {quantize}. "
            "Leave --quantize out, or name the original checkpoint."
        )
    return _BITS[config.stored_quantize or quantize]


def precisions(config: ModelConfig) -> dict[str, Quantize | None]:
    """The precisions at which a model can be served, the most exact first, each with its value of --quantize."""
    if config.stored_quantize:
        return {config.stored_quantize: None}
    return {quantize or "bfloat16": quantize for quantize in _BITS if not quantize or possible_splits(config, True)}


def describe_scheme(quantize: Quantize) -> dict[str, Any]:
    """The `quantization_config` of a converted checkpoint."""
    body, head = _BITS[quantize]

    def group(targets: list[str], bits: int) -> dict[str, Any]:
        weights = {"num_bits": bits, "type": "int", "symmetric": True, "strategy": "group"}
        return {"targets": targets, "weights": weights | {"group_size": GROUP_COLUMNS[bits]}}

    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"layers": group(["Linear", "re:.*put_linear$"], body), "head": group(["lm_head"], head)},
        "ignore": [r"re:.*\.mlp\.gate$", r"re:.*\.router\.layer$"],
        "ling_format_version": 1,
    }


def stored_scheme(described: object) -> Quantize | None:
    if not described:
        return None
    for quantize in _BITS:
        if quantize and described == describe_scheme(quantize):
            return quantize
    method = described.get("quant_method") if isinstance(described, dict) else described
    raise ModelError(
        f"this checkpoint's quantisation ({method}) is not one that this version of `ling convert` writes. "
        "Use the unquantised checkpoint with --quantize int4 or int8."
    )
