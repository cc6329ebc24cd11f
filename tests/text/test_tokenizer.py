import json

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from ling.text import encoder
from ling.text.grammar import GrammarCompiler
from ling.text.tokenizer import Tokenizer, load_tokenizer

PUBLISHED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Cafe\u0301 \u4f60\u597d\uff0c <b>it's</b>\n\n  1234 words " * 100},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "More"},
]
TOOL = {"type": "function", "function": {"name": "weather", "description": "<\xe9>", "parameters": {"z": 1, "a": 2}}}
FRAGMENTS = [*"aZ1'.<|>\n\t \u4f60\uff0c\u3002\u0301\u0434\N{SNOWMAN}", "'s", " the", "  ", "\r\n"]


@pytest.fixture(scope="module", params=["tiny", *PUBLISHED])
def folder(request, tiny_model):
    return tiny_model if request.param == "tiny" else snapshot_download(request.param, allow_patterns="*.json")


@pytest.fixture(scope="module")
def ours(folder):
    return load_tokenizer(folder)


@pytest.fixture(scope="module")
def theirs(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def encode_chat(tokenizer, messages, **options):
    return tokenizer.encode(tokenizer.render_chat(messages, **options), add_special_tokens=False)


def test_a_chat_gives_the_tokens_of_transformers(ours, theirs):
    tools = [TOOL] if ours.template.mentions("tools") else None
    expected = theirs.apply_chat_template(CHAT, tools=tools, add_generation_prompt=True, return_dict=False)
    assert encode_chat(ours, CHAT, tools=tools) == encode_chat(ours, CHAT, tools=tools) == expected
    assert ours.token_count == len(theirs) and theirs.eos_token_id in ours.stop_token_ids


@settings(max_examples=100, derandomize=True, deadline=None)
@given(data=st.data())
def test_text_cut_into_spans_gives_the_tokens_of_the_whole(ours, theirs, data):
    text = "".join(data.draw(st.lists(st.sampled_from(FRAGMENTS + list(ours.control_tokens)[:3]), max_size=40)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "SPAN_CHARACTERS", 2)
        patch.setattr(encoder, "REMEMBERED_SPANS", 5)
        tokens = ours.encode(text)
    assert tokens == theirs.encode(text)
    assert b"".join(ours.token_bytes[token] for token in tokens).decode() == ours.decode(tokens)


def test_typed_control_tokens_are_encoded_as_ordinary_text(ours, theirs):
    typed = "".join(f"{text[:3]}{text}{text[3:]} {text}" for text in ours.control_tokens)
    clean, tokens = (encode_chat(ours, [{"role": "user", "content": text}]) for text in ("Hi", typed))
    control = set(ours.control_tokens.values())
    assert [token for token in tokens if token in control] == [token for token in clean if token in control]
    assert typed in ours.decode(tokens)


def test_tools_results_and_developer_messages_reach_any_template_s_prompt(ours):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "19 degrees"},
    ]
    prompt = ours.decode(encode_chat(ours, messages, tools=[TOOL]))
    assert all(text in prompt for text in ("Be brief.", "<\xe9>", '"city": "Oslo"', "19 degrees"))


def test_a_sentencepiece_vocabulary_with_bos_and_an_unflagged_tag():
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    pieces = ["<s>", space, "a", space + "a", "<", "t", ">", "<0xC3>", "<0xA9>", "<unk>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [(space, "a")], unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(["<s>"])
    backend.add_tokens([AddedToken("<t>", normalized=True)])
    long_text = "a\n" * 2000
    expected = backend.encode(long_text).ids

    template = "{{ bos_token }}{% generation %}{{ messages[0].content }}{% endgeneration %}<t>"
    tokenizer = Tokenizer(backend, chat_template=template, named_tokens={"bos_token": "<s>"})
    assert tokenizer.encode(long_text) == expected
    assert GrammarCompiler(tokenizer)
    tokens = encode_chat(tokenizer, [{"role": "user", "content": " a<t>\xe9"}])
    assert tokens == [0, 3, 4, 5, 6, 7, 8, 10]
    assert b"".join(tokenizer.shown_bytes[token] for token in tokens).decode() == " a<t>\xe9"


def test_a_made_up_vocabulary_fills_the_model_s_and_keeps_its_settings(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 156895}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [156892, 156895], "top_p": 0.8}))
    tokenizer = load_tokenizer(tmp_path, made_up_size=157184)
    assert tokenizer.token_count == len(set(tokenizer.token_bytes) - {b""}) == 157184
    assert (tokenizer.stop_token_ids, tokenizer.sampling_defaults) == ([156892, 156895], {"top_p": 0.8})
    assert 156895 in encode_chat(tokenizer, CHAT)
    words = list(range(1000, 150000, 7))
    assert tokenizer.encode(tokenizer.decode(words)) == words


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json is damaged"):
        load_tokenizer(tmp_path, made_up_size=1000)


def test_a_template_can_refuse_and_cannot_run_code(tokenizer):
    for source, reason in [("{{ raise_exception('no way') }}", "no way"), ("{{ ''.__class__.__mro__[1] }}", "unsafe")]:
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        with pytest.raises(ValueError, match=reason):
            Tokenizer(backend, chat_template=source).render_chat(CHAT)
