"""`ling eval`, also on what `ling convert` writes."""

import json

import pytest
import torch

from ling.cli.main import main
from ling.model.sequence import Reader
from ling.text.tokenizer import load_tokenizer
from tests.fixtures.make_tiny import CORPUS
from tests.model.support import load_decoder

TEXT = CORPUS[-400:]


@pytest.fixture
def evaluate(capsys, tiny_model, tmp_path):
    def run(*flags, data=None, model=tiny_model):
        (tmp_path / "text").write_bytes(TEXT.encode() if data is None else data)
        common = ["--model", str(model), "--device", "cpu", "--dtype", "float32", "--json"]
        status = main(["eval", str(tmp_path / "text"), *common, *map(str, flags)])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


def test_figures_follow_their_definitions(evaluate, tiny_model):
    ids = load_tokenizer(tiny_model).encode(TEXT)[:101]
    plain, int4 = (
        decoder.logits(torch.cat([Reader(decoder, 64).read(part) for part in (ids[:64], ids[64:100])])).log_softmax(-1)
        for decoder in (load_decoder(tiny_model), load_decoder(tiny_model, quantize="int4"))
    )
    report = evaluate("--quantize", "int4", "--window", 64, "--max-tokens", 100)
    assert (report["tokens"], report["whole_text"]) == (100, False)
    for name, logprobs in (("perplexity", int4), ("baseline_perplexity", plain)):
        loss = torch.nn.functional.nll_loss(logprobs, torch.tensor(ids[1:]))
        assert report[name] == pytest.approx(loss.exp().item(), 1e-4)
    kl = torch.nn.functional.kl_div(int4, plain, reduction="batchmean", log_target=True)
    assert report["mean_kl"] == pytest.approx(kl.item(), 1e-4)
    assert report["top_token_agreement"] == pytest.approx((plain.argmax(1) == int4.argmax(1)).double().mean().item())


def test_a_converted_checkpoint_does_not_differ_from_quantize(evaluate, tiny_model, tmp_path, capsys):
    out = tmp_path / "new" / "int8"
    assert main(["convert", "--model", str(tiny_model), "--quantize", "int8", "--out", str(out)]) == 0
    assert f"ling serve --model {out}" in capsys.readouterr().out
    report = evaluate("--quantize", "int8", "--baseline", out)
    assert (report["baseline_precision"], report["mean_kl"], report["top_token_agreement"]) == ("int8", 0, 1)
    assert "already int8" in evaluate("--baseline", "bf16", model=out)


def test_an_8_bit_cache_is_compared_with_the_plain_one(evaluate):
    report = evaluate("--kv-cache", "int8", "--max-tokens", 60)
    assert (report["precision"], report["baseline_precision"]) == ("float32 with an int8 KV cache", "float32")
    assert 0 < report["median_kl"] < 0.01


def test_windows_text_files_give_the_same_result(evaluate):
    windows_text = TEXT.replace("\n", "\r\n")
    assert evaluate() == evaluate(data=windows_text.encode("utf-8-sig")) == evaluate(data=windows_text.encode("utf-16"))


def test_bad_input_is_named(evaluate):
    assert "fewer than two tokens" in evaluate(data=b"")
    assert "not UTF-8" in evaluate(data="café au lait".encode("latin-1"))
    assert "--baseline may be float32, bfloat16" in evaluate("--baseline", "./int5")
    assert "context is 32768" in evaluate("--window", 40000)
