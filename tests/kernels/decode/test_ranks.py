"""Several ranks as slices of one launch, which is the only way to have them all running at once on one GPU."""

import re

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.engine.gpu.binding import kernel_shape
from ling.kernels.card import Card, card
from ling.kernels.decode import host
from ling.kernels.decode.arguments import Model, Packed, Sampler
from ling.kernels.decode.geometry import LAUNCH_WARPS
from ling.kernels.decode.step import run_program
from ling.model.config import Shard
from tests.kernels.decode.rig import RAGGED, Rig, config_of, error, greedy_rows, on_gpu, random_decoder

WIDE_TINY = config_of("tiny", layers=2, dense_width=1024, shared_width=512, expert_width=256, vocab_size=650)


@gluon.jit
def decode_slices(tables, width, templates, layer_stride, G: gl.constexpr):
    """Row r of `tables` has rank r's address for each of `templates`, in the order of `leaves`."""
    table = tables + gl.program_id(0) // G.programs * width
    p = ()
    for i in gl.static_range(len(templates)):
        p = p + (gl.load(table + i).to(templates[i].dtype),)
    model = Model(
        p[1], p[2], Packed(p[3], p[4]), p[5], p[6], Packed(p[7], p[8]), p[9], Packed(p[10], p[11]),
        Packed(p[12], p[13]), Packed(p[14], p[15]), p[16], Packed(p[17], p[18]), Packed(p[19], p[20]),
        Packed(p[21], p[22]), Packed(p[23], p[24]), p[25], Packed(p[26], p[27]), p[28], p[29],
    )  # fmt: skip
    sampler = Sampler(p[31], p[32], p[33], p[34], p[35], p[36], p[37])
    run_program(gl.program_id(0) % G.programs, p[0], model, p[30], layer_stride, sampler, p[38], p[39], p[40], G)


def leaves(value):
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class Slices:
    """Each rank has its shard of the same weights and of the same cache as `whole`."""

    def __init__(self, monkeypatch, config, device, quantize, tp, ep, contexts, steps):
        self.whole = Rig(random_decoder(config, device, quantize), contexts, room=steps)
        found = card(device)
        monkeypatch.setattr(host, "card", lambda _: Card(found.capability, found.programs // tp, found.shared_bytes))
        decoders = [random_decoder(config, device, quantize, shard=Shard.of(config, tp, ep, r)) for r in range(tp)]
        region = kernel_shape(config, decoders[0].shard, decoders[0].weights).region
        inboxes = torch.zeros(tp, tp, region, dtype=torch.int64, device=device)
        self.ranks = []
        for rank, decoder in enumerate(decoders):
            outboxes = [inbox[rank].data_ptr() for inbox in inboxes]
            peers = host.Peers(rank, decoder.shard.experts.start, inboxes[rank], outboxes, lambda: None)
            self.ranks.append(Rig(decoder, contexts, room=steps, peers=peers, probe="delays"))
            self.ranks[-1].cache.copy_(self.whole.cache[:, :, list(decoder.shard.kv_heads)])

    def launch(self, rows):
        """Each rank's results and logits."""
        for rig in self.ranks:
            rig.describe(rows)
        arguments = [rig.kernel.arguments(len(rows), rig.cache, rig.kernel.logits) for rig in self.ranks]
        tensors = [leaves(each) for each in arguments]
        tables = torch.tensor([[tensor.data_ptr() for tensor in each] for each in tensors], device=self.whole.device)
        grid = (len(self.ranks) * self.ranks[0].kernel.variant(1).programs,)
        self.compiled = decode_slices[grid](
            tables, tables.shape[1], tuple(tensors[0]), arguments[0][3], arguments[0][-1],
            num_warps=LAUNCH_WARPS, **host.OPTIONS,
        )  # fmt: skip
        return [rig.collect() for rig in self.ranks]


def check_split(monkeypatch, config, device, quantize, tp, ep, rows, steps, repeats):
    slices = Slices(monkeypatch, config, device, quantize, tp, ep, RAGGED[-rows:], steps)
    whole = slices.whole
    batch = greedy_rows(whole.tokens, whole.contexts, steps)
    (results, logits), *others = slices.launch(batch)
    for _ in range(repeats):
        others += slices.launch(batch)
    for other_results, other_logits in others:
        assert torch.equal(other_logits, logits)
        assert other_results.tobytes() == results.tobytes()

    tokens, errors = whole.tokens, []
    for step in range(steps):
        errors.append(error(logits[step], whole.reference(tokens, whole.contexts + step, whole.cache)))
        tokens = results["token"][:, step]
    assert torch.stack(errors).median() < 0.015

    # One GPU has one L2, so too narrow a scope would pass all of the above.
    ptx = slices.compiled.asm["ptx"]
    assert len(re.findall(r"st\.relaxed\.sys\.global", ptx)) >= 4 * tp  # attention, dense, experts and logits
    assert len(re.findall(r"ld\.relaxed\.sys\.global", ptx)) >= 3 * 2 * tp


@pytest.mark.parametrize(
    ("tp", "ep", "quantize", "rows", "gpu"),
    [(2, 1, "int4", 3, {"programs": 6}), (8, 8, None, 1, {"programs": 16})],
    indirect=["gpu"],
)
def test_ranks_agree_bit_for_bit_and_follow_the_decoder(monkeypatch, gpu, tp, ep, quantize, rows):
    check_split(monkeypatch, WIDE_TINY, gpu, quantize, tp, ep, rows, steps=2, repeats=0)


@on_gpu
@pytest.mark.parametrize(
    ("tp", "ep", "quantize", "rows"),
    [(2, 2, None, 16), (4, 1, "int4", 1), (4, 2, "int8", 7), (8, 1, None, 5), (8, 4, "int4", 16)],
)
def test_lings_shape_with_delays(monkeypatch, tp, ep, quantize, rows):
    config = config_of("ling-mini", layers=3, vocab_size=20000)
    check_split(monkeypatch, config, "cuda", quantize, tp, ep, rows, steps=4, repeats=50)
