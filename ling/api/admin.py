"""The routes that --admin-key opens: the prefix cache and the profiler."""

from asyncio import wrap_future
from dataclasses import asdict

from fastapi import APIRouter, Request, Response

from ling.api.access import ADMIN_PREFIX
from ling.api.errors import json_response
from ling.api.schemas import PromptRequest
from ling.api.service import Service, takes


def admin_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix=ADMIN_PREFIX.rstrip("/"))
    engine = service.engine

    async def read_prompt(request: Request) -> tuple[list[int], str | None]:
        body, size = await service.read(request, PromptRequest)
        prompt = await service.run(service.threads_for(size), service.planner.prompt, body, engine.max_model_len)
        return prompt, body.cache_salt

    @router.get("/cache")
    async def cache_statistics() -> Response:
        return json_response(asdict(engine.stats()))

    @router.post("/cache/reset")
    async def reset_cache() -> Response:
        await wrap_future(engine.reset_cache())
        return await cache_statistics()

    @router.post("/cache/disable")
    async def disable_cache() -> Response:
        await wrap_future(engine.set_cache_enabled(False))
        return await cache_statistics()

    @router.post("/cache/enable")
    async def enable_cache() -> Response:
        await wrap_future(engine.set_cache_enabled(True))
        return await cache_statistics()

    @router.post("/cache/pin", openapi_extra=takes(PromptRequest))
    async def pin_prompt(request: Request) -> Response:
        return json_response({"pinned_tokens": await wrap_future(engine.pin(*await read_prompt(request)))})

    @router.post("/cache/unpin", openapi_extra=takes(PromptRequest))
    async def unpin_prompt(request: Request) -> Response:
        return json_response({"unpinned": await wrap_future(engine.unpin(*await read_prompt(request)))})

    @router.post("/profile/start")
    async def start_profile() -> Response:
        await wrap_future(engine.start_profile())
        return json_response({"profiling": True})

    @router.post("/profile/stop")
    async def stop_profile() -> Response:
        return json_response({"profiling": False, "trace": str(await wrap_future(engine.stop_profile()))})

    return router
