import json
from dataclasses import replace

import pytest
import torch

from ling.model.checkpoint import Checkpoint
from ling.model.config import INDEX, ModelConfig, ModelError, Shard
from ling.model.importance import MOST_IMPORTANT, column_importance
from ling.model.layout import Layout
from ling.model.loader import empty_weights, load_weights
from ling.model.memory import weight_bytes
from tests.fixtures import write_random
from tests.model.support import (
    EXPERT,
    FIRST_FILE,
    assert_same,
    config_folder,
    copy_model,
    edit_tensors,
    load_decoder,
    raw_config,
    small_config,
    tensors_of,
)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return copy_model(tiny_model, tmp_path / "model")


@pytest.mark.parametrize("shape", ["ling-mini", "granite", "smollm2"])
@pytest.mark.parametrize(
    ("dtype", "quantize"), [(torch.float32, None), (torch.bfloat16, "int8"), (torch.bfloat16, "int4")]
)
def test_the_arithmetic_is_what_is_allocated(shape, dtype, quantize):
    config = small_config(shape)
    for shard in (Shard.of(config), Shard.of(config, 2, 1, 1)):
        tensors = tensors_of(load_weights(None, config, shard, "cpu", dtype, quantize, random=True))
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
        assert sum(storages.values()) == weight_bytes(config, shard, dtype.itemsize, quantize)
        assert all(tensor.is_contiguous() for tensor in tensors)
        assert [t.shape for t in tensors] == [t.shape for t in tensors_of(empty_weights(config, shard, quantize))]


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_head_is_padded_with_zeros(quantize):
    config = small_config("granite", vocab_size=301)
    head = load_weights(None, config, Shard.of(config, 2, 1, 1), "cpu", torch.float32, quantize, True).head.dequantize()
    assert head.any(1).tolist() == [True] * (301 - 160) + [False] * 19


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_small_pieces_and_many_threads_change_nothing(tiny_model, monkeypatch, quantize):
    expected = load_decoder(tiny_model, quantize=quantize).weights
    monkeypatch.setattr("ling.model.loader._PIECE_WEIGHTS", {"cpu": 25_000})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    with torch.inference_mode():
        assert_same(load_decoder(tiny_model, quantize=quantize).weights, expected)


def test_random_weights_have_the_stated_deviations():
    w = load_decoder(None, config=small_config("ling-mini", num_experts=256)).weights
    outer = 0.02 / 40**0.5
    found = [
        t.std().item() for t in (w.embedding, w.qkv.data, w.router, w.output.data, w.experts.down.data, w.router_bias)
    ]
    assert found == pytest.approx([1, 0.02, 0.02, outer, outer, 0.005], rel=0.1)
    assert len(w.experts.gate_up.data.flatten(0, 1)[:, 0].unique(dim=0)) == 512


def test_a_written_random_checkpoint_is_the_random_model(tmp_path, monkeypatch):
    monkeypatch.setattr("ling.model.random_weights._TILE_WEIGHTS", 5000)
    write_random.write(config_folder(tmp_path, raw_config("ling-mini", small=True)), tmp_path / "out", "cpu", 500_000)
    assert_same(load_decoder(tmp_path / "out").weights, load_decoder(None, config=small_config("ling-mini")).weights)


def test_tensors_may_differ_in_dtype(tiny_model, folder):
    edit_tensors(folder, lambda tensors: tensors.update({EXPERT: tensors[EXPERT].float()}))
    assert_same(load_decoder(folder).weights, load_decoder(tiny_model).weights)


def test_layers_past_the_last_are_left_alone(tiny_model):
    config = replace(ModelConfig.from_folder(tiny_model), layers=3)
    assert load_decoder(tiny_model, config=config).weights.qkv.shape[0] == 3


def point_outside(folder):
    (folder / INDEX).write_text(json.dumps({"weight_map": {EXPERT: f"../{FIRST_FILE}"}}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / FIRST_FILE).unlink(), f"Cannot read .*{FIRST_FILE}"),
        (lambda f: (f / INDEX).unlink(), "neither model.safetensors nor"),
        (lambda f: (f / INDEX).write_text("{"), "not valid JSON"),
        (point_outside, "outside its folder"),
        (lambda f: (f / FIRST_FILE).write_bytes((f / FIRST_FILE).read_bytes()[:-1]), f"{FIRST_FILE} is truncated"),
        (lambda f: (f / FIRST_FILE).write_bytes(b""), "not a safetensors file"),
        (lambda f: (f / FIRST_FILE).write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda f: edit_tensors(f, lambda t: t.pop(EXPERT)), f"lacks the tensor {EXPERT}"),
        (lambda f: edit_tensors(f, lambda t: t.update({EXPERT: t[EXPERT][1:]})), r"\[127, 256\].*implies \[128, 256\]"),
        (lambda f: edit_tensors(f, lambda t: t.update({EXPERT: t[EXPERT].to(torch.float8_e4m3fn)})), "is F8_E4M3"),
    ],
)
def test_damage_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message):
        load_decoder(folder)


def test_a_channel_that_the_norms_hold_down_is_important(folder):
    config, name = ModelConfig.from_folder(folder), "model.layers.0.post_attention_layernorm.weight"
    edit_tensors(folder, lambda tensors: tensors[name].index_fill_(0, torch.tensor([9]), 0))
    layout = Layout(config)
    importance = column_importance(Checkpoint(folder, config), layout)
    row = importance[layout.layers[2].qkv[0].tensor.norm]
    assert (row.argmax(), row.median()) == (9, 1) and 30 < row.max() <= MOST_IMPORTANT
    assert importance[layout.layers[0].mlp.gate.tensor.norm][9] == 1
