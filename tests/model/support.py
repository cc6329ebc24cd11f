import json
import shutil
from dataclasses import fields
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.loader import load_weights
from ling.model.matrix import Matrix
from ling.model.quantize import quantize_fp8, quantize_groups

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHAPES = FIXTURES / "shapes"
FIRST_FILE = "model-00001-of-00002.safetensors"  # of the tiny checkpoint
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"  # in that file
SMALL_LING = {
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "intermediate_size": 256,
    "vocab_size": 301,
    "num_experts": 16,
}
SMALL_LING |= {"moe_intermediate_size": 128, "moe_shared_expert_intermediate_size": 256, "num_experts_per_tok": 4}
SMALL_LING |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "eos_token_id": 300}
SMALL_OTHER = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 301}
SMALL_OTHER |= {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL = {"ling-mini": SMALL_LING, "granite": SMALL_OTHER, "smollm2": SMALL_OTHER}


def raw_config(shape, small=False, **changes):
    return json.loads((SHAPES / shape / "config.json").read_text()) | (SMALL[shape] if small else {}) | changes


def small_config(shape, **changes):
    return ModelConfig.from_dict(raw_config(shape, small=True, **changes))


def config_folder(folder, raw):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(raw))
    return folder


def copy_model(source, folder, **changes):
    shutil.copytree(source, folder)
    return config_folder(folder, json.loads((source / "config.json").read_text()) | changes)


def load_decoder(folder, dtype=torch.float32, quantize=None, config=None):
    """Random weights if `folder` is None."""
    config = config or ModelConfig.from_folder(folder)
    shard = Shard.of(config)
    weights = load_weights(folder, config, shard, "cpu", dtype, quantize, random=folder is None)
    return Decoder(config, shard, weights, max_positions=1024)


def tensors_of(value):
    """Every tensor in `Weights`, in a fixed order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if value is None or isinstance(value, int):
        return []
    return [tensor for field in fields(value) for tensor in tensors_of(getattr(value, field.name))]


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / FIRST_FILE).items()}
    edit(tensors)
    save_file(tensors, folder / FIRST_FILE)


def assert_same(one, other):
    torch.testing.assert_close(tensors_of(one), tensors_of(other), rtol=0, atol=0)


def pack_matrix(codes, scales, bits):
    matrix = Matrix.empty(tuple(codes.shape), bits, torch.bfloat16, codes.device, codes.is_floating_point())
    matrix.store(codes, scales)
    return matrix


def quantize_matrix(weight, bits, importance=None, floating=False):
    return pack_matrix(*(quantize_fp8(weight) if floating else quantize_groups(weight, bits, importance)), bits)
