import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling.model.config import ModelConfig, ModelError, Shard, possible_splits
from ling.model.hub import find_model, read_config
from ling.model.layout import Layout
from ling.model.memory import kv_block_bytes, parameter_count, step_bytes, weight_bytes
from tests.model.support import SHAPES, config_folder, raw_config


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ("ling-mini", 16_255_643_392),
        ("ling-flash", 102_889_705_216),
        ("ling-1t", 999_705_328_640),
        ("granite", 1_334_628_352),
        ("smollm2", 134_515_008),
    ],
)
def test_parameter_counts_are_the_published_ones(shape, parameters):
    config = read_config(SHAPES / shape)
    assert parameter_count(config) == parameters
    assert sum(tensor.size for tensor in Layout(config).tensors.values()) == parameters


def test_sizes_of_ling_mini():
    config = read_config(SHAPES / "ling-mini")
    shard = Shard.of(config)
    assert len(Layout(config).tensors) == 14_813
    assert weight_bytes(config, shard, 2) == 32_511_296_512
    assert weight_bytes(config, shard, 2, "int4") < 10e9
    assert step_bytes(config, shard, 2, None) == pytest.approx(2.22e9, rel=0.002)
    assert kv_block_bytes(config, shard, 2) == 16 * 40_960


def test_both_spellings_of_half_rope():
    assert {read_config(SHAPES / shape).rotary_dim for shape in ("ling-mini", "ling-1t")} == {64}


def test_stop_tokens_come_from_both_files(tmp_path):
    config_folder(tmp_path, raw_config("ling-mini", eos_token_id=156895))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [156892, 156895]}))
    assert read_config(tmp_path).stop_tokens == (156892, 156895)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_yarn_lengthens_the_context(key, type_key):
    yarn = {type_key: "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = ModelConfig.from_dict(raw_config("ling-mini", **{key: yarn}))
    assert config.max_positions == 131_072
    assert config.yarn.attention_factor == pytest.approx(1.138629)


def test_the_yarn_flag_means_what_the_published_setting_does():
    setting = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    plain, stretched = (ModelConfig.from_dict(raw_config("ling-mini", rope_scaling=each)) for each in (None, setting))
    assert plain.with_yarn(4) == stretched == stretched.with_yarn(None)
    assert stretched.with_yarn(2) == plain.with_yarn(2)
    with pytest.raises(ModelError, match=r"from 1 to 4 .* 131,072"):
        plain.with_yarn(4.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BailingMoeForCausalLM"]}, "BailingMoeForCausalLM is not supported.*BailingMoeV2"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "2048"}, "hidden_size must be a whole number"),
        ({"use_qkv_bias": True}, "use_qkv_bias = True is not supported"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 8}}, "'longrope' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, r"\(awq\).*--quantize"),
        ({"num_key_value_heads": 5}, "5 KV heads do not divide 16"),
        ({"n_group": 7}, "7 equal groups"),
    ],
)
def test_refusals_name_the_cause(tmp_path, changes, message):
    with pytest.raises(ModelError, match=rf"config\.json: .*{message}"):
        read_config(config_folder(tmp_path, raw_config("ling-mini", **changes)))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "factor"]), inner),
    max_leaves=3,
)


@given(st.sampled_from([*raw_config("ling-mini"), "rope_scaling", "quantization_config", "rotary_dim"]), json_values)
def test_any_value_is_accepted_or_refused_plainly(key, value):
    try:
        config = ModelConfig.from_dict(raw_config("ling-mini", **{key: value}))
    except ModelError as error:
        assert str(error).endswith(".")
    else:
        assert config in {config}


def test_names_that_are_not_models(tmp_path):
    (tmp_path / "model.gguf").touch()
    for name, message in [
        (str(tmp_path), "Cannot read .*config.json"),
        (str(tmp_path / "absent"), "There is no folder"),
        (str(tmp_path / "model.gguf"), "is a file"),
        ("a/b/c", "neither a folder nor a model"),
    ]:
        with pytest.raises(ModelError, match=message):
            read_config(name)
    assert find_model(str(SHAPES / "granite" / "config.json")) == SHAPES / "granite"


@pytest.mark.parametrize("shape", ["ling-mini", "ling-flash", "granite", "smollm2"])
def test_shards_cover_the_model_once(shape):
    c = read_config(SHAPES / shape)
    for tp, ep in possible_splits(c, tiled=True):
        shards = [Shard.of(c, tp, ep, rank, tiled=True) for rank in range(tp)]
        for name, size in (("heads", c.heads), ("dense_width", c.dense_width), ("vocabulary", c.vocab_size)):
            assert [index for shard in shards for index in getattr(shard, name)] == list(range(size))
        pieces = [(expert, at) for shard in shards for expert in shard.experts for at in shard.expert_width[::64]]
        assert sorted(pieces) == [(expert, at) for expert in range(c.experts) for at in range(0, c.expert_width, 64)]
        for shard in shards:
            assert {head * c.kv_heads // c.heads for head in shard.heads} == set(shard.kv_heads)


def test_an_impossible_split_lists_those_that_work():
    with pytest.raises(ModelError, match=r"9 heads.*These work: --tp 1 --ep 1, --tp 3 --ep 1\.$"):
        Shard.of(read_config(SHAPES / "smollm2"), 2, 1)
    with pytest.raises(ModelError, match="512 would be 32 on a rank, which is not a multiple of 64"):
        Shard.of(read_config(SHAPES / "ling-mini"), 16, 16, tiled=True)
