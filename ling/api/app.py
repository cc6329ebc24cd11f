"""Puts the HTTP application together."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse, Response

from ling.api.access import Gate
from ling.api.admin import admin_routes
from ling.api.errors import report
from ling.api.routes import generation_routes, model_routes, monitoring_routes
from ling.api.schemas import ChatRequest, CompletionRequest, DetokenizeRequest, PromptRequest
from ling.api.service import Service
from ling.engine.engine import Engine
from ling.settings import Settings

WEB_FOLDER = Path(__file__).parent.parent / "web"
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(engine: Engine, settings: Settings) -> FastAPI:
    """The application for an engine, which the caller starts and stops."""
    service = Service(engine)
    # The documentation pages are left out because they load scripts from another site.
    app = FastAPI(title="ling", docs_url=None, redoc_url=None)
    for routes in (generation_routes, model_routes, monitoring_routes, admin_routes):
        router = routes(service)
        main, other = ("/v1", "") if routes in (generation_routes, model_routes) else ("", "/v1")
        if routes is generation_routes:
            _add_shortcuts(app, router, main)
        app.include_router(router, prefix=main)
        app.include_router(router, prefix=other, include_in_schema=False)

    page = _page_files()
    for url, file in page.items():
        app.add_route(url, _send_file(file), include_in_schema=False)

    app.openapi = lambda: _openapi(app)  # type: ignore[method-assign]
    app.add_exception_handler(HTTPException, _answer_error)
    app.add_middleware(Gate, settings=settings, public_paths={"/health", "/metrics", *page})
    if settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


def _add_shortcuts(app: FastAPI, router: APIRouter, prefix: str) -> None:
    """Plain routes that match first. FastAPI's own still describe them, but would delay every first token."""
    for route in router.routes:
        assert isinstance(route, APIRoute)
        app.add_route(prefix + route.path, route.endpoint, list(route.methods or ()), include_in_schema=False)


def _page_files() -> dict[str, Path]:
    files = (file for file in WEB_FOLDER.rglob("*") if file.is_file() and file.suffix not in (".py", ".pyc"))
    return {"/" + file.relative_to(WEB_FOLDER).as_posix().removesuffix("index.html"): file for file in files}


def _send_file(file: Path) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return FileResponse(file, headers=_PAGE_HEADERS)

    return endpoint


async def _answer_error(request: Request, error: Exception) -> Response:
    return report(error, request.scope["request_id"]).response()


def _openapi(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema is None:
        bodies = (ChatRequest, CompletionRequest, PromptRequest, DetokenizeRequest)
        _, schemas = models_json_schema(
            [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
        )
        document = get_openapi(title=app.title, version="1", routes=app.routes)
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        app.openapi_schema = document
    return app.openapi_schema
