"""A stand-in vocabulary and chat template, for random weights that come without a tokenizer."""

from itertools import chain, count, islice, product
from string import ascii_lowercase

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from ling.text.markup import TOOL_CALL_CLOSE, TOOL_CALL_OPEN

END_OF_TURN = "<|role_end|>"
_TAGS = ["<role>", "</role>", TOOL_CALL_OPEN, TOOL_CALL_CLOSE, "<tool_response>", "</tool_response>"]
_SPACE = "\u0120"  # as byte-level BPE spells it

# Ling's turn structure.
CHAT_TEMPLATE = r"""
{%- if tools -%}
  {{- '<role>SYSTEM</role>Functions:\n' + tools | map('tojson') | join('\n') + '<|role_end|>' -}}
{%- endif -%}
{%- for message in messages -%}
  {{- '<role>' + {'user': 'HUMAN', 'tool': 'OBSERVATION'}.get(message.role, message.role | upper) + '</role>' -}}
  {{- '<tool_response>\n' + message.content + '\n</tool_response>' if message.role == 'tool' else message.content -}}
  {%- for call in message.tool_calls or [] -%}
    {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|role_end|>' -}}
{%- endfor -%}
{{- '<role>ASSISTANT</role>' if add_generation_prompt else '' -}}
""".strip()


def build_backend(size: int, end_of_turn_id: int) -> tokenizers.Tokenizer:
    """Byte-level BPE with exactly `size` ids: the bytes, letter pairs, short words after a space, and Ling's tags."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    room = size - len(alphabet) - len(_TAGS) - 1
    if room < 0:
        raise ValueError(f"A vocabulary of {size} ids is too small to hold every byte; use {size - room} or more.")
    pairs = list(islice(product(_SPACE + ascii_lowercase, ascii_lowercase), room))
    words = (_SPACE + "".join(letters) for n in count(2) for letters in product(ascii_lowercase, repeat=n))
    tokens = [*alphabet, *islice(chain(map("".join, pairs), words), room), *_TAGS]
    tokens.insert(end_of_turn_id, END_OF_TURN)

    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TURN, *_TAGS])
    return backend
