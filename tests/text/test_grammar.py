import numpy as np
import pytest
import tokenizers
from pydantic import BaseModel

from ling.text.grammar import GrammarCompiler, ReplyShape, Schema
from ling.text.tokenizer import Tokenizer

CITY = Schema({"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]})
CALL = '<tool_call>\n{"name": "go", "arguments": {"city": "Oslo"}}\n</tool_call>'
BAD_CALL = CALL.replace("Oslo", "Rome")


class Leaf(BaseModel):
    size: int


class Tree(BaseModel):
    leaf: Leaf
    branches: list["Tree"]


@pytest.fixture(scope="module", params=["tags are tokens", "tags are text"])
def allows(request, tokenizer):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    if request.param == "tags are text":
        backend = tokenizers.Tokenizer.from_str(backend.to_str().replace("tool_call>", "other>"))
    else:
        backend.add_tokens(["<think>", "</think>"])
    tokenizer = Tokenizer(backend, stop_token_ids=tokenizer.stop_token_ids)
    compiler = GrammarCompiler(tokenizer)

    def allows(shape, text):
        grammar = compiler.compile(shape).copy()
        mask = np.full(70, -1, np.int32)  # the model has more ids than the tokenizer
        for token in [*tokenizer.encode(text), tokenizer.stop_token_ids[0]]:
            grammar.fill_mask(mask)
            bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
            assert bits.any() and not bits[tokenizer.token_count :].any()
            if not bits[token]:
                return False
            grammar.accept(token)
        return True

    return allows


@pytest.mark.parametrize(
    ("shape", "good", "bad"),
    [
        (
            ReplyShape(json=Schema(Tree.model_json_schema())),
            ['{"leaf": {"size": 1}, "branches": [{"leaf": {"size": 2}, "branches": []}]}'],
            ["Sure!", '{"leaf": {"size": "1"}, "branches": []}', '{"leaf": {"size": 1}, "branches": []', ""],
        ),
        (ReplyShape(json=Schema({"type": "object"})), ["{}", '{"a": [1, "\N{SNOWMAN}\\n"]}'], ["[]", "{} ", "{\n\n}"]),
        (ReplyShape(json=Schema(Tree.model_json_schema())), [], ['{"leaf": {"size": 1, "x": 2}, "branches": []}']),
        (ReplyShape(json=Schema({**CITY.definition, "additionalProperties": True})), ['{"city": "Oslo", "x": 1}'], []),
        (ReplyShape(json=Schema({**CITY.definition, "required": ["city", "x"]})), ['{"city": "Oslo", "x": 1}'], []),
        (
            ReplyShape(json=Schema({"allOf": [CITY.definition, Leaf.model_json_schema()]})),
            ['{"city": "Oslo", "size": 1}'],
            ['{"city": "Oslo"}'],
        ),
        (ReplyShape(functions={"go": CITY, "gone": CITY}), [CALL], ["Hi", "", BAD_CALL, f"{CALL}\n{CALL}"]),
        (ReplyShape(functions={"go": CITY}, several_calls=True), [CALL, f"{CALL}\n{CALL}"], [f"{CALL}\n"]),
        (ReplyShape(functions={"go": CITY}, json=CITY), [CALL, '{"city": "Oslo"}'], ["Hi"]),
        (ReplyShape(functions={"go": CITY}, free_text=True), ["", "a < b", CALL, f"Well\n{CALL}"], [f"So {BAD_CALL}"]),
        (
            ReplyShape(json=CITY, thinking=True),
            ['Hm {\n</think>\n\n{"city": "Oslo"}'],
            ['{"city": "Oslo"}', 'a</think>b</think>{"city": "Oslo"}'],
        ),
    ],
)
def test_a_shape_allows_its_replies_and_no_others(allows, shape, good, bad):
    assert [text for text in good + bad if allows(shape, text)] == good


def test_a_schema_cannot_loosen_its_own_enforcement(tokenizer):
    schema = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    compiler = GrammarCompiler(tokenizer)
    compiler.compile(ReplyShape(json=Schema(schema, lenient=True)))
    with pytest.raises(ValueError, match="uniqueItems"):
        compiler.compile(ReplyShape(json=Schema(schema)))
