"""Whole steps: against the PyTorch decoder, against each other, and across launches."""

import numpy as np
import pytest
import torch

from ling.kernels.card import Card
from ling.kernels.decode import host
from ling.model.sampler import STOP
from tests.kernels.decode.rig import LONG, RAGGED, Rig, config_of, error, greedy_rows, on_gpu, random_decoder

SIMULATED = [{"programs": 5, "bounds": True}]


@pytest.fixture
def tiny(gpu):
    return random_decoder(config_of("tiny", layers=2), gpu, "int4")


def decode_and_compare(rig, launches, steps):
    """Relative errors of the logits [steps, rows], with the reference fed the kernel's tokens."""
    cache, tokens, positions, errors = rig.cache.clone(), rig.tokens, rig.contexts, []
    for launch in range(launches):
        results, logits = rig.launch(greedy_rows(tokens if launch == 0 else tokens * 0 - 1, positions, steps))
        for step in range(steps):
            errors.append(error(logits[step], rig.reference(tokens, positions, cache)))
            tokens, positions = results["token"][:, step], positions + 1
            assert tokens.tolist() == logits[step].argmax(1).tolist()
    return torch.stack(errors)


def assert_rows_are_independent(rig, steps, repeats):
    """Any subset of the rows, in any order, gives the bits that they all gave together."""
    rows, random = greedy_rows(rig.tokens, rig.contexts, steps), np.random.default_rng(0)
    _, together = rig.launch(rows)
    for repeat in range(repeats):
        picked = random.permutation(len(rows))[: (1, 5, len(rows), 8, 11, 2)[repeat % 6]]
        assert torch.equal(rig.launch(rows[picked], rig.tables[picked])[1], together[:, picked])


@pytest.mark.parametrize("gpu", SIMULATED, indirect=True)
class TestTiny:
    def test_steps_follow_the_decoder_across_pages_spans_and_launches(self, tiny):
        errors = decode_and_compare(Rig(tiny, [62, 0, 14], room=4), launches=2, steps=2)
        assert errors.median() < 0.02

    def test_a_row_has_the_same_bits_beside_any_neighbours(self, tiny):
        assert_rows_are_independent(Rig(tiny, RAGGED[:7], room=2), steps=2, repeats=2)

    def test_rows_leave_at_their_stop_token_or_budget_and_stay_stopped(self, tiny):
        rig = Rig(tiny, [5, 70, 20], room=4)
        rows = greedy_rows(rig.tokens, rig.contexts, 3)
        free = rig.launch(rows)[0]["token"]
        rig.state.marks[rows["slot"][0], free[0, 0]] |= STOP
        rows["budget"] = [3, 3, 2]
        assert rig.launch(rows)[0]["token"].tolist() == [[free[0, 0], -1, -1], list(free[1]), [*free[2, :2], -1]]
        rows["budget"] = 1
        assert rig.launch(rows)[0]["token"].tolist() == [[-1], [free[1, 0]], [free[2, 0]]]

    def test_tags_wrap_round(self, tiny):
        rig = Rig(tiny, [5, 70])
        rig.step()  # leaves cells with the tags that come first after the wrap
        rig.tokens = rig.tokens[::-1].copy()
        rig.kernel.launches.next_tag = 2**31 - 1
        _, after_wrap = rig.step()
        assert torch.equal(after_wrap, rig.step()[1])

    def test_tied_experts_and_nan_rows_harm_no_other_row(self, tiny):
        rig = Rig(tiny, [5, 70, 9])
        _, healthy = rig.step()
        tiny.weights.embedding[rig.tokens[0]] = torch.nan
        assert torch.equal(rig.step()[1][:, 1:], healthy[:, 1:])
        tiny.weights.router.zero_()
        tiny.weights.router_bias.zero_()
        rig.launch(greedy_rows(rig.tokens[1:], rig.contexts[1:]), rig.tables[1:])
        assert int(rig.kernel.launches.expert_reads) == rig.config.experts_per_token


REAL_SHAPES = [
    pytest.param(config_of("ling-mini", layers=4), None, None, id="ling-bf16"),
    pytest.param(config_of("ling-mini", layers=4), "int4", None, id="ling-int4"),
    pytest.param(config_of("granite"), None, None, id="granite"),
    pytest.param(config_of("smollm2"), None, 24000.0, id="smollm2"),
]


@on_gpu
@pytest.mark.parametrize(("config", "quantize", "largest"), REAL_SHAPES)
def test_real_shapes(config, quantize, largest):
    decoder = random_decoder(config, "cuda", quantize, largest)
    assert_rows_are_independent(Rig(decoder, [min(c, 30000) for c in LONG], room=4), steps=4, repeats=300)
    if decoder.weights.router_bias is not None:
        # One rounding flips a near tie between random experts in about half of all steps, so the bias decides here.
        bias = decoder.weights.router_bias
        bias.copy_(2.0 * torch.rand_like(bias).argsort(1))
    errors = decode_and_compare(Rig(decoder, [1000, 3], room=256), launches=8 if config.layers < 5 else 1, steps=32)
    print(f"median error {errors.median():.4f}, largest {errors.max():.4f}")
    assert errors.median() < 0.03
    assert errors[-16:].median() < 0.03


@on_gpu
@pytest.mark.parametrize("capability", [90, 86], ids=["bulk copies", "lane copies"])
def test_an_rtx_3090s_programs_and_shared_memory(monkeypatch, capability):
    monkeypatch.setattr(host, "card", lambda device: Card(capability, 82, 99 * 1024))
    rig = Rig(random_decoder(config_of("ling-mini", layers=3), "cuda", "int4"), LONG[4:12], room=8)
    assert rig.kernel.variant(8).programs == 82
    assert decode_and_compare(rig, launches=2, steps=4).median() < 0.03
    assert_rows_are_independent(rig, steps=4, repeats=60)
