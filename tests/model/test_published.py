"""Checkpoints in block FP8 and compressed-tensors W4A16."""

import json
from dataclasses import fields

import pytest
import torch

from ling.model.config import INDEX, Formats, ModelConfig, ModelError, Shard
from ling.model.loader import load_weights
from ling.model.matrix import Matrix
from ling.model.memory import weight_bytes
from ling.model.sequence import Reader
from ling.model.weights import Mlp
from tests.fixtures import published, write_random
from tests.fixtures.published import ALL_BUT_EXPERTS, FP8, w4a16
from tests.model.support import config_folder, copy_model, load_decoder, pack_matrix, raw_config, tensors_of

FORMATS = {"fp8": Formats.of("fp8"), "w4a16": Formats.of("int4"), "w4a16-experts": Formats(experts="int4")}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each kind, the quantised folder and one of the same values unquantised."""
    root = tmp_path_factory.mktemp("published")
    write_random.write(config_folder(root, raw_config("ling-mini", small=True)), root / "plain", "cpu")
    for kind in FORMATS:
        published.write(root / "plain", root / kind, kind, root / f"{kind}-widened")
    return {kind: (root / kind, root / f"{kind}-widened") for kind in FORMATS}


def values_of(part):
    if isinstance(part, Matrix):
        return part.dequantize().float()
    return [values_of(part.gate_up), values_of(part.down)] if isinstance(part, Mlp) else part


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("split", [(1, 1, 0), (2, 2, 1), (2, 1, 1), (4, 2, 3)])  # the last two cut blocks and groups
def test_a_rank_holds_the_published_values_at_the_planned_size(folders, kind, split):
    configs = [ModelConfig.from_folder(folder) for folder in folders[kind]]
    shard = Shard.of(configs[0], *split)
    ours, widened = (
        load_weights(*each, shard, "cpu", torch.float32) for each in zip(folders[kind], configs, strict=True)
    )
    assert configs[0].stored_formats == FORMATS[kind]
    for field in fields(ours):
        one, other = (values_of(getattr(weights, field.name)) for weights in (ours, widened))
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    assert sum(tensor.nbytes for tensor in tensors_of(ours)) == weight_bytes(configs[0], shard, 4)
    assert ours.experts.nbytes < 0.26 * widened.experts.nbytes


@pytest.mark.parametrize("kind", FORMATS)
def test_logits_are_those_of_the_published_values(folders, kind):
    ours, widened = (d.logits(Reader(d, 9).read(range(9))) for d in map(load_decoder, folders[kind]))
    torch.testing.assert_close(ours, widened, rtol=0, atol=1e-5)


def test_fp8_blocks_may_be_ragged(tmp_path):
    raw = raw_config("smollm2", small=True, hidden_size=192, num_attention_heads=3, intermediate_size=320)
    write_random.write(config_folder(tmp_path, raw), tmp_path / "plain", "cpu")
    published.write(tmp_path / "plain", tmp_path / "fp8", "fp8", tmp_path / "widened")
    ours, widened = (load_decoder(tmp_path / name).weights for name in ("fp8", "widened"))
    for name in ("qkv", "output", "dense"):
        torch.testing.assert_close(values_of(getattr(ours, name)), values_of(getattr(widened, name)), rtol=0, atol=0)


def test_every_e4m3_number_is_widened_exactly():
    codes = torch.arange(1024).to(torch.uint8).view(torch.float8_e4m3fn).view(16, 64)
    numbers = ~codes.float().isnan()
    assert pack_matrix(codes, torch.ones(16, 1), 8).dequantize()[numbers].equal(codes.float()[numbers])


@pytest.mark.parametrize(
    ("described", "formats"),
    [
        *((published.KINDS[kind][0], formats) for kind, formats in FORMATS.items()),
        (w4a16([]), Formats.of("int4", "int4")),
        (
            FP8 | {"modules_to_not_convert": ["lm_head", "attention.dense", "model.layers.0.mlp"]},
            Formats(qkv="fp8", shared="fp8", experts="fp8"),
        ),
    ],
)
def test_the_config_alone_gives_the_formats(described, formats):
    raw = raw_config("ling-mini", small=True, quantization_config=described)
    assert ModelConfig.from_dict(raw).stored_formats == formats


def test_the_tensors_overrule_an_ignore_list_in_other_names(folders, tmp_path):
    described = w4a16(["lm_head", "re:.*self_attn"])
    folder = copy_model(folders["w4a16-experts"][0], tmp_path / "model", quantization_config=described)
    weights = load_decoder(folder).weights
    assert (weights.qkv.bits, weights.shared.down.bits, weights.experts.down.bits) == (16, 16, 4)


@pytest.mark.parametrize(
    ("described", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, r"\(gptq\)"),
        (FP8 | {"weight_block_size": None}, "fp8 without blocks"),
        (FP8 | {"weight_block_size": [1, 32]}, r"fp8 in blocks of \[1, 32\]"),
        (FP8 | {"fmt": "e5m2"}, "fp8 in e5m2"),
        (w4a16() | {"format": "float-quantized"}, "compressed-tensors float-quantized"),
        (w4a16() | {"transform_config": {"config_groups": {}}}, "with a transform_config"),
        (w4a16() | {"ling_format_version": 2}, "version 2"),
        (w4a16(num_bits=3), "int3"),
        (w4a16(symmetric=False), "zero points"),
        (w4a16(actorder="group"), "reordered groups"),
        (w4a16(group_size=16), "groups of 16"),
        (w4a16(["re:("]), "malformed"),
        (w4a16([*ALL_BUT_EXPERTS, r"re:model\.layers\.2\."]), r"layers\.1\..* is int4 but .*layers\.2\..* unquantised"),
    ],
)
def test_other_quantisations_are_refused_by_name(described, message):
    with pytest.raises(ModelError, match=message):
        ModelConfig.from_dict(raw_config("ling-mini", small=True, quantization_config=described))


def test_fp8_weights_are_never_read_without_their_scales(folders, tmp_path):
    folder = copy_model(folders["fp8"][0], tmp_path / "model")
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    (folder / INDEX).write_text(json.dumps({"weight_map": {k: v for k, v in places.items() if "scale" not in k}}))
    with pytest.raises(ModelError, match="is F8_E4M3"):
        load_decoder(folder)
