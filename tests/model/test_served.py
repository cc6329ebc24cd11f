"""Quantised checkpoints and experts on disk, through a real server."""

import re

import httpx
import pytest
import torch

from ling.model.sequence import Reader
from tests.fixtures import published
from tests.model.support import load_decoder
from tests.servers import Server

PROMPT = list(range(40, 60))


@pytest.mark.parametrize(("kind", "split"), [("fp8", ("--tp", 2, "--ep", 1)), ("w4a16-experts", ())])
def test_a_published_checkpoint_answers_with_its_experts_on_disk(tiny_model, tmp_path, kind, split):
    published.write(tiny_model, tmp_path / kind, kind, tmp_path / "widened")
    flags = ("--model", tmp_path / kind, "--served-model-name", "tiny", "--device", "cpu", "--dtype", "float32")
    with Server(*flags, "--expert-memory", "2MiB", *split) as server:
        reply = server.client().completions.create(model="tiny", prompt=PROMPT, max_tokens=8, temperature=0, logprobs=1)
        metrics = dict(re.findall(r"expert_(hits|reads)_total\S* (\S+)", httpx.get(f"{server.url}/metrics").text))
    decoder = load_decoder(tmp_path / "widened", torch.float32)
    reader, ids, expected = Reader(decoder, 32), PROMPT, []
    for _ in range(8):
        best = decoder.logits(reader.read(ids))[-1].log_softmax(-1).max(-1)
        ids, expected = [int(best.indices)], [*expected, float(best.values)]
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert 0 < float(metrics["hits"]) < float(metrics["reads"])
