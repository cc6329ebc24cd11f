"""The server on a GPU against the PyTorch decoder in float32, on the tiny checkpoint."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ling.engine.gpu.check import check_kernels
from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.loader import load_weights
from ling.model.sequence import Reader
from tests.fixtures import published
from tests.kernels.decode.rig import config_of
from tests.servers import PATIENCE, ROOT, Server

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CASES = json.loads((ROOT / "tests/fixtures/expected.json").read_text())["cases"]
TWO_RANKS = ("--tp", 2, "--share-gpu")


def complete(client, prompt, tokens, **options):
    extra = {"ignore_eos": True, "return_token_ids": True}
    return client.completions.create(
        model="tiny", prompt=prompt, max_tokens=tokens, temperature=0, logprobs=1, extra_body=extra, **options
    ).choices[0]


def errors(decoder, prompt, choice):
    """Of each generated token's log-probability."""
    ids = prompt + choice.token_ids
    logprobs = decoder.logits(Reader(decoder, len(ids)).read(ids[:-1])[len(prompt) - 1 :]).log_softmax(-1)
    want = logprobs[range(len(logprobs)), choice.token_ids].numpy()
    assert choice.logprobs.token_logprobs == [max(top.values()) for top in choice.logprobs.top_logprobs]
    return np.abs(np.array(choice.logprobs.token_logprobs) - want)


MEGAKERNEL, PARTS = "the megakernel up to", "the megakernel's parts with NCCL"
PAST_THE_LIMITS = (
    "--speculate",
    "ngram",
    "--kv-cache",
    "int8",
    "--yarn",
    4,
    "--host-cache",
    "8MiB",
    "--expert-memory",
    "2MiB",
)


@pytest.mark.parametrize(
    ("kind", "flags", "path", "tokens"),
    [
        (None, (), MEGAKERNEL, 200),
        (None, TWO_RANKS, MEGAKERNEL, 8),
        (None, (*TWO_RANKS, "--nccl-only"), PARTS, 8),
        (None, ("--pp", 2, "--tp", 1, "--share-gpu"), PARTS, 8),
        ("fp8", PAST_THE_LIMITS, MEGAKERNEL, 60),
        ("w4a16-experts", (*TWO_RANKS, *PAST_THE_LIMITS[:-1], "512KiB"), MEGAKERNEL, 8),
        ("fp8", (*TWO_RANKS, "--nccl-only", *PAST_THE_LIMITS[2:-1], "1MiB"), PARTS, 8),
    ],
    ids=[
        "one rank",
        "peer memory",
        "nccl",
        "stages",
        "fp8 past the limits",
        "w4a16 past the limits on two ranks",
        "parts past the limits",
    ],
)
def test_answers_agree_with_the_decoder(tiny_model, tmp_path, kind, flags, path, tokens):
    folder = tiny_model
    if kind:
        published.write(tiny_model, folder := tmp_path / kind, kind)
    config = ModelConfig.from_folder(folder).with_yarn(4 if "--yarn" in flags else None)
    shard = Shard.of(config)
    decoder = Decoder(config, shard, load_weights(folder, config, shard, "cpu", torch.float32))
    limits = ("--memory-limit", "3GiB", "--max-batch-size", 24)
    with Server("--model", folder, "--served-model-name", "tiny", *limits, *flags) as server:
        assert path in server.log
        client = server.client()
        for streams in (1, 6, 24):
            prompts = [case["prompt_ids"] for case in CASES] * max(1, streams // len(CASES))
            with ThreadPoolExecutor(streams) as pool:
                choices = list(pool.map(lambda prompt: complete(client, prompt, tokens), prompts))
            found = np.concatenate([errors(decoder, *pair) for pair in zip(prompts, choices, strict=True)])
            print(f"{streams} streams: median error {np.median(found):.3f}")
            # In bf16 the official code gives 0.05, and a mistake 0.39 or more. PyTorch's 8-bit cache alone gives 0.04.
            assert np.median(found) < (0.1 if "--kv-cache" in flags else 0.05)

        chat = {"model": "tiny", "messages": CASES[2]["messages"], "max_tokens": tokens, "seed": 5, "top_p": 0.9}
        client.chat.completions.create(**chat)  # so that both of the next find the same prefix in the cache
        chunks = client.chat.completions.create(**chat, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert streamed == client.chat.completions.create(**chat).choices[0].message.content

        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["a", 1]}}}
        reply = client.chat.completions.create(**chat | {"max_tokens": 30}, response_format=schema)
        assert json.loads(reply.choices[0].message.content) in ("a", 1)
        assert server.terminate() == 0


def test_the_doctors_check_passes():
    assert check_kernels(config_of("granite"), None, "cuda") < 0.05


def test_a_kernel_gives_up_on_a_peer_that_never_answers():
    script = """if True:
        import torch
        from ling.engine.gpu.peers import looped_back
        from ling.model.config import Shard
        from tests.kernels.decode.rig import Rig, config_of, random_decoder
        config = config_of("tiny", layers=1)
        decoder = random_decoder(config, "cuda", shard=Shard.of(config, 2, 2))
        peers = looped_back(decoder)
        peers.outboxes[1] = peers.outboxes[0]
        Rig(decoder, [3], peers=peers).step()
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    assert "CUDA error" in result.stderr
