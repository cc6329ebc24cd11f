"""Puts a model and a batch in the terms that the decode kernels use."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ling.batch import BLOCK_TOKENS, Batch
from ling.kernels.decode.arguments import ROW, Model, Packed
from ling.kernels.decode.geometry import ABSENT, Shape, Tiling
from ling.kernels.decode.host import ROW_VARIANTS, DeviceSampler, Launches, Megakernel, MegakernelParts
from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.matrix import Matrix
from ling.model.sampler import SlotState
from ling.model.schemes import UNQUANTIZED
from ling.model.weights import Weights


def _matrices(weights: Weights) -> dict[str, Matrix | None]:
    router = None if weights.router is None else Matrix(UNQUANTIZED, weights.router)
    matrices = {"qkv": weights.qkv, "output": weights.output, "router": router, "head": weights.head}
    for name, mlp in (("dense", weights.dense), ("shared", weights.shared), ("experts", weights.experts)):
        matrices |= {f"{name}_up": mlp.gate_up if mlp else None, f"{name}_down": mlp.down if mlp else None}
    return matrices


def kernel_shape(config: ModelConfig, shard: Shard, weights: Weights, int8_cache: bool = False) -> Shape:
    tilings = dict.fromkeys(_matrices(weights), ABSENT)
    for name, matrix in _matrices(weights).items():
        if matrix:
            on_host = weights.expert_store is not None and name.startswith("experts")
            tilings[name] = Tiling.of(matrix.bits, matrix.shape[-2], matrix.shape[-1], matrix.floating, on_host)
    return Shape(
        ranks=shard.tp,
        layers=len(shard.layers),
        dense_layers=len(shard.dense_layers),
        hidden=config.hidden,
        heads=len(shard.heads),
        kv_heads=len(shard.kv_heads),
        head_dim=config.head_dim,
        rotary_dim=config.rotary_dim,
        qk_norm=config.qk_norm,
        norm_eps=config.norm_eps,
        score_scale=config.score_scale,
        embedding_scale=config.embedding_scale,
        branch_scale=config.branch_scale,
        logit_scale=config.logit_scale,
        experts=config.experts if shard.moe_layers else 0,
        own_experts=len(shard.experts) if shard.moe_layers else 0,
        experts_per_token=config.experts_per_token,
        expert_groups=config.expert_groups,
        kept_groups=config.kept_groups,
        softmax_router=config.router == "softmax",
        router_bias=weights.router_bias is not None,
        routed_scale=config.routed_scale,
        int8_cache=int8_cache,
        expert_table=weights.expert_store is not None,
        **tilings,
    )


def kernel_model(weights: Weights, rope: Tensor) -> Model:
    def or_any(tensor: Tensor | None) -> Tensor:
        return rope if tensor is None else tensor

    store = weights.expert_store
    return Model(
        embedding=weights.embedding,
        attention_norm=weights.attention_norm,
        qk_norm=or_any(weights.qk_norm),
        rope=rope,
        mlp_norm=weights.mlp_norm,
        router_bias=or_any(weights.router_bias),
        final_norm=weights.final_norm,
        expert_addresses=store.addresses if store else rope,
        expert_uses=store.uses if store else rope,
        **{
            name: Packed(matrix.data, or_any(matrix.scales)) if matrix else Packed(rope, rope)
            for name, matrix in _matrices(replace(weights, experts=None) if store else weights).items()
        },
    )


def kernel_rows(batch: Batch) -> NDArray[np.void]:
    """Each row at its last token. `SAMPLING` starts with the settings that end a ROW, in the same order."""
    count = len(batch.slots)
    words = np.empty((count, ROW.itemsize // 4), np.int32)
    words[:, 0] = batch.tokens[:, -1]
    words[:, 1] = batch.positions + batch.lengths - 1
    words[:, 2] = batch.slots
    words[:, 3] = batch.budgets
    words[:, 4] = 0
    words[:, 5:] = np.ascontiguousarray(batch.sampling).view(np.int32).reshape(count, -1)[:, : words.shape[1] - 5]
    return words.view(ROW).ravel()


def verifying_rows(batch: Batch) -> tuple[NDArray[np.void], NDArray[np.intp]]:
    """A row for every token and draft of a batch, and the row of the batch that each comes from."""
    origins = np.repeat(np.arange(len(batch.slots)), batch.lengths)
    depths = np.arange(len(origins)) - (batch.lengths.cumsum() - batch.lengths)[origins]
    from_end = depths - batch.lengths[origins]
    rows = kernel_rows(batch)[origins]
    rows["token"], rows["position"] = batch.tokens[origins, from_end], batch.positions[origins] + depths
    rows["drafts_deep"], rows["budget"] = depths, 1 + (from_end < -1)  # 2 says that a draft follows
    return rows, origins


def device_sampler(state: SlotState, token_count: int, positions: int) -> DeviceSampler:
    launches = Launches(state.marks.device, len(state.marks), math.ceil(positions / BLOCK_TOKENS))
    return DeviceSampler(launches, state.last_token, state.stopped, state.marks, state.bias, token_count)


def megakernel(
    decoder: Decoder, sampler: DeviceSampler, most_rows: int, int8_cache: bool = False, **options: Any
) -> Megakernel:
    shape = kernel_shape(decoder.config, decoder.shard, decoder.weights, int8_cache)
    return Megakernel(shape, kernel_model(decoder.weights, decoder.rope), sampler, most_rows, **options)


def verifier(decoder: Decoder, sampler: DeviceSampler, most_tokens: int, **options: Any) -> Megakernel:
    return megakernel(decoder, sampler, most_tokens, verifies=True, variants=ROW_VARIANTS[1:], **options)


def megakernel_parts(
    decoder: Decoder, sampler: DeviceSampler, most_rows: int, int8_cache: bool = False
) -> MegakernelParts:
    shard, model = decoder.shard, kernel_model(decoder.weights, decoder.rope)
    shape = kernel_shape(decoder.config, shard, decoder.weights, int8_cache)
    return MegakernelParts(shape, model, sampler, most_rows, shard.rank, shard.experts.start)
