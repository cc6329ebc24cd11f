"""The routes that clients use."""

import time

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest

from ling.api.errors import ApiError, json_response
from ling.api.generation import Generation
from ling.api.planner import reply_shape
from ling.api.schemas import ChatRequest, CompletionRequest, DetokenizeRequest, PromptRequest
from ling.api.service import INLINE_PARSE_BYTES, INLINE_TEXT_BYTES, Service, takes
from ling.api.writers import ChatWriter, CompletionWriter
from ling.engine.errors import InvalidRequest, Unavailable

TOKENIZE_TOKENS = 2**20  # more than any context: clients count tokens to learn how much to cut


def generation_routes(service: Service) -> APIRouter:
    router = APIRouter()
    engine, planner = service.engine, service.planner

    @router.post("/chat/completions", openapi_extra=takes(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        arrival = time.monotonic()
        body, size = await service.read(request, ChatRequest)
        service.require_ready()
        threads = service.grammar_threads if reply_shape(body) else service.threads_for(size)
        choices = await service.run(threads, planner.chat, body)
        writer = ChatWriter(body, choices, planner.tokenizer, engine.model_name, request.scope["request_id"])
        return Generation(engine, service.pacer, service.metrics, writer, body.stream, arrival)

    @router.post("/completions", openapi_extra=takes(CompletionRequest))
    async def completions(request: Request) -> Response:
        arrival = time.monotonic()
        body, size = await service.read(request, CompletionRequest)
        service.require_ready()
        threads = service.threads_for(
            size, INLINE_TEXT_BYTES if isinstance(body.prompt[0], str) else INLINE_PARSE_BYTES
        )
        choices = await service.run(threads, planner.completion, body)
        writer = CompletionWriter(body, choices, planner.tokenizer, engine.model_name, request.scope["request_id"])
        return Generation(engine, service.pacer, service.metrics, writer, body.stream, arrival)

    return router


def model_routes(service: Service) -> APIRouter:
    router = APIRouter()
    engine, tokenizer = service.engine, service.planner.tokenizer
    created = int(time.time())

    def card() -> dict[str, object]:
        return {
            "id": engine.model_name,
            "object": "model",
            "created": created,
            "owned_by": "ling",
            "max_model_len": engine.max_model_len,
            "root": engine.model_source,
            "quantize": engine.quantize,
            "kv_cache": engine.settings.kv_cache,
        }

    @router.get("/models")
    async def models() -> Response:
        if engine.state == "starting":  # the context may still shrink, and scripts wait on this route
            raise Unavailable("The server is starting.")
        return json_response({"object": "list", "data": [card()]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name != engine.model_name:
            raise ApiError(404, f"This server has only the model {engine.model_name!r}.", "model", "model_not_found")
        return json_response(card())

    @router.post("/tokenize", openapi_extra=takes(PromptRequest))
    async def tokenize(request: Request) -> Response:
        body, size = await service.read(request, PromptRequest)
        tokens = await service.run(service.threads_for(size), service.planner.prompt, body, TOKENIZE_TOKENS)
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": engine.max_model_len})

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        body, size = await service.read(request, DetokenizeRequest)
        if len(body.tokens) > TOKENIZE_TOKENS or max(body.tokens, default=0) >= tokenizer.token_count:
            raise InvalidRequest(f"Give at most {TOKENIZE_TOKENS} ids, each below {tokenizer.token_count}.", "tokens")
        return json_response({"prompt": await service.run(service.threads_for(size), tokenizer.decode, body.tokens)})

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        named = {name: tokenizer.named_tokens.get(name) for name in ("eos_token", "bos_token", "pad_token")}
        return json_response({**named, "chat_template": tokenizer.template and tokenizer.template.source})

    return router


def monitoring_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.head("/health", include_in_schema=False)
    async def health() -> Response:
        if (state := service.engine.state) != "ready":  # not raised, so that polling fills no log
            return ApiError(503, f"The server is {state}.", code="unavailable").response()
        return json_response({"status": "ok"})

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics), media_type="text/plain; version=0.0.4")

    return router
