"""The device sampler against the PyTorch one. They draw the same noise, so they must pick the same tokens."""

import numpy as np
import pytest
import torch

from ling.batch import SAMPLING, Admission, Batch
from ling.engine.gpu.binding import device_sampler, kernel_rows
from ling.model.sampler import SlotState, sample
from tests.kernels.decode.rig import on_gpu

CHOICES = {
    "temperature": [0, 0.7, 1, 2, 1e-6],
    "top_p": [1, 1, 0.8, 0.3, 1e-6],
    "top_k": [0, 0, 1, 5, 50, 10**6],
    "min_p": [0, 0, 0.1, 1],
    "repetition_penalty": [1, 1.05, 3],
    "presence_penalty": [0, 1.5, -2],
    "frequency_penalty": [0, 0.4],
    "earliest_stop": [0, 12],
}


def batch_of(sampling, steps, masks=None):
    rows = len(sampling)
    ones = np.ones(rows, np.int32)
    slots = np.arange(rows, dtype=np.int32)[::-1].copy()
    return Batch(True, ones[:, None], ones, ones * 9, ones[:, None], slots, ones * steps, sampling, masks=masks)


def sample_on_device(sampler, batch, logits):
    sampler.launches.describe(kernel_rows(batch), len(logits), masked=batch.masks is not None)
    if batch.masks is not None:
        sampler.set_masks(batch.masks)
    for step, step_logits in enumerate(logits):
        sampler.sample(step_logits, step)
    results, _ = sampler.launches.fetch()
    logits.sum().item()  # waits for the device
    return results.copy()


def compare(device, rows, vocabulary, seed, steps=4):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    sampling = np.zeros(rows, SAMPLING)
    for name, choices in CHOICES.items():
        sampling[name] = random.choice(choices, rows)
    sampling[["repetition_penalty", "presence_penalty", "frequency_penalty", "earliest_stop"]][::4] = (1, 0, 0, 0)
    sampling["plain"][::4] = 1
    sampling["seed_low"], sampling["seed_high"] = random.integers(0, 2**32, (2, rows))
    masks = random.integers(-(2**31), 2**31, (rows, (vocabulary + 31) // 32), np.int32) if seed % 2 else None
    batch, token_count = batch_of(sampling, steps, masks), vocabulary - 31
    logits = (torch.randn(1, rows, vocabulary) * torch.rand(rows, 1) * 6).repeat(steps, 1, 1)
    logits[:, ::3] = logits[:, ::3].mul(2).round() / 2  # ties
    logits[:, :, token_count:] += 20
    ours, theirs = SlotState(rows, vocabulary, device), SlotState(rows, vocabulary, "cpu")
    for row, slot in enumerate(batch.slots):
        likely = random.permutation(logits[0, row, :token_count].topk(16).indices.int().numpy())
        biased = likely[:0] if sampling["plain"][row] else likely[7:10]
        bias = random.normal(0, 3, len(biased))
        admission = Admission(int(slot), likely[:5], likely[[4, 5, 5]], likely[6:8], biased, bias)
        ours.admit(admission)
        theirs.admit(admission)

    results = sample_on_device(device_sampler(ours, token_count, 64), batch, logits.to(device))
    for step in range(steps):
        mask = masks if step == 0 else None
        want = sample(logits[step], theirs, batch.slots, sampling, batch.positions + 1 + step, token_count, mask)
        assert results["token"][:, step].tolist() == want.tolist()
        logprobs = logits[step].log_softmax(1)[range(rows), want].numpy()
        assert np.allclose(results["logprob"][:, step][want >= 0], logprobs[want >= 0], atol=1e-4)
    for name, tensor in vars(theirs).items():
        assert torch.equal(getattr(ours, name).cpu(), tensor), name


@pytest.mark.parametrize("gpu", [{"programs": 13}], indirect=True)
@pytest.mark.parametrize("seed", range(4))
def test_every_setting_in_any_mix(gpu, seed):
    compare(gpu, rows=40, vocabulary=1203, seed=seed)


@on_gpu
@pytest.mark.parametrize("seed", range(2))
def test_lings_vocabulary(seed):
    compare("cuda", rows=64, vocabulary=157184, seed=seed, steps=2)


def test_draws_follow_the_filtered_distribution(gpu):
    rows, steps, vocabulary = 100, 20, 1203
    probabilities = torch.tensor([0.3, 0.25, 0.2, 0.1, 0.08, 0.07])
    tokens = [1100, 3, 640, 17, 900, 401]
    logits = torch.full((steps, rows, vocabulary), -40.0)
    logits[:, :, tokens] = probabilities.log() * 0.5
    sampling = np.zeros(rows, SAMPLING)
    sampling[["temperature", "top_p", "top_k", "repetition_penalty"]] = (0.5, 0.85, 5, 1)
    sampling["seed_low"] = np.arange(rows)
    sampler = device_sampler(SlotState(rows, vocabulary, gpu), vocabulary - 31, 64)
    drawn = sample_on_device(sampler, batch_of(sampling, steps), logits.to(gpu))["token"]
    counts = np.array([(drawn == token).sum() for token in tokens[:4]])
    assert (
        counts.sum() == drawn.size
    )  # 0.75 / 0.93 of the top five lies above the fourth, and 0.85 / 0.93 above the fifth
    expected = (probabilities[:4] / 0.85 * drawn.size).numpy()
    assert ((counts - expected) ** 2 / expected).sum() < 16.3  # chi-squared with 3 degrees of freedom, p = 0.001
