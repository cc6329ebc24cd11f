import pytest
import torch

from ling.kernels.pages import fetch


@pytest.mark.parametrize("words", [40, 4096, 4352])
def test_pages_reach_their_blocks_and_no_others(gpu, words):
    pool = torch.randint(2**62, (21, 3, words), pin_memory=gpu == "cuda")
    pairs = torch.stack((torch.randperm(25)[:19], torch.randperm(21)[:19]), 1)
    blocks, expected = torch.zeros(25, words, dtype=torch.int64, device=gpu), torch.zeros(25, words, dtype=torch.int64)
    expected[pairs[:, 0]] = pool[pairs[:, 1], 1]
    fetch(blocks, pool[:, 1], pairs.to(gpu, torch.int32))
    assert torch.equal(blocks.cpu(), expected)
