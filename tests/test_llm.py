import pytest

from ling import LLM, SamplingParams
from tests.api.scripted import HI
from tests.servers import wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, device="cpu", dtype="float32", max_batch_size=2) as llm:
        yield llm


def test_prompts_are_answered_in_order_as_text_or_ids(llm):
    prompts = ["Hello", "The quick brown fox", "What is"]
    answers = llm.generate(prompts, GREEDY)
    assert [(a.index, a.finish_reason, len(a.token_ids)) for a in answers] == [(n, "length", 12) for n in range(3)]
    assert [a.text for a in answers] == [llm.generate(llm.tokenizer.encode(p), GREEDY).text for p in prompts]
    assert llm.generate([], GREEDY) == []


def test_a_stream_joins_to_the_whole_answer(llm):
    whole, pieces = llm.chat(HI, GREEDY), list(llm.chat(HI, GREEDY, stream=True))
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert llm.chat(HI, temperature=0, max_tokens=12, ignore_eos=True).token_ids == whole.token_ids


def test_closing_a_stream_frees_its_place(llm):
    stream = llm.generate("Hello", SamplingParams(ignore_eos=True), stream=True)
    assert next(stream).token_ids
    stream.close()
    wait_until(lambda: llm.engine.stats().blocks_used == 0, "the cache is free")


def test_a_lone_stop_string_is_one_string(llm):
    text = llm.generate("Hello", GREEDY).text
    stop = text[6:10]
    answer = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, stop=stop))
    assert (answer.text, answer.finish_reason) == (text.partition(stop)[0], "stop")


def test_scores_and_tools(llm):
    scored = llm.generate("The quick brown fox", SamplingParams(max_tokens=1, logprobs=2, prompt_logprobs=0))
    assert (len(scored.logprobs[0].top), len(scored.prompt_logprobs)) == (2, scored.prompt_tokens - 1)
    forced = {"tools": [{"function": {"name": "ring"}}], "tool_choice": "required", "parallel_tool_calls": False}
    *_, last = llm.chat(HI, stream=True, **forced)
    for answer in (last, llm.chat(HI, **forced)):
        assert [call["function"] for call in answer.tool_calls] == [{"name": "ring", "arguments": "{}"}]


def test_mistakes_are_named(llm):
    with pytest.raises(ValueError, match="temperature"):
        llm.generate("Hello", SamplingParams(temperature=-1))
    with pytest.raises(ValueError, match="surrogate"):
        llm.generate("\ud800", GREEDY)
    with pytest.raises(ValueError, match=r"messages\[0\]\.role"):
        llm.chat([{"role": "narrator", "content": "Hi"}])
    with pytest.raises(TypeError, match="temprature"):
        llm.chat(HI, temprature=0)
    with pytest.raises(TypeError, match="max_tokens"):
        llm.chat(HI, GREEDY, max_tokens=3)
