"""The bodies of requests."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from ling.api import limits
from ling.engine.errors import InvalidRequest

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
_TEXTS = TypeAdapter(Items[StrictStr])
_TOKEN_LISTS = TypeAdapter(Items[Items[TokenId]])


class Body(BaseModel):
    """Unknown fields are ignored, and null stands for a field's default."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


def _prompts(given: Any) -> list[str] | list[list[int]]:
    if not isinstance(given, list) or not given or isinstance(given[0], int):
        given = [given]
    try:
        return (_TEXTS if isinstance(given[0], str) else _TOKEN_LISTS).validate_python(given)
    except ValidationError:
        raise ValueError("Should be a string, a list of strings, a list of token ids or a list of such lists") from None


def _text_content(given: Any) -> str:
    if isinstance(given, str):
        return given
    if isinstance(given, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in given
    ):
        return "\n".join(part["text"] for part in given)
    raise ValueError('Should be a string or a list of {"type": "text", "text": ...}; this model reads only text')


def _arguments(given: Any) -> Any:
    """Templates expect an object. Text that is no JSON, as from a call that was cut short, stays text."""
    try:
        return from_json(given or "{}") if isinstance(given, str) else given
    except ValueError:
        return given


def _few_biases(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > limits.LISTED_TOKENS:
        raise ValueError(f"Should have at most {limits.LISTED_TOKENS} entries")
    return given


def _within_limits(schema: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    values = 0
    for _ in range(limits.SCHEMA_DEPTH):
        if (values := values + sum(map(len, level))) > limits.SCHEMA_VALUES:
            raise ValueError(f"The schema holds more than {limits.SCHEMA_VALUES} values")
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return schema
    raise ValueError(f"The schema is nested more than {limits.SCHEMA_DEPTH} levels deep")


JsonSchema = Annotated[dict[str, Any], AfterValidator(_within_limits)]
Prompts = Annotated[
    list[str] | list[list[int]],
    PlainValidator(_prompts, json_schema_input_type=str | list[str] | list[TokenId] | list[list[TokenId]]),
]


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    name: str
    arguments: Annotated[Any, BeforeValidator(_arguments)] = {}


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text_content, json_schema_input_type=str | list[TextPart])] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"A {self.role} message needs content")
        return self


class Function(Body):
    name: str = Field(pattern=r'^[^"\\<\x00-\x1f]+$', max_length=256)
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedSchema(Body):
    name: str = ""
    definition: JsonSchema = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('The type "json_schema" needs the field json_schema')
        return self


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(Body):
    model: str = ""
    cache_salt: str | None = Field(None, max_length=limits.CACHE_SALT_CHARACTERS)


class Conversation(ModelRequest):
    """What a chat template reads."""

    messages: Items[Message] = Field([], max_length=limits.MESSAGES)
    tools: Items[Tool] = Field([], max_length=limits.TOOLS)
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True


class GenerationRequest(ModelRequest):
    """A setting that is left out takes the value in the model's generation_config.json, or else is off."""

    max_tokens: int | None = Field(None, ge=0, lt=2**63)
    max_completion_tokens: int | None = Field(None, ge=0, lt=2**63)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]],
        BeforeValidator(_few_biases),
    ] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    n: int = Field(1, ge=1, le=limits.SAMPLES)
    stop: Annotated[
        list[Annotated[str, Field(max_length=limits.STOP_STRING_CHARACTERS)]],
        Field(max_length=limits.STOP_STRINGS),
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given, str | list[str]),
    ] = []
    stop_token_ids: Items[TokenId] = Field([], max_length=limits.LISTED_TOKENS)
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class CompletionRequest(GenerationRequest):
    prompt: Prompts
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)] | None,
        BeforeValidator(lambda given: None if given is False else given),
    ] = None


class ChatRequest(GenerationRequest, Conversation):
    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)


class PromptRequest(Conversation):
    """One prompt, as text, as token ids or as `messages`."""

    prompt: Prompts | None = None
    add_special_tokens: bool | None = None  # by default for text, and not for messages


class DetokenizeRequest(ModelRequest):
    tokens: Items[TokenId]


Parsed = TypeVar("Parsed", bound=Body)


def parse_json(schema: type[Parsed], raw: bytes) -> Parsed:
    if len(raw) > limits.BODY_BRACKETS and raw.count(b"{") + raw.count(b"[") > limits.BODY_BRACKETS:
        raise InvalidRequest(f"The body holds more than {limits.BODY_BRACKETS} opening brackets.")
    try:
        given = from_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(given, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return parse(schema, given)


def parse(schema: type[Parsed], given: dict[str, Any]) -> Parsed:
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field, *inner = first["loc"]
        # Beside keys and indices, a location names the members of unions, which mean nothing to a client.
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in inner if "[" not in str(step))
        message = first["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"{field}{path[:100]}: {message}.", str(field)) from None
