import fcntl
import json
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file

from ling.model.config import CONVERSION_RECORD, ModelConfig, ModelError, Shard
from ling.model.convert import convert
from ling.model.loader import load_weights
from ling.model.sequence import Reader
from tests.fixtures import write_random
from tests.model.support import EXPERT, assert_same, config_folder, copy_model, edit_tensors, load_decoder, raw_config

FILE_WEIGHTS = 4_000_000


@pytest.fixture(scope="module")
def converted(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("int4")
    convert(tiny_model, out, "int4", file_weights=FILE_WEIGHTS)
    return out


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("tp", "ep", "rank"), [(1, 1, 0), (2, 1, 1)])
def test_loading_it_gives_the_bits_of_quantising_while_loading(tiny_model, converted, tp, ep, rank):
    def load(folder, quantize):
        config = ModelConfig.from_folder(folder)
        return load_weights(folder, config, Shard.of(config, tp, ep, rank), "cpu", torch.bfloat16, quantize)

    assert_same(load(converted, None), load(tiny_model, "int4"))


@pytest.mark.parametrize(("shape", "quantize"), [("granite", "int4"), ("smollm2", "int8")])
def test_tied_heads_and_stacked_experts(tmp_path, shape, quantize):
    write_random.write(config_folder(tmp_path, raw_config(shape, small=True)), tmp_path / "plain", "cpu")
    convert(tmp_path / "plain", tmp_path / "out", quantize)
    assert_same(load_decoder(tmp_path / "out").weights, load_decoder(tmp_path / "plain", quantize=quantize).weights)


def test_the_compressed_tensors_library_reads_it(converted):
    described = json.loads((converted / "config.json").read_text())["quantization_config"]
    groups = QuantizationConfig.model_validate(described).config_groups
    tensors = {name: tensor for path in converted.glob("*.safetensors") for name, tensor in load_file(path).items()}
    weights = load_decoder(converted).weights
    for module, group, matrix in [
        ("lm_head", "head", weights.head),
        ("model.layers.2.attention.query_key_value", "layers", weights.qkv[2]),
        ("model.layers.3.mlp.experts.5.down_proj", "layers", weights.experts.down[2, 5]),
    ]:
        parts = {name: tensors[f"{module}.{name}"] for name in ("weight_packed", "weight_scale", "weight_shape")}
        assert PackedQuantizationCompressor.decompress(parts, groups[group])["weight"].equal(matrix.dequantize())


def test_transformers_runs_a_converted_llama(tmp_path):
    raw = raw_config("smollm2", small=True, model_type="llama")
    write_random.write(config_folder(tmp_path, raw), tmp_path / "plain", "cpu")
    convert(tmp_path / "plain", tmp_path / "out", "int4")
    model, ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), load_decoder(tmp_path / "out")
    with torch.no_grad():
        theirs = model(torch.tensor([[5, 6, 7]])).logits[0].float()
    assert model.lm_head.weight.equal(ours.weights.head.dequantize()[:301])
    assert (ours.logits(Reader(ours, 3).read([5, 6, 7])) - theirs).abs().max() < 0.01 * theirs.abs().max()


KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys
from ling.model import convert, writer

def save_file(tensors, path, metadata, save=writer.save_file):
    save(tensors, path, metadata)
    if "00003-of" in path.name:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

writer.save_file = save_file
convert.convert(*map(pathlib.Path, sys.argv[1:3]), "int4", file_weights=int(sys.argv[3]))
"""


def test_resumes_after_a_kill(tiny_model, converted, tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, tiny_model, tmp_path, str(FILE_WEIGHTS)]
    assert subprocess.run(command, timeout=600).returncode == -signal.SIGKILL
    with pytest.raises(ModelError, match="unfinished conversion"):
        ModelConfig.from_folder(tmp_path)
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.safetensors")}
    convert(tiny_model, tmp_path, "int4", file_weights=FILE_WEIGHTS)
    assert len(finished) == 2 and finished == {path: path.stat().st_mtime_ns for path in finished}
    assert contents(tmp_path) == contents(converted)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_never_writes_over_other_work(tiny_model, converted, tmp_path):
    before = contents(converted), contents(tiny_model)
    for source, out, quantize, message in [
        (tiny_model, tiny_model, "int4", "holds other files"),
        (tiny_model, tiny_model / "config.json", "int4", "is a file"),
        (tiny_model, converted, "int8", "another precision"),
        (copy_model(tiny_model, tmp_path / "other", rope_theta=1e4), converted, "int4", "other weights"),
        (converted, tmp_path / "twice", "int4", "already int4"),
    ]:
        with pytest.raises(ModelError, match=message):
            convert(source, out, quantize, file_weights=FILE_WEIGHTS)
    with (converted / CONVERSION_RECORD).open() as record, pytest.raises(ModelError, match="Another conversion"):
        fcntl.flock(record, fcntl.LOCK_EX)
        convert(tiny_model, converted, "int4", file_weights=FILE_WEIGHTS)
    assert (contents(converted), contents(tiny_model)) == before


def test_damaged_weights_are_not_converted(tiny_model, tmp_path):
    source = copy_model(tiny_model, tmp_path / "model")
    edit_tensors(source, lambda tensors: tensors[EXPERT][3].fill_(torch.nan))
    with pytest.raises(ModelError, match=f"{EXPERT} holds NaN"):
        convert(source, tmp_path / "out", "int4")
    assert not (tmp_path / "out" / "config.json").exists()


def test_is_not_quantised_again(converted):
    with pytest.raises(ModelError, match="already int4"):
        load_decoder(converted, quantize="int8")
