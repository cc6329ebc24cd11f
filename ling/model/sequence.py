"""One sequence run straight through a decoder, with no engine: for evaluation and as a reference."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ling.batch import BLOCK_TOKENS
from ling.model.decoder import Decoder
from ling.model.kv_cache import allocate_kv_cache
from ling.model.tokens import Tokens


class Reader:
    """Holds the KV cache of up to `capacity` positions."""

    def __init__(self, decoder: Decoder, capacity: int, cache_dtype: torch.dtype | None = None) -> None:
        self.decoder, self.length = decoder, 0
        like, blocks = decoder.weights.embedding, math.ceil(capacity / BLOCK_TOKENS)
        self.cache = allocate_kv_cache(
            decoder.config, decoder.shard, 1 + blocks, like.device, cache_dtype or like.dtype
        )
        self._table = list(range(1, 1 + blocks))

    def read(self, ids: Sequence[int]) -> Tensor:
        """Append tokens, and return their final hidden states for `Decoder.logits`."""
        start, self.length = self.length, self.length + len(ids)
        fields = (ids, range(start, self.length), [0, len(ids)], [self.length], [self._table])
        tokens = Tokens(*(torch.tensor(field, dtype=torch.int32, device=self.cache.device) for field in fields))
        return self.decoder.forward(tokens, self.cache)
